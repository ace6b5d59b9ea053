"""kohya's --config_file: flags in a TOML file."""

from pathlib import Path
from typing import Any

from dreamtune.dropin.arguments import Arguments
from dreamtune.dropin.flags import Flag, refuse
from dreamtune.errors import DreamtuneError
from dreamtune.files import read_toml, user_path


def read_config_file(args: Arguments) -> None:
    """Adds the file's flags to the arguments. Its sections mean nothing, and the command line wins over it."""
    if not args["config_file"]:
        return
    path = user_path(args["config_file"].removesuffix(".toml") + ".toml")
    values: dict[str, Any] = {}
    for key, value in read_toml(path).items():
        if isinstance(value, dict):
            values.update(value)
        else:
            values[key] = value
    if "caption_extention" in values:  # kohya takes this spelling too
        values["caption_extension"] = values.pop("caption_extention")
    if unknown := [key for key, value in values.items() if key not in args.flags and value]:
        refuse(f"{', '.join(unknown)}, in {path}")
    converted = {key: _convert(path, key, args.flags[key], value) for key, value in values.items() if key in args.flags}
    args.typed = {key: value for key, value in converted.items() if value != ""} | args.typed


def _convert(path: Path, key: str, flag: Flag, value: Any) -> Any:
    """The file's value in the flag's type."""
    try:
        if flag.kind is None:
            if value not in (True, False):
                raise ValueError(value)
            return bool(value)
        if flag.nargs:
            items = value if isinstance(value, list) else [value]
            return [flag.kind(item) for item in items]
        return "" if value == "" else flag.kind(value)
    except (ValueError, TypeError) as error:
        raise DreamtuneError(f"{path}: {key} cannot be {value!r}.") from error
