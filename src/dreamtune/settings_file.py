"""Settings as TOML: a user's `--config` file, and the `settings.toml` of a run."""

import tomllib
from pathlib import Path
from typing import Any

import tomli_w

from dreamtune.errors import DreamtuneError
from dreamtune.files import check_format, read_text, replacing
from dreamtune.settings import Settings

FORMAT = 1


def read_settings(path: Path) -> dict[str, Any]:
    try:
        values = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        hint = " Put Windows paths in 'single quotes'." if "\\" in read_text(path) else ""
        raise DreamtuneError(f"{path} is not valid TOML: {error}.{hint}") from error
    check_format(path, values.pop("format", FORMAT), FORMAT)
    for name, value in values.items():
        # TOML reads "D:\new\toy" without complaint, as a line break and a tab.
        if name in ("data", "model", "output", "class_dir") and any(char < " " for char in str(value)):
            raise DreamtuneError(f"{path}: the backslashes in {name} were read as escapes. Put it in 'single quotes'.")
    return {name.replace("-", "_"): value for name, value in values.items()}


def write_settings(path: Path, settings: Settings) -> None:
    with replacing(path) as draft:
        draft.write_text(tomli_w.dumps({"format": FORMAT} | settings.to_mapping()), encoding="utf-8")


def gather_settings(config: str | Path | None, given: dict[str, Any]) -> Settings:
    """What is given directly wins over the file."""
    stored = read_settings(Path(config).expanduser()) if config else {}
    for pair in ({"steps", "epochs"}, {"name", "output"}):
        if pair & given.keys():
            stored = {name: value for name, value in stored.items() if name not in pair}
    return Settings.from_mapping(stored | given)
