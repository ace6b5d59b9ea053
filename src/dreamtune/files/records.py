"""Small JSON files that dreamtune writes for itself."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dreamtune.errors import DreamtuneError
from dreamtune.files.text import read_text
from dreamtune.files.writing import replacing


def read_record(file: Path) -> dict[str, Any]:
    """Returns the JSON object in the file. It is empty if the file is missing, or holds anything else."""
    try:
        content = json.loads(read_text(file)) if file.is_file() else {}
    except (FileNotFoundError, ValueError, DreamtuneError):
        return {}
    return content if isinstance(content, dict) else {}


def read_versioned(file: Path, newest: int) -> dict[str, Any]:
    """Returns a record that has a format number. It is empty if the file has none, and so is somebody else's."""
    record = read_record(file)
    if not isinstance(record.get("format"), int):
        return {}
    check_format(file, record["format"], newest)
    return record


def check_format(file: Path, found: object, newest: int) -> None:
    """Refuses a file whose format number is not one from 1 to `newest`."""
    if found not in range(1, newest + 1):
        raise DreamtuneError(f"{file} has format {found!r}, which this dreamtune cannot read. Upgrade dreamtune.")


def record_text(content: Mapping[str, Any]) -> str:
    return json.dumps(content, indent=2) + "\n"


def write_record(file: Path, content: Mapping[str, Any]) -> None:
    with replacing(file) as draft:
        draft.write_text(record_text(content), encoding="utf-8")
