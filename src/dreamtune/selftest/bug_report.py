"""The verdicts as Markdown that also reads well as plain text, and that does not say whose machine it was."""

import re
from collections.abc import Mapping
from pathlib import Path

from dreamtune.selftest.checks import Verdict

# From a drive letter, a network share or a root to the end of the word. Folders on the way may have spaces.
PATH = re.compile(r"""(?<![\w/])(?:[A-Za-z]:[\\/]|\\\\|~?/)(?:[^\\/:"\n]*[\\/])*[^\s"']*""")


def bug_report(facts: Mapping[str, str], verdicts: Mapping[str, Verdict]) -> str:
    """A list of the facts, and a table with a row a check."""
    rows = [("Check", "Result", "Figures"), ("---", "---", "---")]
    rows += [(title, verdict.result, _anonymous(verdict.figures)) for title, verdict in verdicts.items()]
    title_width = max(len(title) for title, _, _ in rows)
    result_width = max(len(result) for _, result, _ in rows)
    lines = [f"- {label}: {_anonymous(text)}" for label, text in facts.items()]
    table = [f"| {title:{title_width}} | {result:{result_width}} | {figures} |" for title, result, figures in rows]
    return "\n".join([*lines, "", *table])


def _anonymous(text: str) -> str:
    """The text without paths, and without the bar that would end a table's cell."""
    home = Path.home()
    if home.name:  # it may end in a name with a space, where the pattern would stop
        text = text.replace(str(home), "~/")
    return PATH.sub("(path)", text).replace("|", ";")
