"""Class images for prior preservation (Ruiz et al. 2023): the base model's own idea of the subject's kind."""

import re
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from itertools import count, islice
from pathlib import Path

from filelock import FileLock
from PIL import Image

from dreamtune.data.dataset import refuse_broken
from dreamtune.data.examples import Example, inspect
from dreamtune.data.folder import Folder
from dreamtune.errors import DreamtuneError
from dreamtune.files import cache_root, digest, remove_drafts, replacing
from dreamtune.files.paths import first_free
from dreamtune.models.model import Model
from dreamtune.progress.reporter import Reporter
from dreamtune.progress.wording import counted
from dreamtune.sampling.sampler import Prompt, Sampler
from dreamtune.settings import Concept, Preview

FIRST_SEED = 2**32  # clear of the seeds that people sample with
ROUNDS = 3


def class_examples(base: Model, concept: Concept, reporter: Reporter) -> list[Example]:
    """Generates only the images that are missing. Blank ones, such as a safety filter leaves, do not count."""
    prompt, wanted = concept.class_prompt, concept.class_images
    if not prompt or not wanted:
        return []
    folder = concept.class_dir or cache_root() / "class-images" / digest(base.source.identity(), prompt)[:32]
    folder.mkdir(parents=True, exist_ok=True)
    world, lock = base.runtime.world, FileLock(cache_root() / "locks" / f"{digest(folder.resolve())[:32]}.lock")
    with lock if world.is_main else nullcontext():
        if world.is_main:
            remove_drafts(folder)
        world.wait()  # the others look only once it holds the lock
        usable, blank = _present(folder, prompt, wanted, reporter)
        for _ in range(ROUNDS):
            if world.any(len(usable) < wanted) == [True]:
                _generate(base, prompt, folder, wanted - len(usable), reporter)
                usable, blank = _present(folder, prompt, wanted, Reporter())
    if len(usable) < wanted:
        raise DreamtuneError(f'The model keeps drawing blank images for "{prompt}". Try --precision fp32.')
    if blank:
        reporter.say(f"Passed over {counted(blank, 'blank class image')} in {folder}.")
    return usable


def _present(folder: Path, prompt: str, wanted: int, reporter: Reporter) -> tuple[list[Example], int]:
    """Reads no more of a large folder than it must."""
    entries = (
        replace(entry, captions=(prompt,)) for entry in Folder(folder).entries() if _shows(Path(entry.name), prompt)
    )
    usable: list[Example] = []
    blank = 0
    while more := list(islice(entries, wanted - len(usable))):
        examples, broken = inspect(more, reporter, "Reading class images")
        refuse_broken(broken)
        usable += [example for example in examples if not example.blank]
        blank += sum(example.blank for example in examples)
    return usable, blank


def _shows(path: Path, prompt: str) -> bool:
    """False of an image that dreamtune generated for another prompt."""
    if not re.fullmatch(r"class-\d+\.png", path.name):
        return True
    with suppress(OSError), Image.open(path) as image:
        return str(image.info.get("parameters", prompt + "\n")).startswith(prompt + "\n")
    return True  # it is broken, and will be reported as that


def _generate(base: Model, text: str, folder: Path, missing: int, reporter: Reporter) -> None:
    paths = (folder / f"class-{number:05d}.png" for number in count())
    free = [first_free(paths).name for _ in range(missing)]
    made = base.runtime.world.share_out(free, partial(_supply, base, text, folder, reporter))
    for name, content in reporter.track("Making class images", made, missing):
        if not (folder / name).exists():  # processes may share the folder
            with replacing(folder / name, shared=True) as draft:
                draft.write_bytes(content)


def _supply(base: Model, text: str, folder: Path, reporter: Reporter, names: list[str]) -> Iterator[bytes]:
    """What another machine lacks and this one has is passed on as it is."""
    seeds = {name: FIRST_SEED + int(name[6:-4]) for name in names if not (folder / name).exists()}
    drawn = _draw(base, text, list(seeds.values()), reporter)
    return (next(drawn) if name in seeds else (folder / name).read_bytes() for name in names)


def _draw(base: Model, text: str, seeds: list[int], reporter: Reporter) -> Iterator[bytes]:
    base.release("unet")  # of an earlier round, as the text encoders may not fit beside it
    prompt = Prompt.encode(base, text)
    base.release(*base.source.text_encoders)
    for picture in Sampler(base, Preview(), for_training=True).generate(prompt, seeds=seeds, reporter=reporter):
        yield picture.png()
