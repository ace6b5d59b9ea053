"""Class images for prior preservation (Ruiz et al. 2023): the base model's own idea of the subject's kind."""

from dataclasses import replace
from itertools import count, islice
from pathlib import Path

from filelock import FileLock

from dreamtune.data.examples import Example, inspect
from dreamtune.data.folder import Folder
from dreamtune.events import Reporter
from dreamtune.families.registry import Model
from dreamtune.files import cache_root, digest
from dreamtune.sampling import Prompt, Sampler
from dreamtune.settings import Concept, Preview

FIRST_SEED = 2**32  # clear of the seeds that people sample with


def class_examples(base: Model, concept: Concept, reporter: Reporter) -> list[Example]:
    """Generates only the images that are missing."""
    prompt, wanted = concept.class_prompt, concept.class_images
    if not prompt or not wanted:
        return []
    folder = concept.class_dir or cache_root() / "class-images" / digest(base.source.identity(), prompt)[:32]
    folder.mkdir(parents=True, exist_ok=True)

    def present(reporter: Reporter) -> list[Example]:
        entries = [replace(entry, captions=(prompt,)) for entry in Folder(folder).entries()[:wanted]]
        return inspect(entries, reporter, "Reading class images")

    with FileLock(cache_root() / "locks" / f"{digest(folder.resolve())[:32]}.lock"):
        if len(examples := present(reporter)) == wanted:
            return examples
        _generate(base, prompt, folder, wanted - len(examples), reporter)
        return present(Reporter())


def _generate(base: Model, text: str, folder: Path, missing: int, reporter: Reporter) -> None:
    paths = ((number, folder / f"class-{number:05d}.png") for number in count())
    free = dict(islice(((FIRST_SEED + number, path) for number, path in paths if not path.exists()), missing))
    prompt = Prompt.encode(base, text)
    base.release(*base.source.text_encoders)
    pictures = Sampler(base, Preview()).draw(prompt, list(free))
    for picture, path in zip(reporter.track("Making class images", pictures, missing), free.values(), strict=True):
        picture.save(path)
