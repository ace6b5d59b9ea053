"""`dreamtune sample`."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from dreamtune.console import reporting
from dreamtune.errors import DreamtuneError, counted
from dreamtune.events import Reporter
from dreamtune.families.source import Source, locate
from dreamtune.files import check_writable
from dreamtune.runs import LORA_FILE, MODEL_FOLDER, SAMPLES, RunFolder
from dreamtune.settings import SampleSettings


@dataclass(frozen=True)
class Subject:
    """A base model, and at most one of: a LoRA file, or a checkpoint of all its weights."""

    source: Source
    lora: Path | None = None
    checkpoint: Path | None = None


def sample(source: str | Path = "", *, reporter: Reporter | None = None, **options: Any) -> list[Path]:
    """Draws pictures with a run or a model, and returns the PNG files. `options` are the fields of `SampleSettings`."""
    with reporting(reporter) as reporter:
        settings = SampleSettings.from_mapping(options | {"source": source})
        run = RunFolder(Path(settings.source).expanduser())
        subject = _from_run(run, settings.checkpoint) if run.exists() else _from_model(settings)
        if settings.strength != 1 and not subject.lora:
            raise DreamtuneError("--strength has no effect without a LoRA run.")
        resolution = settings.resolution or (run.settings().resolution if run.exists() else None)
        folder = settings.output or (run.path / SAMPLES if run.exists() else Path(SAMPLES))
        paths = list(_draw(subject, settings, subject.source.resolution(resolution), folder, reporter))
        reporter.say(f"Wrote {paths[0]}" if len(paths) == 1 else f"Wrote {counted(len(paths), 'picture')} to {folder}")
        return paths


def _from_model(settings: SampleSettings) -> Subject:
    if settings.checkpoint:
        raise DreamtuneError(f"--checkpoint needs a run folder, and {settings.source} is not one.")
    return Subject(locate(settings.source))


def _from_run(run: RunFolder, step: int | None) -> Subject:
    trained, steps = run.settings(), run.checkpoint_steps()
    folder = run.checkpoint(step) if step else run.path
    saved = f"Its checkpoints, for --checkpoint: {', '.join(map(str, steps)) or 'none'}."
    if step and step not in steps:
        raise DreamtuneError(f"{run.path} has no checkpoint of step {step}. {saved}")
    if not step and not (folder / (MODEL_FOLDER if trained.method == "full" else LORA_FILE)).exists():
        raise DreamtuneError(f"{run.path} has not finished. {saved}")
    if trained.method != "full":
        return Subject(locate(trained.model), lora=folder / LORA_FILE)
    return Subject(locate(trained.model), checkpoint=folder) if step else Subject(locate(str(folder / MODEL_FOLDER)))


def _draw(subject: Subject, settings: SampleSettings, side: int, folder: Path, reporter: Reporter) -> Iterator[Path]:
    from dreamtune.adapters.lora import apply_lora
    from dreamtune.families.registry import open_model
    from dreamtune.formats.kohya import read_lora
    from dreamtune.runtime.device import Runtime, memory_advice
    from dreamtune.sampling import Prompt, Sampler
    from dreamtune.training.checkpoints import load_result

    runtime = Runtime.choose(settings)
    check_writable(folder)
    subject.source.download()
    with memory_advice("Try a smaller --resolution."):
        model = open_model(subject.source, runtime)
        if subject.lora:
            apply_lora(model, read_lora(subject.lora), settings.strength)
        if subject.checkpoint:
            load_result(model, subject.checkpoint)
        if model.too_long([*settings.prompt, settings.negative_prompt]):
            reporter.say("The model reads only the first 75 tokens of a prompt.")
        prompts = [Prompt.encode(model, text, settings.negative_prompt) for text in settings.prompt]
        model.release(*subject.source.text_encoders)
        sampler = Sampler(model, side, settings.steps, settings.guidance)
        seeds = range(settings.seed, settings.seed + settings.count)
        pictures = (picture for prompt in prompts for picture in sampler.draw(prompt, seeds))
        unused = (path for number in count(1) if not (path := folder / f"{number:04d}.png").exists())
        for picture, path in zip(reporter.track("Drawing", pictures, len(prompts) * len(seeds)), unused, strict=False):
            picture.save(path)
            yield path
