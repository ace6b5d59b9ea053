"""Moves a run, or all that it did after some step, to previous-N, where it is a run of its own."""

import re
import shutil
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from dreamtune.files import replacing
from dreamtune.files.aside import move_all
from dreamtune.files.paths import first_free, is_vacant, numbered
from dreamtune.files.records import read_record, write_record
from dreamtune.formats.names import STATE_FILE
from dreamtune.run.finding import unlinked
from dreamtune.run.folder import CHECKPOINTS, EVALUATION, IDENTITY_FILE, LOGS, MARK, METRICS_FILE, SAMPLES, RunFolder
from dreamtune.run.ledger import LEDGER_FILE, PREVIOUS, read_ledger, write_ledger
from dreamtune.run.state import pass_on_ending
from dreamtune.run.written import Written
from dreamtune.settings.file import SETTINGS_FILE

MOVE_FILE = "dreamtune-moving.json"  # is there only while a move is under way
RECORDS = (SETTINGS_FILE, METRICS_FILE, IDENTITY_FILE)


def retire(run: RunFolder, after: int | None = None) -> RunFolder | None:
    """Moves what the run wrote after that step, or all of it. Only its own files go.

    Returns the run that they now make up, or None if there was nothing to move.
    """
    written = read_ledger(run)
    leaving = _leaving(written, after)
    has_work = _states(run, after) or leaving.result or any(entry.step for entry in leaving.entries.values())
    if not has_work and (after is not None or not _records(run, written)):
        return None
    folders = numbered(run.workplace / PREVIOUS)
    aside = first_free(folders, lambda folder: is_vacant(folder) and is_vacant(run.with_output(folder).path))
    write_ledger(run, written)  # an earlier release's is drawn up from the files, which are about to go
    write_record(run.path / MOVE_FILE, {"to": aside.name, "after": after})
    return finish_retiring(run)


def finish_retiring(run: RunFolder) -> RunFolder | None:
    """Carries out the move that is noted in the folder, from wherever a kill left it. Returns the run that moved."""
    move = read_record(run.path / MOVE_FILE)
    if not move:
        return None
    after = move["after"]
    twin = run.with_output(run.workplace / Path(move["to"]).name)
    written = read_ledger(run)
    leaving = _leaving(written, after)
    records = _records(run, written)

    def there(path: Path) -> Path:
        return (twin.path if run.holds(path) else twin.output) / run.relative(path)

    twin.path.mkdir(parents=True, exist_ok=True)
    _link_to_same_drive(run.path / CHECKPOINTS, twin.path / CHECKPOINTS, twin.output.name)
    if leaving.entries and not (twin.path / LEDGER_FILE).exists():
        write_ledger(twin, leaving.moved(there))
        pass_on_ending(run, twin)
    for file in records:
        with replacing(there(file)) as draft:
            shutil.copy2(file, draft)
    own = [file for path, entry in leaving.entries.items() for file in entry.own_files(path)]
    files = [file for file in (*_states(run, after), *own, *_known_by_name(run)) if file not in records]
    move_all({file: there(file) for file in files})
    _remove_emptied(run, files)

    staying = {path: entry for path, entry in written.entries.items() if path not in leaving.entries or path in records}
    write_ledger(run, Written(staying, None if leaving.result else written.result))
    if after is None:
        for file in records:
            file.unlink()
    (run.path / MOVE_FILE).unlink()
    return twin


def _leaving(written: Written, after: int | None) -> Written:
    """The part of the ledger that moves. It includes the scores and the report, which tell of the later work too."""
    if after is None:
        return written
    result = written.result if written.result and written.result.length > after else None
    chosen = result.everything if result else []
    entries = written.entries.items()
    later = {path: entry for path, entry in entries if entry.step is None or entry.step > after or path in chosen}
    return Written(later, result)


def _states(run: RunFolder, after: int | None) -> list[Path]:
    return [run.checkpoint(step) / STATE_FILE for step in run.checkpoint_steps() if step > (after or 0)]


def _records(run: RunFolder, written: Written) -> list[Path]:
    """The files that say what the run is, which both parts of it need. An old command may have some of its own."""
    theirs = [path for path in written.entries if not run.holds(path) and written.holds(path, None)]
    return [file for file in (*theirs, *(run.path / name for name in RECORDS)) if file.is_file()]


def _known_by_name(run: RunFolder) -> list[Path]:
    """The images that were scored, and TensorBoard's logs. Nobody else gives files such names."""
    images = run.path.glob(f"{EVALUATION}/*/*.png")
    scored = [file for file in images if re.fullmatch(r"[0-9a-f]{12}(-\d+)?", file.stem)]
    return [*scored, *run.path.glob(f"{LOGS}/*tfevents*{MARK}")]


def _link_to_same_drive(folder: Path, twin: Path, name: str) -> None:
    """Links `twin` to a subfolder `name` of a folder that lies on another drive. This one may have no room for it."""
    if folder.is_dir() and folder.stat().st_dev != twin.parent.stat().st_dev:
        with suppress(OSError):  # Windows lets few users make links, and then they are copied
            (folder / name).mkdir()
            twin.symlink_to((folder / name).resolve(), target_is_directory=True)


def _remove_emptied(run: RunFolder, files: list[Path]) -> None:
    """Removes the folders that held only these files, but for those that may have been the user's all along."""
    folders: set[Path] = set()
    for file in files:
        folders.update(takewhile(lambda folder: folder not in (run.path, run.output), file.parents))
    spared = {run.path / name for name in (CHECKPOINTS, SAMPLES, LOGS)}
    for folder in sorted(folders - spared, reverse=True):
        with suppress(OSError):
            if unlinked(folder) == folder:  # Windows would remove a link, whatever lies behind it
                folder.rmdir()
