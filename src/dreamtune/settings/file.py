"""Settings as TOML: a user's `--config` file, and the `settings.toml` of a run."""

from pathlib import Path
from typing import Any

import tomli_w

from dreamtune.files import check_format, read_toml, replacing, user_path
from dreamtune.settings.train import Settings

FORMAT = 1


def read_settings(path: Path) -> dict[str, Any]:
    values = read_toml(path)
    check_format(path, values.pop("format", FORMAT), FORMAT)
    return {name.replace("-", "_"): value for name, value in values.items()}


def write_settings(path: Path, settings: Settings) -> None:
    with replacing(path) as draft:
        draft.write_text(tomli_w.dumps({"format": FORMAT} | settings.to_mapping()), encoding="utf-8")


def gather_settings(config: str | Path | None, given: dict[str, Any]) -> Settings:
    """What is given directly wins over the file."""
    stored = read_settings(user_path(config)) if config else {}
    for pair in ({"steps", "epochs"}, {"name", "output"}, {"data", "concepts"}):
        if pair & given.keys():
            stored = {name: value for name, value in stored.items() if name not in pair}
    return Settings.from_mapping(stored | given)
