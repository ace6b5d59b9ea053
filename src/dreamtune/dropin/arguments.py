"""Parses a command's flags, and keeps account of which of them had an effect."""

import argparse
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

from dreamtune.dropin.flags import Flag, Flags, refuse
from dreamtune.errors import DreamtuneError
from dreamtune.files import may_be_hub_id, user_path
from dreamtune.settings.options import flag as native_flag

PATH_ENDINGS = ("_dir", "_path", "_name", "_list", "_checkpoint")  # of the flags whose value may be a path


class FlagParser(argparse.ArgumentParser):
    """The parser of one table of flags. Each tool has its own, so that an abbreviation means what it means there."""

    def __init__(self, name: str, flags: Flags, **argparse_options: Any) -> None:
        super().__init__(prog=f"dreamtune {name}", argument_default=argparse.SUPPRESS, **argparse_options)
        for flag_name, flag in flags.items():
            self.add_argument(f"--{flag_name}", *flag.aliases, dest=flag_name, help=_help(flag), **_value_rules(flag))

    def error(self, message: str) -> NoReturn:
        raise DreamtuneError(f"{self.prog.removeprefix('dreamtune ')}: {message}")

    def knows(self, word: str) -> bool:
        """Whether the word is one of the flags, or the start of one."""
        name = word.partition("=")[0]
        return any(option.startswith(name) for option in self._option_string_actions)


def _help(flag: Flag) -> str:
    if flag.needless:
        return f"needless: {flag.needless}"
    if flag.refused:
        return "refused"
    return "" if flag.default is None else f"default: {flag.default}"


def _value_rules(flag: Flag) -> dict[str, Any]:
    if flag.kind is None:
        return {"action": "store_true"}
    rules: dict[str, Any] = {"type": flag.kind, "nargs": flag.nargs, "metavar": "X"}
    if flag.nargs == "?":
        rules["const"] = True
    return rules


class Arguments:
    """The values of a command's flags.

    A flag that was typed and never read is announced as needless, so read one only where it takes effect.
    """

    def __init__(self, flags: Flags, typed: Mapping[str, Any], overrides: Sequence[str] = ()) -> None:
        self.flags = flags
        self.typed = dict(typed)
        self.overrides = list(overrides)  # words of the form a.b=c
        self._used: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        """The flag's typed value or its default, or None if this tool has no such flag."""
        self.mark_used(name)
        default = self.flags[name].default if name in self.flags else None
        return self.typed.get(name, default)

    def mark_used(self, name: str) -> None:
        self._used.add(name)

    def choice(self, name: str, meanings: Mapping[Any, Any]) -> Any:
        """The meaning of the flag's value, in any letter case. A value that has none is refused."""
        value = self[name]
        key = value.casefold() if isinstance(value, str) else value
        if key not in meanings:
            refuse(f"--{name} {value}")
        return meanings[key]

    def check(self) -> None:
        """Stops at flags that are refused or missing."""
        if refused := [f"--{name}" for name, value in self.typed.items() if self.flags[name].refuses(value)]:
            refuse(", ".join(refused))
        if missing := [f"--{name}" for name, flag in self.flags.items() if flag.required and name not in self.typed]:
            raise DreamtuneError(f"These flags are required: {', '.join(missing)}")

    def direct_options(self) -> dict[str, Any]:
        """The values of the flags that map straight to a setting, by the setting's name."""
        return {flag.to: self[name] for name, flag in self.flags.items() if flag.to and self[name] not in (None, "")}

    def needless_notes(self, dropped: Collection[str]) -> list[str]:
        """Names the typed flags that had no effect, in a line a reason. `dropped` are settings that were left out."""
        by_reason: dict[str, list[str]] = {}
        for name in self.typed:
            flag = self.flags[name]
            if flag.needless or flag.to in dropped or name not in self._used:
                reason = flag.needless or "as given, it changes nothing"
                by_reason.setdefault(reason, []).append(f"--{name}")
        return [f"Not needed: {', '.join(names)} ({reason})." for reason, names in by_reason.items()]

    def shareable(self) -> dict[str, Any]:
        """Every flag's value for a file that people share: without the token, and with only a path's last name."""
        values = {}
        for name, flag in self.flags.items():
            if name == "hub_token":
                continue
            value = self.typed.get(name, flag.default)
            if isinstance(value, str) and name.endswith(PATH_ENDINGS) and not may_be_hub_id(value):
                value = user_path(value).name
            values[name] = value
        return values

    @contextmanager
    def errors_in_tools_words(self) -> Iterator[None]:
        """Rewords an error about dreamtune's options, so that it names the tool's flags."""
        try:
            yield
        except DreamtuneError as error:
            names = {native_flag(flag.to): f"--{name}" for name, flag in self.flags.items() if flag.to}
            message = re.sub(r"--[a-z-]+", lambda word: names.get(word[0], word[0]), str(error))
            raise DreamtuneError(message) from error
