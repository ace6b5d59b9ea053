"""Declares an option once. Flags, TOML files, checks and the reference page all derive from the declaration."""

import json
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import Field, dataclass, field, fields
from difflib import get_close_matches
from numbers import Integral, Real
from os import PathLike, fspath
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Self, TypeVar, Union, get_args, get_origin

from dreamtune.errors import DreamtuneError
from dreamtune.files import user_path
from dreamtune.files.text import check_utf8

Part = TypeVar("Part", bound="Options")

KINDS: dict[type, tuple[Any, str]] = {
    bool: (bool, "true or false"),
    int: (Integral, "a whole number"),
    float: (Real, "a number"),
    str: (str, "text"),
    Path: (str, "a path"),
    dict: (Mapping, "a list of tables"),
}


@dataclass(frozen=True)
class Option:
    group: str
    help: str
    least: float = -math.inf
    above: float = -math.inf
    below: float = math.inf
    free: bool = False  # may change while a run stays the same run
    needs: str = ""  # "name", "name|other" or "name=value|other": that without which this option does nothing
    neutral: Any = (
        None  # of an option that a recipe fills in: its value where it does not apply, which asks for nothing
    )

    def applies(self, values: Mapping[str, Any]) -> bool:
        names, _, wanted = self.needs.partition("=")
        found = [values.get(name) for name in names.split("|")]
        return not names or any(x in wanted.split("|") if wanted else x not in (None, False, ()) for x in found)

    def needed(self) -> str:
        names, _, wanted = self.needs.partition("=")
        return f"{' or '.join(map(flag, names.split('|')))} {wanted.replace('|', ' or ')}".strip()


def option(default: Any, group: str, help: str, **rules: Any) -> Any:
    return field(default=default, metadata={"option": Option(group, help, **rules)})


def is_set(declared: Field[Any], value: Any) -> bool:
    """Whether the value asks for something: it is neither the option's default nor its neutral value."""
    neutral = declared.metadata["option"].neutral
    return bool(value != declared.default and (neutral is None or value != neutral))


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True, kw_only=True)
class Options:
    """A set of options that checks its values when it is made."""

    def __post_init__(self) -> None:
        for declared, rules in self.declarations():
            value = _typed(declared.name, getattr(self, declared.name), declared.type)
            if isinstance(value, int | float):
                _check_range(declared.name, value, rules)
            object.__setattr__(self, declared.name, value)

    def check_needs(self, excused: Collection[str] = ()) -> None:
        for name, needs in self.idle(vars(self)).items():
            if name not in excused:
                raise DreamtuneError(f"{flag(name)} has no effect without {needs}.")

    def refuse(self, names: Collection[str], reason: str) -> None:
        for name in names:
            if getattr(self, name) != getattr(type(self), name):
                raise DreamtuneError(f"{flag(name)} has no effect {reason}.")

    @classmethod
    def idle(cls, values: Mapping[str, Any]) -> dict[str, str]:
        """The options among `values` that would do nothing, each with the flags that it needs."""
        known = {declared.name: declared.default for declared in fields(cls)} | dict(values)
        return {
            declared.name: rules.needed()
            for declared, rules in cls.declarations()
            if is_set(declared, known[declared.name]) and not rules.applies(known)
        }

    def shaping(self) -> dict[str, Any]:
        """The values that shape the result. Defaults are left out, so that adding an option changes no earlier run."""
        plain = json.loads(json.dumps(self.to_mapping()))
        return {
            declared.name: plain[declared.name]
            for declared, rules in self.declarations()
            if not rules.free and is_set(declared, getattr(self, declared.name))
        }

    def left_open(self) -> set[str]:
        """The names of the options that are at their defaults."""
        return {declared.name for declared in fields(self) if getattr(self, declared.name) == declared.default}

    def every_value(self) -> dict[str, Any]:
        """As `to_mapping`, but with None for what is not set."""
        return dict.fromkeys(vars(self)) | self.to_mapping()

    def part(self, kind: type[Part], **changes: Any) -> Part:
        """Those of these options that `kind` declares too."""
        return kind.from_mapping({declared.name: getattr(self, declared.name) for declared in fields(kind)} | changes)

    @classmethod
    def declarations(cls) -> Iterator[tuple[Field[Any], Option]]:
        return ((declared, declared.metadata["option"]) for declared in fields(cls))

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> Self:
        names = [declared.name for declared in fields(cls)]
        for name in values:
            if name not in names:
                hint = "".join(f" Did you mean {near!r}?" for near in get_close_matches(name, names, n=1))
                raise DreamtuneError(f"There is no setting named {name!r}.{hint}")
        return cls(**values)

    def to_mapping(self) -> dict[str, Any]:
        """The values that are set, in types that TOML and JSON can hold."""
        return dict(_plain(vars(self)))


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return str(value) if isinstance(value, Path) else value


def _typed(name: str, value: Any, kind: Any) -> Any:
    if get_origin(kind) in (UnionType, Union):
        (kind,) = set(get_args(kind)) - {NoneType}
        return None if value is None else _typed(name, value, kind)
    if get_origin(kind) is tuple:
        items = value if isinstance(value, list | tuple) else [value]
        return tuple(_typed(name, item, get_args(kind)[0]) for item in items)
    if get_origin(kind) is Literal:
        if value not in get_args(kind):
            raise DreamtuneError(f"{flag(name)} must be one of {', '.join(get_args(kind))}, not {value!r}.")
        return value
    value, kind = fspath(value) if isinstance(value, PathLike) else value, get_origin(kind) or kind
    accepted, words = KINDS[kind]
    if not isinstance(value, accepted) or isinstance(value, bool) != (kind is bool):
        raise DreamtuneError(f"{flag(name)} must be {words}, not {value!r}.")
    if isinstance(value, str):
        check_utf8(flag(name), value)
    return user_path(value) if kind is Path else kind(value)


def _check_range(name: str, value: float, rules: Option) -> None:
    for holds, words in (
        (math.isfinite(value), "a finite number"),
        (value >= rules.least, f"at least {rules.least}"),
        (value > rules.above, f"above {rules.above}"),
        (value < rules.below, f"below {rules.below}"),
    ):
        if not holds:
            raise DreamtuneError(f"{flag(name)} must be {words}, not {value}.")
