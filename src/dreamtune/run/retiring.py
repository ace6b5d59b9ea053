"""Moves a run, or all that it did after some step, to previous-N, where it is a run of its own."""

import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

from dreamtune.files.aside import move_all
from dreamtune.files.paths import numbered
from dreamtune.formats.names import STATE_FILE
from dreamtune.run.finding import unlinked
from dreamtune.run.folder import CHECKPOINTS, EVALUATION, IDENTITY_FILE, LOGS, MARK, METRICS_FILE, SAMPLES, RunFolder
from dreamtune.run.ledger import PREVIOUS, read_ledger, write_ledger
from dreamtune.run.written import Entry, Written
from dreamtune.settings.file import SETTINGS_FILE

# The identity comes last, so that a move which was cut short is finished by the next attempt.
RECORDS = (SETTINGS_FILE, METRICS_FILE, IDENTITY_FILE)


def retire(run: RunFolder, after: int | None = None) -> RunFolder | None:
    """Moves what the run wrote after that step, or all of it. Only its own files go.

    Returns the run that they now make up, or None if there was nothing to move.
    """
    written = read_ledger(run)
    leaving = _leaving(written, after)
    states = [run.checkpoint(step) / STATE_FILE for step in run.checkpoint_steps() if step > (after or 0)]
    records = [run.path / name for name in RECORDS if (run.path / name).is_file()]
    later = states or leaving.result or any(entry.step for entry in leaving.entries.values())
    if not (later or (after is None and records)):
        return None
    aside = next(
        x for x in numbered(run.workplace / PREVIOUS) if not x.exists() and not run.with_output(x).path.exists()
    )
    twin = run.with_output(aside)

    def there(path: Path) -> Path:
        if path.is_relative_to(run.path):
            return twin.path / path.relative_to(run.path)
        return aside / path.relative_to(run.output)

    twin.path.mkdir(parents=True)
    _link_to_same_drive(run.path / CHECKPOINTS, twin.path / CHECKPOINTS, aside.name)
    if leaving.entries:
        write_ledger(twin, _renamed(leaving, there))
    for file in records:
        shutil.copy2(file, there(file))
    files = [file for path, entry in leaving.entries.items() for file in entry.own_files(path)]
    files = [file for file in [*reversed(states), *files, *_known_by_name(run)] if file not in records]
    move_all({file: there(file) for file in files})
    _remove_emptied(run, files)

    staying = {path: entry for path, entry in written.entries.items() if path not in leaving.entries or path in records}
    write_ledger(run, Written(staying, None if leaving.result else written.result))
    if after is None:
        for file in records:
            file.unlink()
    return twin


def _leaving(written: Written, after: int | None) -> Written:
    """What belongs to no step, such as the scores and the report, tells of the later work too."""
    if after is None:
        return written
    result = written.result if written.result and written.result.length > after else None
    chosen = [*result.paths, *result.copies] if result else []

    def is_later(entry: Entry) -> bool:
        return entry.step is None or entry.step > after

    return Written({path: x for path, x in written.entries.items() if is_later(x) or path in chosen}, result)


def _renamed(written: Written, there: Callable[[Path], Path]) -> Written:
    result = written.result
    if result:
        result = replace(result, paths=[*map(there, result.paths)], copies=[*map(there, result.copies)])
    return Written({there(path): entry for path, entry in written.entries.items()}, result)


def _known_by_name(run: RunFolder) -> list[Path]:
    """The images that were scored, and TensorBoard's logs. Nobody else gives files such names."""
    images = run.path.glob(f"{EVALUATION}/*/*.png")
    scored = [file for file in images if re.fullmatch(r"[0-9a-f]{12}(-\d+)?", file.stem)]
    return [*scored, *run.path.glob(f"{LOGS}/*tfevents*{MARK}")]


def _link_to_same_drive(folder: Path, twin: Path, name: str) -> None:
    """Whoever links the checkpoints to another drive has no room for them on this one."""
    if folder.is_dir() and folder.stat().st_dev != twin.parent.stat().st_dev:
        with suppress(OSError):  # Windows lets few users make links, and then they are copied
            (folder / name).mkdir()
            twin.symlink_to((folder / name).resolve(), target_is_directory=True)


def _remove_emptied(run: RunFolder, files: list[Path]) -> None:
    """Removes the folders that held only these files, but for those that may have been the user's all along."""
    spared = {run.path / name for name in (CHECKPOINTS, SAMPLES, LOGS)}
    folders = {
        folder for file in files for folder in takewhile(lambda x: x not in (run.path, run.output), file.parents)
    }
    for folder in sorted(folders - spared, reverse=True):
        with suppress(OSError):
            if not any(folder.iterdir()) and unlinked(folder) == folder:
                folder.rmdir()
