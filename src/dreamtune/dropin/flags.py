"""Declares a tool's flags. Each takes effect, is needless and said to be, or is refused by name."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from dreamtune.errors import DreamtuneError

Converter = Callable[[str], Any]

# Why a flag is needless.
WORKERS = "images are decoded by threads, once"
ATTENTION = "PyTorch's own attention is used"
CACHED = "images and frozen text are always encoded once, and exactly"
SAMPLER = "images are generated with DPM-Solver++"
AUTOMATIC = "that is chosen automatically"
MEMORY = "only as much is recomputed as the memory requires"
LAUNCHER = "no launcher is needed"


@dataclass(frozen=True)
class Flag:
    """One flag of a tool. If it has no `to`, `needless` or `refused`, the tool's translation reads it."""

    kind: Converter | None = None  # None: it takes no value
    default: Any = None
    to: str = ""  # the setting that takes its value
    nargs: str | None = None
    required: bool = False
    aliases: tuple[str, ...] = ()
    needless: str = ""  # why
    refused: bool = False

    def refuses(self, value: Any) -> bool:
        """Whether this value is refused. Zero and the default ask for nothing, and kohya's GUI writes them."""
        return self.refused and bool(value) and value != self.default


Flags = Mapping[str, Flag]


def needless(why: str, kind: Converter | None, *names: str, **fields: Any) -> dict[str, Flag]:
    return dict.fromkeys(names, Flag(kind, needless=why, **fields))


def refused(kind: Converter | None, *names: str, **fields: Any) -> dict[str, Flag]:
    return dict.fromkeys(names, Flag(kind, refused=True, **fields))


def without(flags: Flags, *names: str) -> dict[str, Flag]:
    return {name: flag for name, flag in flags.items() if name not in names}


def with_defaults(flags: Flags, **defaults: Any) -> dict[str, Flag]:
    """The same flags with other defaults. A flag that gets one is no longer required."""
    changed = {name: replace(flags[name], default=value, required=False) for name, value in defaults.items()}
    return dict(flags) | changed


def boolean(word: str) -> bool:
    """Reads yes or no. The tools' own `type=bool` reads "False" as true."""
    if word.casefold() in ("yes", "true", "t", "y", "1"):
        return True
    if word.casefold() in ("no", "false", "f", "n", "0"):
        return False
    raise ValueError(word)


def refuse(what: str) -> NoReturn:
    raise DreamtuneError(f"dreamtune does not have {what}. Leave it out to train without it.")
