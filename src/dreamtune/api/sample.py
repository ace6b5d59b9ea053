"""`dreamtune sample`."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from dreamtune.files import check_writable
from dreamtune.progress.console import reporting
from dreamtune.progress.reporter import Reporter
from dreamtune.progress.wording import counted
from dreamtune.run.folder import SAMPLES
from dreamtune.run.selection import Selected, select
from dreamtune.settings import SampleSettings


def sample(source: str | Path = "", *, reporter: Reporter | None = None, **options: Any) -> list[Path]:
    """Draws images with a run or a model, and returns the PNG files. `options` are `SampleSettings`' fields."""
    with reporting(reporter) as reporter:
        settings = SampleSettings.from_mapping(options | {"source": source})
        selected = select(settings)
        for note in selected.notes:
            reporter.say(note)
        folder = settings.output or (selected.run.workplace if selected.run else Path()) / SAMPLES
        paths = list(write_samples(selected, settings, folder, reporter))
        reporter.say(f"Wrote {paths[0]}" if len(paths) == 1 else f"Wrote {counted(len(paths), 'picture')} to {folder}")
        return paths


def write_samples(selected: Selected, settings: SampleSettings, folder: Path, reporter: Reporter) -> Iterator[Path]:
    """Yields each PNG file as it is written, prompt by prompt."""
    from dreamtune.run.generating import generating_with
    from dreamtune.runtime.memory import memory_advice
    from dreamtune.sampling.sampler import Prompt, Sampler

    if selected.run and not settings.resolution:
        trained = selected.run.settings()
        settings = replace(settings, resolution=trained.resolution, height=settings.height or trained.height)
    check_writable(folder)
    size = selected.source.size(settings.resolution, settings.height)
    with (
        memory_advice("Close other programs, or try a smaller --resolution."),
        generating_with(selected, settings, size, reporter, settings.strength) as model,
    ):
        prompts = [Prompt.encode(model, text, settings.negative_prompt) for text in settings.prompt]
        model.release(*selected.source.text_encoders)
        pictures = Sampler(model, settings).generate(*prompts, reporter=reporter)
        unused = (path for number in count(1) if not (path := folder / f"{number:04d}.png").exists())
        total = len(prompts) * settings.count
        for picture, path in zip(reporter.track("Generating", pictures, total), unused, strict=False):
            weights = selected.weights
            (picture.made_with(weights.step, weights.short_digest) if weights else picture).save(path)
            yield path
