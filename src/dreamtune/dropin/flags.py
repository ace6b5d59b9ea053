"""What becomes of each of a tool's flags. It takes effect, is needless and said to be, or is refused by name."""

import argparse
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from dreamtune.errors import DreamtuneError
from dreamtune.settings.options import flag as native_flag

Kind = Callable[[str], Any]

WORKERS = "images are decoded by threads, once"
ATTENTION = "PyTorch's own attention is used"
CACHED = "images and frozen text are always encoded once, and exactly"
SAMPLER = "images are drawn with DPM-Solver++"
AUTOMATIC = "that is chosen automatically"
MEMORY = "only as much is recomputed as the memory requires"
LAUNCHER = "no launcher is needed"


@dataclass(frozen=True)
class Flag:
    """One that has no `to`, `needless` or `refused` is read by its tool's translation."""

    kind: Kind | None = None  # None: it takes no value
    default: Any = None
    to: str = ""  # the setting that takes its value
    nargs: str | None = None
    required: bool = False
    aliases: tuple[str, ...] = ()
    needless: str = ""  # why
    refused: bool = False
    harmless: tuple[Any, ...] = ()  # values of a refused flag that ask for nothing, besides its default and zero


Flags = Mapping[str, Flag]


def needless(why: str, kind: Kind | None = None, *names: str, **rest: Any) -> dict[str, Flag]:
    return dict.fromkeys(names, Flag(kind, needless=why, **rest))


def refused(kind: Kind | None = None, *names: str, **rest: Any) -> dict[str, Flag]:
    return dict.fromkeys(names, Flag(kind, refused=True, **rest))


def without(flags: Flags, *names: str) -> dict[str, Flag]:
    return {name: flag for name, flag in flags.items() if name not in names}


def with_defaults(flags: Flags, **defaults: Any) -> dict[str, Flag]:
    return dict(flags) | {name: replace(flags[name], default=value, required=False) for name, value in defaults.items()}


def truth(word: str) -> bool:
    """The tools' own `type=bool` reads "False" as true."""
    if word.casefold() not in ("yes", "true", "t", "y", "1", "no", "false", "f", "n", "0"):
        raise ValueError(word)
    return word.casefold()[0] in "yt1"


def refuse(what: str) -> NoReturn:
    raise DreamtuneError(f"dreamtune does not have {what}. Leave it out to train without it.")


class Parser(argparse.ArgumentParser):
    """Each tool gets its own, so that an abbreviation means what it meant there."""

    def __init__(self, name: str, flags: Flags, **manner: Any) -> None:
        super().__init__(prog=f"dreamtune {name}", argument_default=argparse.SUPPRESS, **manner)
        for flag_name, flag in flags.items():
            fate = f"needless: {flag.needless}" if flag.needless else "refused" if flag.refused else ""
            shape: dict[str, Any] = {"type": flag.kind, "nargs": flag.nargs, "metavar": "X"}
            shape |= {"const": True} if flag.nargs == "?" else {}
            usual = "" if flag.default is None else f"default: {flag.default}"
            self.add_argument(
                f"--{flag_name}",
                *flag.aliases,
                dest=flag_name,
                help=fate or usual,
                **shape if flag.kind else {"action": "store_true"},
            )

    def error(self, message: str) -> NoReturn:
        raise DreamtuneError(f"{self.prog.removeprefix('dreamtune ')}: {message}")

    def knows(self, word: str) -> bool:
        return any(option.startswith(word.partition("=")[0]) for option in self._option_string_actions)


class Given:
    """A command's values. It remembers which were read, so that none is passed over in silence."""

    def __init__(self, flags: Flags, typed: Mapping[str, Any], rest: Sequence[str] = ()) -> None:
        self.flags, self.typed, self.rest = flags, dict(typed), list(rest)
        self.notes: list[str] = []
        self._read: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        """None for a flag that this tool does not have."""
        self._read.add(name)
        return self.typed.get(name, self.flags[name].default if name in self.flags else None)

    def mark_used(self, name: str) -> None:
        self._read.add(name)

    @contextmanager
    def errors_in_tools_words(self) -> Iterator[None]:
        """Rewords an error about dreamtune's options, so that it names the tool's flags."""
        try:
            yield
        except DreamtuneError as error:
            names = {native_flag(flag.to): f"--{name}" for name, flag in self.flags.items() if flag.to}
            raise DreamtuneError(re.sub(r"--[a-z-]+", lambda word: names.get(word[0], word[0]), str(error))) from error

    def check(self) -> None:
        if asked := [f"--{name}" for name, value in self.typed.items() if asks_too_much(self.flags[name], value)]:
            refuse(", ".join(asked))
        if missing := [f"--{name}" for name, flag in self.flags.items() if flag.required and name not in self.typed]:
            raise DreamtuneError(f"These flags are required: {', '.join(missing)}")

    def direct_options(self) -> dict[str, Any]:
        return {flag.to: self[name] for name, flag in self.flags.items() if flag.to and self[name] not in (None, "")}

    def unused(self, dropped: Sequence[str]) -> list[str]:
        """One line for each reason. `dropped` are the settings that turned out to do nothing."""
        reasons: dict[str, list[str]] = {}
        for name in self.typed:
            flag = self.flags[name]
            if flag.needless or flag.to in dropped or name not in self._read:
                reasons.setdefault(flag.needless or "as given, it changes nothing", []).append(f"--{name}")
        return [f"Not needed: {', '.join(names)} ({reason})." for reason, names in reasons.items()]


def asks_too_much(flag: Flag, value: Any) -> bool:
    return flag.refused and bool(value) and value not in (flag.default, *flag.harmless)
