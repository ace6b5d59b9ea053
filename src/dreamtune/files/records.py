"""Small JSON files that dreamtune writes for itself."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dreamtune.errors import DreamtuneError
from dreamtune.files.reading import check_format, read_text
from dreamtune.files.writing import replacing


def read_record(file: Path) -> dict[str, Any]:
    """The JSON object in the file. Empty if the file is missing, or holds anything else."""
    try:
        content = json.loads(read_text(file)) if file.is_file() else {}
    except (FileNotFoundError, ValueError, DreamtuneError):
        return {}
    return content if isinstance(content, dict) else {}


def read_versioned(file: Path, newest: int) -> dict[str, Any]:
    """A record that has a format number. Empty if the file has none, and so is somebody else's."""
    record = read_record(file)
    if not isinstance(record.get("format"), int):
        return {}
    check_format(file, record["format"], newest)
    return record


def record_text(content: Mapping[str, Any]) -> str:
    return json.dumps(content, indent=2) + "\n"


def write_record(file: Path, content: Mapping[str, Any]) -> None:
    with replacing(file) as draft:
        draft.write_text(record_text(content), encoding="utf-8")
