"""What a run knows of the files that it wrote, and which of them are its result. Plain data."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, NamedTuple

from dreamtune.files import digest, file_digest


class Stamp(NamedTuple):
    """A file's content, by which it is known again."""

    size: int
    modified: int  # nanoseconds
    sha256: str

    @classmethod
    def of(cls, file: Path) -> "Stamp":
        status = file.stat()
        with file.open("rb") as content:
            return cls(status.st_size, status.st_mtime_ns, hashlib.file_digest(content, "sha256").hexdigest())

    def fits(self, file: Path) -> bool:
        """Whether the file holds this content. It is read only if it has been touched or copied."""
        try:
            status = file.stat()
            if status.st_size != self.size:
                return False
            return status.st_mtime_ns == self.modified or file_digest(file) == self.sha256
        except OSError:
            return False


@dataclass(frozen=True)
class Entry:
    """A file, or the files of a folder, written in one go."""

    files: dict[str, Stamp]  # by their paths within it. A single file's is "."
    step: int | None = None  # of the weights that it holds or came from
    form: str = ""  # whatever else decided its content
    handed_over: bool = False  # it is or was the run's result

    def own_files(self, path: Path) -> list[Path]:
        """The entry's files that still lie at the path as they were written."""
        return [path / name for name, stamp in self.files.items() if stamp.fits(path / name)]

    def intact(self, path: Path) -> bool:
        return len(self.own_files(path)) == len(self.files)

    @property
    def sha256(self) -> str:
        """A single file's own digest, or a digest of those of a folder's files."""
        digests = {name: self.files[name].sha256 for name in sorted(self.files)}
        return digests.get(".") or digest(digests)


@dataclass(frozen=True)
class Result:
    step: int  # 0 if an earlier release wrote it, and nothing says when
    why: Literal["last", "best"]
    length: int  # the steps that the run had taken then
    paths: list[Path] = field(default_factory=list)  # what the user was given
    copies: list[Path] = field(default_factory=list)  # the same weights in the run folder of an old command

    @property
    def everything(self) -> list[Path]:
        return [*self.paths, *self.copies]

    def describe(self) -> str:
        """Words such as "step 100, the best of 230"."""
        if not self.step:
            return "an earlier step"
        return f"step {self.step:,}, the {self.why} of {self.length:,}"


@dataclass
class Written:
    entries: dict[Path, Entry] = field(default_factory=dict)
    result: Result | None = None

    def holds(self, path: Path, step: int | None, form: str = "") -> bool:
        """Whether the run wrote the path at that step and in that form, and it is still so."""
        entry = self.entries.get(path)
        if not entry or entry.step != step or (form and entry.form and form != entry.form):
            return False
        return entry.intact(path)

    def intact_result(self) -> list[Path]:
        """The result's paths and copies that still hold it."""
        if not self.result:
            return []
        return [path for path in self.result.everything if self.holds(path, self.result.step)]

    def moved(self, there: Callable[[Path], Path]) -> "Written":
        """A copy with each path replaced by what `there` gives for it."""
        result = self.result
        if result:
            result = replace(result, paths=[*map(there, result.paths)], copies=[*map(there, result.copies)])
        return Written({there(path): entry for path, entry in self.entries.items()}, result)

    def lacks_result(self) -> bool:
        """Whether any of what the user was given is gone, or has been changed."""
        return not (self.result and self.result.paths and set(self.result.paths) <= set(self.intact_result()))
