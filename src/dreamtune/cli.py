"""The command line. Flags are generated from the settings, and nothing heavy is imported before a command runs."""

import io
import sys
from collections.abc import Callable, Sequence
from importlib.metadata import version
from inspect import Parameter as Argument
from inspect import Signature
from pathlib import Path
from typing import Annotated, Any, TypeVar

from cyclopts import App, CycloptsError, Group, Parameter

import dreamtune
from dreamtune.errors import DreamtuneError
from dreamtune.options import Options
from dreamtune.settings import HARDWARE, SampleSettings, Settings

Command = TypeVar("Command", bound=Callable[..., None])

app = App(
    name="dreamtune",
    help="Photos in, a fine-tuned Stable Diffusion model out.",
    help_format="plaintext",
    version=lambda: version("dreamtune"),
    default_parameter=Parameter(negative_iterable=(), negative_none=()),
)


def with_flags(options: type[Options], positional: str, *others: Argument) -> Callable[[Command], Command]:
    """Gives a command one flag an option. Only typed flags reach it, so a config file can fill the rest."""
    groups: dict[str, Group] = {}
    arguments = []
    for declared, rules in sorted(options.declarations(), key=lambda pair: pair[1].group == HARDWARE):
        group = groups.setdefault(rules.group, Group(rules.group, sort_key=len(groups)))
        kind = Argument.POSITIONAL_OR_KEYWORD if declared.name == positional else Argument.KEYWORD_ONLY
        hint = Annotated[declared.type, Parameter(help=rules.help, group=group, show_default=bool(declared.default))]  # type: ignore[name-defined]
        arguments.append(Argument(declared.name, kind, default=declared.default, annotation=hint))

    def decorate(command: Command) -> Command:
        ordered = sorted([*arguments, *others], key=lambda argument: argument.kind)
        command.__signature__ = Signature(ordered)  # type: ignore[attr-defined]
        command.__annotations__ = {argument.name: argument.annotation for argument in ordered}
        return command

    return decorate


Config = Annotated[Path | None, Parameter(help="A TOML file of these settings. Flags win over it.", group="File")]


@app.command
@with_flags(Settings, "data", Argument("config", Argument.KEYWORD_ONLY, default=None, annotation=Config))
def train(*data: str, **given: Any) -> None:
    """Fine-tune a model on a folder of photos or a captioned dataset."""
    dreamtune.train(*data, **given)


@app.command
@with_flags(SampleSettings, "source")
def sample(*source: str, **given: Any) -> None:
    """Draw pictures with a run's result, or with any model."""
    dreamtune.sample(*source, **given)


@app.command
def demo(
    *, output: Annotated[Path, Parameter(help="Folder for the pictures and the run.")] = Path("runs/demo")
) -> None:
    """Check the install: teach a miniature model a new character, offline."""
    dreamtune.demo(output)


def main(words: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        command, bound, _ = app.parse_args(words, exit_on_error=False, print_error=False)
        command(*bound.args, **bound.kwargs)
    except (CycloptsError, DreamtuneError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, CycloptsError) else 1)
    except KeyboardInterrupt:
        print("Interrupted. A training run continues from its last checkpoint if you repeat it.", file=sys.stderr)
        sys.exit(130)
