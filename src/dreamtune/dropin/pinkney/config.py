"""The YAML files of Justin Pinkney's main.py. A `target` is only ever looked up, never imported."""

from collections.abc import Callable, Collection, Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import yaml

from dreamtune.dropin.flags import refuse
from dreamtune.errors import DreamtuneError
from dreamtune.files import read_yaml


class Config:
    """Values by dotted key. Like `Given`, it remembers what was read."""

    def __init__(self, files: Sequence[Path], overrides: Sequence[str]) -> None:
        self.tree: dict[str, Any] = {}
        self._read: set[str] = set()
        for file in files:
            _merge(self.tree, read_yaml(file))
        for word in overrides:
            key, _, text = word.partition("=")
            try:
                self.set(key, yaml.safe_load(text))
            except (yaml.YAMLError, LookupError, TypeError, ValueError) as error:
                raise DreamtuneError(f"The override {word} cannot be applied.") from error

    def set(self, key: str, value: Any) -> None:
        node: Any = self.tree
        *parents, last = key.split(".")
        for name in parents:
            if isinstance(node, dict) and node.get(name) is None:
                node[name] = {}
            node = node[int(name) if isinstance(node, list) else name]
        node[int(last) if isinstance(node, list) else last] = value

    def peek(self, key: str) -> Any:
        node: Any = self.tree
        for name in key.split("."):
            node = dict(_children(node)).get(name)
        return node

    def get(self, key: str, default: Any = None, kind: Callable[[Any], Any] = lambda value: value) -> Any:
        """`kind` also mends YAML's reading of 1e-4 as text."""
        self._read.add(key)
        try:
            return default if (value := self.peek(key)) is None else kind(value)
        except (TypeError, ValueError) as error:
            raise DreamtuneError(f"{key} cannot be {self.peek(key)!r}.") from error

    def expect(self, key: str, *allowed: Any) -> Any:
        """The first is the default."""
        if (value := self.get(key, allowed[0])) not in allowed:
            refuse(f"{key}: {value}")
        return value

    def unread(self, needless: Collection[str]) -> list[str]:
        """Refuses the keys that nothing read, but for those matching a `needless` pattern. Returns those patterns."""
        left = list(self._unread(self.tree, ""))
        if unknown := [key for key in left if not any(fnmatchcase(key, pattern) for pattern in needless)]:
            refuse(", ".join(unknown))
        return [pattern for pattern in needless if any(fnmatchcase(key, pattern) for key in left)]

    def _unread(self, node: Any, key: str) -> Iterator[str]:
        if key in self._read or node is None:
            return
        if not isinstance(node, dict | list):
            yield key
        for name, child in _children(node):
            yield from self._unread(child, f"{key}.{name}".lstrip("."))


def _children(node: Any) -> list[tuple[str, Any]]:
    items = node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ()
    return [(str(name), child) for name, child in items]


def _merge(tree: dict[str, Any], other: dict[str, Any]) -> None:
    for name, value in other.items():
        if isinstance(value, dict) and isinstance(tree.get(name), dict):
            _merge(tree[name], value)
        else:
            tree[name] = value
