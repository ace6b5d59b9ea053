"""Small JSON files that dreamtune writes for itself."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dreamtune.files.reading import read_text
from dreamtune.files.writing import replacing


def read_record(file: Path) -> dict[str, Any]:
    """Empty if the file is missing, or is somebody else's."""
    try:
        return dict(json.loads(read_text(file)))
    except (FileNotFoundError, ValueError, TypeError):
        return {}


def write_record(file: Path, content: Mapping[str, Any]) -> None:
    with replacing(file) as draft:
        draft.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
