"""Text and configuration files, as Notepad and PowerShell save them."""

import json
import re
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import webencodings

from dreamtune.errors import DreamtuneError

MB = 10**6
MOST_TEXT_BYTES, MOST_CONFIG_BYTES = 1000 * MB, MB
# A drive or dots, or one word, followed by what "\n", "\t" and the like turn into.
ESCAPED_PATH = re.compile(r"(?:[A-Za-z]:|\.{1,2})(?:\\[^\\]*)*[\x00-\x1f]|[\w.-]+[\x08\t\x0c\r]\S+$")
CONTROL_BY_NUMBER = re.compile(r"\\u00(?=[01])")


def read_text(path: Path, most_bytes: int = MOST_TEXT_BYTES) -> str:
    """UTF-8, or whatever a byte-order mark declares."""
    if path.stat().st_size > most_bytes:
        raise DreamtuneError(f"{path} is larger than {most_bytes / MB:g} MB, the limit for such a file.")
    try:
        text: str = webencodings.decode(path.read_bytes(), "utf-8", errors="strict")[0]
        if "\0" in text:
            raise UnicodeError
    except UnicodeError as error:
        raise DreamtuneError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from error
    return text


def read_toml(path: Path) -> dict[str, Any]:
    return dict(_parsed(path, "TOML", tomllib.loads, ValueError, MOST_CONFIG_BYTES))


def read_json(path: Path, most_bytes: int = MOST_CONFIG_BYTES) -> Any:
    return _parsed(path, "JSON", json.loads, ValueError, most_bytes)


def read_yaml(path: Path) -> dict[str, Any]:
    import yaml

    content = _parsed(path, "YAML", yaml.safe_load, yaml.YAMLError, MOST_CONFIG_BYTES) or {}
    if not isinstance(content, dict):
        raise DreamtuneError(f"{path} must hold a YAML mapping.")
    return content


def check_format(path: Path, found: object, newest: int) -> None:
    if found not in range(1, newest + 1):
        raise DreamtuneError(f"{path} has format {found!r}, which this dreamtune cannot read. Upgrade dreamtune.")


def _parsed(path: Path, language: str, parse: Callable[[str], Any], failure: type[Exception], most_bytes: int) -> Any:
    text = read_text(path, most_bytes)
    try:
        content = parse(text)
    except (failure, ValueError, RecursionError) as error:
        hint = " Write Windows paths with forward slashes." if "\\" in text else ""
        raise DreamtuneError(f"{path} is not valid {language}: {' '.join(str(error).split())}.{hint}") from error
    if _escaped_path(path, content, len(text)):
        # A real tab, or a character given by its number, is meant. So those are masked, and what is left is a slip.
        masked = CONTROL_BY_NUMBER.sub(r"\\u24", text).replace("\t", " ")
        if slip := _escaped_path(path, parse(masked), len(text)):
            raise DreamtuneError(f"{path}: backslashes were read as escapes in {slip!r}. Use forward slashes.")
    return content


def _escaped_path(path: Path, content: Any, characters: int) -> str | None:
    """The first value that looks like a Windows path whose backslashes were read as escapes."""
    pending = [content]
    for item in pending:
        if len(pending) > characters + 100_000:  # only YAML aliases can make more values than there are characters
            raise DreamtuneError(f"{path} expands to too many values.")
        if isinstance(item, dict | list):
            pending += item.values() if isinstance(item, dict) else item
    return next((item for item in pending if isinstance(item, str) and ESCAPED_PATH.match(item)), None)
