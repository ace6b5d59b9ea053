"""`dreamtune sample`."""

from pathlib import Path
from typing import Any

from dreamtune.progress.console import reporting
from dreamtune.progress.reporter import Reporter
from dreamtune.progress.wording import counted
from dreamtune.run.folder import SAMPLES
from dreamtune.run.selection import select
from dreamtune.settings import SampleSettings


def sample(source: str | Path = "", *, reporter: Reporter | None = None, **options: Any) -> list[Path]:
    """Generates images with a run or a model, and returns the PNG files. `options` are `SampleSettings`' fields."""
    with reporting(reporter) as reporter:
        settings = SampleSettings.from_mapping(options | {"source": source})
        selected = select(settings)
        for note in selected.notes:
            reporter.say(note)
        workplace = selected.run.workplace if selected.run else Path()
        folder = settings.output or workplace / SAMPLES
        from dreamtune.run.generating import write_samples  # after the checks, as it imports torch

        paths = list(write_samples(selected, settings, folder, reporter))
        if len(paths) == 1:
            reporter.say(f"Wrote {paths[0]}")
        else:
            reporter.say(f"Wrote {counted(len(paths), 'image')} to {folder}")
        return paths
