"""Settings as TOML: a user's `--config` file, and the `settings.toml` of a run."""

from pathlib import Path
from typing import Any

from dreamtune.files import check_format, read_toml, write_toml
from dreamtune.settings.migration import FORMAT, migrate
from dreamtune.settings.train import Settings

SETTINGS_FILE = "settings.toml"


def read_settings(path: Path) -> dict[str, Any]:
    """Returns the file's values, as today's release spells them. A file without a format is of today's."""
    values = read_toml(path)
    version = values.pop("format", FORMAT)
    check_format(path, version, FORMAT)
    return migrate(_with_underscores(values), version)


def write_settings(path: Path, settings: Settings) -> None:
    write_toml(path, {"format": FORMAT} | settings.part(Settings).to_mapping())


def _with_underscores(value: Any) -> Any:
    """Returns the value with dashes in its keys, at any depth, turned into underscores."""
    if isinstance(value, dict):
        return {name.replace("-", "_"): _with_underscores(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_with_underscores(item) for item in value]
    return value
