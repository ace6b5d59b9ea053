"""Declares an option once. Flags, TOML files, checks and the reference page all derive from the declaration."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import Field, dataclass, field, fields
from difflib import get_close_matches
from numbers import Integral, Real
from os import PathLike, fspath
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Self, Union, get_args, get_origin

from dreamtune.errors import DreamtuneError

KINDS: dict[type, tuple[Any, str]] = {
    bool: (bool, "true or false"),
    int: (Integral, "a whole number"),
    float: (Real, "a number"),
    str: (str, "text"),
    Path: (str, "a path"),
}


@dataclass(frozen=True)
class Option:
    group: str
    help: str
    least: float = -math.inf
    above: float = -math.inf
    below: float = math.inf
    free: bool = False  # may change while a run stays the same run


def option(default: Any, group: str, help: str, **rules: Any) -> Any:
    return field(default=default, metadata={"option": Option(group, help, **rules)})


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
        values = {name: value for name, value in vars(self).items() if value is not None}
        return {name: str(value) if isinstance(value, Path) else value for name, value in values.items()}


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
    value = fspath(value) if isinstance(value, PathLike) else value
    accepted, words = KINDS[kind]
    if not isinstance(value, accepted) or isinstance(value, bool) != (kind is bool):
        raise DreamtuneError(f"{flag(name)} must be {words}, not {value!r}.")
    return Path(value).expanduser() if kind is Path else kind(value)


def _check_range(name: str, value: float, rules: Option) -> None:
    for holds, words in (
        (math.isfinite(value), "a finite number"),
        (value >= rules.least, f"at least {rules.least}"),
        (value > rules.above, f"above {rules.above}"),
        (value < rules.below, f"below {rules.below}"),
    ):
        if not holds:
            raise DreamtuneError(f"{flag(name)} must be {words}, not {value}.")
