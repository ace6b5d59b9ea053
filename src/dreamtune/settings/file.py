"""Settings as TOML: a user's `--config` file, and the `settings.toml` of a run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dreamtune.files import check_format, read_toml, user_path, write_toml
from dreamtune.settings import presets
from dreamtune.settings.recipes import share_of
from dreamtune.settings.train import PREVIEW_OPTIONS, Settings

FORMAT = 3
# By format: what its release did where a run left these open.
EARLIER_DEFAULTS: dict[int, dict[str, Any]] = {
    1: {"preset": presets.PLAIN, "no_previews": True, "hold_out": 0, "max_tokens": 75},
    2: {"preset": presets.PLAIN, "no_previews": True},
}
SETTINGS_FILE = "settings.toml"
RATES = ("lr", "text_encoder_lr", "token_lr")
FROM_PRESET = {*RATES, "rank", "alpha", "layers", "lora_init", "train_text_encoder", "schedule", "restart_at"}
FROM_PRESET |= {"steps", "accumulate", "checkpoint_every", "validate_every"}
FOLLOWERS = (
    ("rank", "alpha", presets.ALPHA_SHARE),
    ("lr", "text_encoder_lr", presets.TEXT_SHARE),
    ("lr", "token_lr", 1),
)


def read_settings(path: Path) -> dict[str, Any]:
    """The file's values, as today's release spells them. A file without a format is of today's."""
    values = read_toml(path)
    check_format(path, version := values.pop("format", FORMAT), FORMAT)
    values = dict(_with_underscores(values))
    return without_rivals(EARLIER_DEFAULTS.get(version, {}), values) | values


def without_rivals(fallback: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """`fallback` without the values that cannot stand beside what is given."""
    rivals: set[str] = set()
    for pair in ({"steps", "epochs"}, {"data", "concepts"}):
        if pair & given.keys():
            rivals |= pair
    if "name" in given:
        rivals.add("output")
    if any(given.get(name) for name in PREVIEW_OPTIONS):
        rivals.add("no_previews")
    if given.get("no_previews"):
        rivals |= {*PREVIEW_OPTIONS, "sample_count"}
    return {name: value for name, value in fallback.items() if name not in rivals}


def _with_underscores(value: Any) -> Any:
    if isinstance(value, dict):
        return {name.replace("-", "_"): _with_underscores(item) for name, item in value.items()}
    return [_with_underscores(item) for item in value] if isinstance(value, list) else value


def write_settings(path: Path, settings: Settings) -> None:
    write_toml(path, {"format": FORMAT} | settings.part(Settings).to_mapping())


def gather_settings(config: str | Path | None, given: dict[str, Any]) -> Settings:
    """What is given directly wins over the file."""
    stored = without_rivals(read_settings(user_path(config)) if config else {}, given)
    if config and user_path(config).name == SETTINGS_FILE:
        stale = _stale(stored, given)
        stored = {name: value for name, value in stored.items() if name not in stale}
    for leader, follower, share in FOLLOWERS:
        if leader in given and isinstance(value := stored.get(leader), int | float):
            # It had only followed the value that is now overridden.
            if stored.get(follower) == value:
                stored[follower] = given[leader]
            elif stored.get(follower) == share_of(value, share) and stored.get("preset") != presets.PLAIN:
                del stored[follower]
    if isinstance(tables := stored.get("concepts"), list) and all(isinstance(table, dict) for table in tables):
        stored["concepts"] = [{name: value for name, value in table.items() if name not in given} for table in tables]
    switched_off = Settings.idle(stored | given).keys() - Settings.idle(stored).keys()
    return Settings.from_mapping({name: value for name, value in stored.items() if name not in switched_off} | given)


def _stale(stored: dict[str, Any], given: dict[str, Any]) -> set[str]:
    """The names of a run's resolved values that followed from something which is now changed."""
    stale: set[str] = set()
    if _scale(stored | given) != _scale(stored):
        stale.update(RATES)
    if given.get("preset") not in (None, stored.get("preset")):
        stale.update(FROM_PRESET)
    if given.keys() & {"steps", "epochs"}:
        stale.add("restart_at")
    return stale


def _scale(values: dict[str, Any]) -> tuple[str, str]:
    """A run's learning rates suit only methods and optimizers that agree in this."""
    method, optimizer = str(values.get("method", "lora")), str(values.get("optimizer", "adamw"))
    return method.replace("dora", "lora"), optimizer.removesuffix("8bit")
