"""Class images for prior preservation (Ruiz et al. 2023): the base model's own idea of the subject's kind."""

from dataclasses import replace
from itertools import count, islice
from pathlib import Path

from filelock import FileLock

from dreamtune.data.examples import Example, inspect
from dreamtune.data.folder import Folder
from dreamtune.events import Reporter
from dreamtune.families.registry import open_model
from dreamtune.families.source import Source
from dreamtune.files import cache_root, digest
from dreamtune.runtime.device import Runtime
from dreamtune.sampling import Prompt, Sampler
from dreamtune.settings import Resolved

FIRST_SEED = 2**32  # clear of the seeds that people sample with


def class_examples(source: Source, runtime: Runtime, settings: Resolved, reporter: Reporter) -> list[Example]:
    """Generates only the images that are missing."""
    prompt, wanted = settings.class_prompt, settings.class_images
    if not prompt or not wanted:
        return []
    folder = settings.class_dir or cache_root() / "class-images" / digest(source.identity(), prompt)[:32]
    folder.mkdir(parents=True, exist_ok=True)
    locks = cache_root() / "locks"
    with FileLock(locks / f"{digest(folder.resolve())[:32]}.lock"):
        present = Folder(folder).entries()[:wanted]
        examples = inspect([replace(entry, captions=(prompt,)) for entry in present], reporter, "Reading class images")
        if len(present) == wanted:
            return examples
        _generate(source, runtime, prompt, folder, wanted - len(present), reporter)
        return inspect([replace(entry, captions=(prompt,)) for entry in Folder(folder).entries()], Reporter())


def _generate(source: Source, runtime: Runtime, text: str, folder: Path, missing: int, reporter: Reporter) -> None:
    paths = ((number, folder / f"class-{number:05d}.png") for number in count())
    free = dict(islice(((FIRST_SEED + number, path) for number, path in paths if not path.exists()), missing))
    model = open_model(source, runtime)
    prompt = Prompt.encode(model, text)
    model.release(*source.text_encoders)
    pictures = Sampler(model, source.native_resolution).draw(prompt, list(free))
    for picture, path in zip(reporter.track("Making class images", pictures, missing), free.values(), strict=True):
        picture.save(path)
    model.release(*source.networks)
