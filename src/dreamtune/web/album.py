"""A folder of photos as training will read it, with captions that can be changed."""

from io import BytesIO
from pathlib import Path

from PIL import ImageOps

from dreamtune.data.captions import as_captions
from dreamtune.data.dataset import DATASET_SUFFIXES, MOST_CAPTION_CHARACTERS
from dreamtune.data.examples import Entry, inspect
from dreamtune.data.folder import Folder
from dreamtune.data.views import Framing
from dreamtune.errors import DreamtuneError
from dreamtune.files import may_be_hub_id, read_text, replacing, user_path
from dreamtune.progress.reporter import Reporter
from dreamtune.settings import Concept

THUMBNAIL = (384, 384)


class Album:
    """Lists the files and reads the captions. No image is decoded until it is looked at."""

    def __init__(self, concept: Concept) -> None:
        self.root, self._concept = user_path(concept.data), concept
        unseen = DreamtuneError(f"{concept.data} can be trained on, but only folders of photos are shown here.")
        if not self.root.exists() and may_be_hub_id(concept.data):
            raise unseen
        self._folder = folder = Folder(self.root / (concept.dataset_dir or ""), concept)
        if not folder.images and any(file.suffix in DATASET_SUFFIXES for file in folder.files):
            raise unseen
        self.entries = folder.entries() if concept.ignore_captions else folder.captioned_entries()
        self.skipped = [item for item in folder.skipped() if not item.litter]
        self.captions = {entry.name: " | ".join(entry.captions) for entry in self.entries}
        self._shared = set(folder.shared_side_cars())
        self._unreadable = {item.name: item.reason for item in self.skipped if item.broken}

    def why_fixed(self, entry: Entry) -> str:
        """Empty if the caption can be changed here."""
        image = Path(entry.name)
        if self._concept.ignore_captions:
            return "Captions are being ignored."
        if image in self._folder.table_captions:
            return "From the table of captions. Change it there."  # a side-car would contradict it
        for file in self._folder.side_cars(image):
            if str(file) in self._unreadable:
                return f"{file.name} {self._unreadable[str(file)]}"
            if file in self._shared:
                return f"{file.name} serves several images. Change it there."
        return ""

    def set_caption(self, entry: Entry, text: str) -> None:
        image, (caption,) = Path(entry.name), as_captions(text)
        if reason := self.why_fixed(entry):
            raise DreamtuneError(reason)
        if len(caption) > MOST_CAPTION_CHARACTERS:
            raise DreamtuneError(f"A caption may have {MOST_CAPTION_CHARACTERS:,} characters at most.")
        files = self._folder.side_cars(image) or [self._folder.new_side_car(image)]
        for file in filter(Path.exists, files):
            if as_captions(read_text(file)) != (self.captions[entry.name],):
                raise DreamtuneError(f"{file.name} was changed elsewhere. Reload the page to see it.")
        for file in files:
            with replacing(file) as draft:
                draft.write_text(caption, encoding="utf-8")
        self.captions[entry.name] = caption


def problem_with(entry: Entry) -> str:
    return "".join(item.reason for item in inspect([entry], Reporter(), "")[1])


def thumbnail(entry: Entry, framing: Framing) -> bytes | None:
    """A JPEG of what training will see, unless the file is broken."""
    for example in inspect([entry], Reporter(), "")[0]:
        seen = framing.typical_view(example).render()
        ImageOps.contain(seen, THUMBNAIL).save(content := BytesIO(), "JPEG", quality=88)
        return content.getvalue()
    return None
