"""Writes docs/settings.md from the options' declarations. A test fails when that page is out of date."""

from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from dreamtune.settings import CheckSettings, ConvertSettings, SampleSettings, Settings
from dreamtune.settings.caption import CaptionSettings
from dreamtune.settings.concept import Concept
from dreamtune.settings.evaluate import EvaluateSettings
from dreamtune.settings.groups import GROUPS
from dreamtune.settings.options import Options, flag
from dreamtune.settings.train import TABLES
from dreamtune.settings.ui import UiSettings

PAGE = Path(__file__).parents[1] / "docs" / "settings.md"
INTRODUCTION = """# Settings

Each option is a flag, and with underscores a keyword in [Python](python.md). Those of `train` are also keys of a
[configuration file](training.md#configuration-files-and-several-concepts). `scripts/write_reference.py` writes this
page from the code.
"""
OTHERS: dict[str, tuple[type[Options], str]] = {
    "sample": (SampleSettings, "source"),
    "evaluate": (EvaluateSettings, "run"),
    "convert": (ConvertSettings, "source target"),
    "check": (CheckSettings, "data"),
    "caption": (CaptionSettings, "data"),
    "ui": (UiSettings, ""),
}


def choices(kind: Any) -> list[str]:
    return (
        list(get_args(kind)) if get_origin(kind) is Literal else [x for part in get_args(kind) for x in choices(part)]
    )


def table(options: type[Options], names: list[str], positional: str) -> str:
    rows = ["| Option | Default | Meaning |", "|---|---|---|"]
    for declared, rules in options.declarations():
        if (name := declared.name) in names:
            shown = f"[[{name}]]" if name in TABLES else name.upper() if name in positional.split() else flag(name)
            unset = declared.default is False or declared.default in (None, "", ())
            words = [rules.help.replace("<", "&lt;")]
            if found := choices(declared.type):
                words.append(f"One of {', '.join(f'`{x}`' for x in found)}.")
            words += [f"Needs `{rules.needed()}`."] * bool(rules.needs)
            rows.append(f"| `{shown}` | {'' if unset else f'`{declared.default}`'} | {' '.join(words)} |")
    return "\n".join(rows) + "\n"


def reference() -> str:
    parts = [INTRODUCTION, "## train\n"]
    for group in GROUPS:
        if names := [declared.name for declared, rules in Settings.declarations() if rules.group == group]:
            parts += [f"### {group}\n", table(Settings, names, "data")]
    for command, (options, positional) in OTHERS.items():
        shared = vars(Concept()) if issubclass(options, Concept) else {}
        names = [declared.name for declared, _ in options.declarations() if declared.name not in shared]
        parts += [f"## {command}\n", *["It also takes the options of a concept.\n"] * bool(shared)]
        parts.append(table(options, names, positional))
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8", newline="\n")
