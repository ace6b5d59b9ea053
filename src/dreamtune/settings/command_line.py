"""Settings as the command that gives them."""

import os
import shlex
import subprocess
from pathlib import Path

from dreamtune.settings.file import SETTINGS_FILE
from dreamtune.settings.options import flag
from dreamtune.settings.train import Settings


def native_command(settings: Settings) -> str:
    words, plain = ["dreamtune", "train"], settings.to_mapping()
    if settings.concepts or settings.previews:  # tables have no flags
        words += ["--config", str(Path(plain["output"], SETTINGS_FILE))]
    else:
        words.append(plain.pop("data"))
        for name, value in plain.items():
            if getattr(settings, name) != getattr(Settings, name):
                values = value if isinstance(value, list) else [value]
                words += [_word(name, item) for item in values]
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def _word(name: str, value: object) -> str:
    if isinstance(value, bool):
        return flag(name if value else f"no_{name}")
    return f"{flag(name)}={value}"
