"""Settings as TOML: a user's `--config` file, and the `settings.toml` of a run."""

from pathlib import Path
from typing import Any

import tomli_w

from dreamtune.files import check_format, read_toml, replacing, user_path
from dreamtune.settings.train import Settings

FORMAT = 2
FORMAT_1_DEFAULTS = {"hold_out": 0, "max_tokens": 75}  # what runs did before these could be chosen
SETTINGS_FILE = "settings.toml"


def read_settings(path: Path) -> dict[str, Any]:
    values = read_toml(path)
    check_format(path, version := values.pop("format", FORMAT), FORMAT)
    return (FORMAT_1_DEFAULTS if version == 1 else {}) | dict(_with_underscores(values))


def _with_underscores(value: Any) -> Any:
    if isinstance(value, dict):
        return {name.replace("-", "_"): _with_underscores(item) for name, item in value.items()}
    return [_with_underscores(item) for item in value] if isinstance(value, list) else value


def write_settings(path: Path, settings: Settings) -> None:
    with replacing(path) as draft:
        draft.write_text(tomli_w.dumps({"format": FORMAT} | settings.to_mapping()), encoding="utf-8")


def gather_settings(config: str | Path | None, given: dict[str, Any]) -> Settings:
    """What is given directly wins over the file."""
    stored = read_settings(user_path(config)) if config else {}
    for pair in ({"steps", "epochs"}, {"name", "output"}, {"data", "concepts"}):
        if pair & given.keys():
            stored = {name: value for name, value in stored.items() if name not in pair}
    if config and user_path(config).name == SETTINGS_FILE and _scale(stored | given) != _scale(stored):
        stored = {name: value for name, value in stored.items() if name not in ("lr", "text_encoder_lr", "token_lr")}
    for leader, follower in (("rank", "alpha"), ("lr", "text_encoder_lr"), ("lr", "token_lr")):
        if leader in given and stored.get(leader) == stored.get(follower):
            stored.pop(follower, None)  # it had only followed the value that is now overridden
    if isinstance(tables := stored.get("concepts"), list) and all(isinstance(table, dict) for table in tables):
        stored["concepts"] = [{name: value for name, value in table.items() if name not in given} for table in tables]
    switched_off = Settings.idle(stored | given).keys() - Settings.idle(stored).keys()
    return Settings.from_mapping({name: value for name, value in stored.items() if name not in switched_off} | given)


def _scale(values: dict[str, Any]) -> tuple[str, str]:
    """A run's learning rates suit only methods and optimizers that agree in this."""
    method, optimizer = str(values.get("method", "lora")), str(values.get("optimizer", "adamw"))
    return method.replace("dora", "lora"), optimizer.removesuffix("8bit")
