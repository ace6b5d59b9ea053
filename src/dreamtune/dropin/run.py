"""Runs an old command: the launcher's flags, the script's name, then the script's flags."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from dreamtune.api.train import run_training
from dreamtune.distributed.rank import Rank
from dreamtune.dropin.diffusers import forks
from dreamtune.dropin.diffusers import scripts as diffusers
from dreamtune.dropin.flags import LAUNCHER, Flag, Given, Parser, needless, refused
from dreamtune.dropin.hardware import asked_processes, fit_to_devices
from dreamtune.dropin.kohya import scripts as kohya
from dreamtune.dropin.pinkney import scripts as pinkney
from dreamtune.dropin.translation import Job, Tool
from dreamtune.errors import DreamtuneError
from dreamtune.progress.console import reporting
from dreamtune.progress.reporter import Reporter
from dreamtune.run.finding import beside
from dreamtune.run.layout import Layout
from dreamtune.run.migrations.exposed import moved_out
from dreamtune.settings import Settings
from dreamtune.settings.command_line import native_command
from dreamtune.settings.presets import PLAIN
from dreamtune.settings.train import PREVIEW_OPTIONS

# Of two tools with one script name, the earlier is meant unless a flag of the later appears.
TOOLS = [*diffusers.TOOLS, *forks.TOOLS, *kohya.TOOLS, *pinkney.TOOLS]
LAUNCH = {
    "tool": Flag(str),
    "prediction_type": Flag(str, to="prediction_type"),
    "device": Flag(str, to="device"),
    "memory_gb": Flag(float, to="memory_gb"),
    "engine": Flag(str, to="engine"),
    "from_checkpoint": Flag(int, to="from_checkpoint"),
    "mixed_precision": Flag(str),
    "num_processes": Flag(int, aliases=("--nproc_per_node", "--processes")),
    "gpu_ids": Flag(str),
    "cpu": Flag(),
    "multi_gpu": Flag(),
    **needless(LAUNCHER, None, "standalone", "quiet", "u", "dynamo_use_fullgraph", "dynamo_use_dynamic"),
    **needless(LAUNCHER, str, "num_cpu_threads_per_process", "main_process_port", "master_port", "config_file"),
    **needless(LAUNCHER, str, "dynamo_backend", "dynamo_mode", "machine_rank"),
    "num_machines": Flag(int, 1, aliases=("--nnodes",)),
    "use_fsdp": Flag(to="shard"),
    **refused(None, "use_deepspeed"),
}
# These tools have defaults of their own. Unless asked, they train on every image and measure nothing.
THEIRS = {"preset": PLAIN, "hold_out": 0, "validate_every": 0}
# dreamtune's own flags, which may also follow the script. They are never abbreviated, so they shadow nothing there.
OWN = Parser(
    "",
    {
        "tool": Flag(str),
        "prediction-type": Flag(str),
        "device": Flag(str),
        "memory-gb": Flag(float),
        "engine": Flag(str),
        "from-checkpoint": Flag(int),
        "num_processes": Flag(int, aliases=("--processes",)),
    },
    add_help=False,
    allow_abbrev=False,
)


@dataclass(frozen=True)
class Translation:
    tool: Tool
    settings: Settings
    layout: Layout
    notes: list[str]


def run_script(words: Sequence[str | Path], *, reporter: Reporter | None = None) -> Path:
    """Takes what followed `python` or `accelerate launch` in an old command. Returns its output folder."""
    with reporting(reporter) as reporter:
        translation = translate([str(word) for word in words])
        for note in translation.notes:
            reporter.say(note)
        if Rank.launched().is_main and translation.settings.output == beside(translation.layout.root):
            moved_out(translation.layout.root, reporter)
        reporter.say(f"The same training as a native command:\n  {native_command(translation.settings)}")
        return run_training(translation.settings, translation.layout, reporter)


def translate(words: Sequence[str]) -> Translation:
    at = next((index for index, word in enumerate(words) if word.casefold().endswith(".py")), None)
    if at is None:
        raise DreamtuneError("The command names no script, such as train_dreambooth.py.")
    own, rest = OWN.parse_known_args(words[at + 1 :])
    launch = _launcher(words[:at])
    launch.typed |= {name.replace("-", "_"): value for name, value in vars(own).items()}
    tool, choice = _choose(re.split(r"[/\\]", words[at])[-1].casefold(), launch["tool"], rest)
    given = _parse(tool, rest)
    _pass_on_precision(launch, given)
    given.check()
    job = Job(
        given, THEIRS | tool.fixed | given.direct_options() | launch.direct_options(), asked_processes(launch, given)
    )
    layout = tool.translate(job)
    layout = replace(layout, resumed=job.resumed)
    fit_to_devices(job, launch)
    options = {name: value for name, value in job.options.items() if value is not None}
    if not any(options.get(name) for name in PREVIEW_OPTIONS):
        options["no_previews"] = True
    # What a concept's table switches on counts as switched on.
    idle = list(Settings.idle(next(iter(options.get("concepts", [])), {}) | options))
    with given.errors_in_tools_words():
        settings = Settings.from_mapping({name: value for name, value in options.items() if name not in idle})
    launcher_notes = launch.unused([] if settings.shard else ["shard"])
    return Translation(tool, settings, layout, [choice, *launcher_notes, *given.unused(idle), *given.notes])


def _pass_on_precision(launch: Given, given: Given) -> None:
    """Gives the launcher's precision to a script that has such a flag, unless the command sets that otherwise."""
    if "mixed_precision" not in given.flags:
        return
    precision = launch.typed.get("mixed_precision") or os.environ.get("ACCELERATE_MIXED_PRECISION")
    if precision and given.typed.setdefault("mixed_precision", precision) == precision:
        launch.mark_used("mixed_precision")


def _launcher(words: Sequence[str]) -> Given:
    """accelerate and torchrun take dashes as well as underscores."""
    plain = [
        re.sub(r"^--?([a-z][a-z-]*)", lambda name: "--" + name[1].replace("-", "_"), word)
        for word in words
        if word not in ("launch", "python", "python3", "accelerate", "torchrun")
    ]
    launch = Given(LAUNCH, vars(Parser("the launcher's flags", LAUNCH).parse_args(plain)))
    launch.check()
    return launch


def _choose(script: str, name: str | None, words: Sequence[str]) -> tuple[Tool, str]:
    """The tool, and a line that says why."""
    fitting = [tool for tool in TOOLS if tool.script == script]
    if not fitting:
        raise DreamtuneError(
            f"{script} is not a script that dreamtune knows: {', '.join(sorted({t.script for t in TOOLS}))}"
        )
    if name:
        named = [tool for tool in fitting if tool.name == name]
        if not named:
            raise DreamtuneError(f"--tool for {script} must be {' or '.join(tool.name for tool in fitting)}.")
        return named[0], f"Running {script} of {name}."
    usual, *others = fitting
    for other in others:
        ours, theirs = Parser(script, usual.flags), Parser(script, other.flags)
        for word in words:
            if word.startswith("--") and theirs.knows(word) and not ours.knows(word):
                reason = f"as it has {word.partition('=')[0]} (--tool {usual.name} overrides)"
                return other, f"Running {script} of {other.name}, {reason}."
    return usual, f"Running {script} of {usual.name}" + "".join(f" (--tool {t.name} overrides)" for t in others) + "."


def _parse(tool: Tool, words: Sequence[str]) -> Given:
    parser = Parser(tool.script, tool.flags)
    typed, rest = parser.parse_known_args(words)
    if stray := [word for word in rest if not (tool.takes_overrides and "=" in word and word[0] != "-")]:
        named = [word.partition("=")[0] for word in stray if word.startswith("-")]
        hint = "" if named else '. A value with spaces needs "double quotes", with no backslash before the last one'
        parser.error(f"unknown: {' '.join(named or stray)}{hint}")
    given = Given(tool.flags, vars(typed), rest)
    if tool.expand:
        tool.expand(given)
    return given
