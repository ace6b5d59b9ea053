"""Which folder a new run takes, and which runs a path stands for."""

import os
from pathlib import Path
from urllib.parse import quote

from dreamtune.errors import DreamtuneError
from dreamtune.files import digest
from dreamtune.files.paths import nearest_folder
from dreamtune.progress.wording import listed
from dreamtune.run.folder import MARK, RunFolder, spare_home
from dreamtune.run.ledger import read_ledger
from dreamtune.run.state import is_run, read_status
from dreamtune.settings import Settings
from dreamtune.settings.recipes import folder_name, run_name

DEEPEST = 4  # as in earlier-results/step-N/checkpoints/last.ckpt


def folder_for(settings: Settings) -> RunFolder:
    """The run folder of a command."""
    return RunFolder(plain_path(settings.output or named_folder(Path("runs"), run_name(settings))))


def named_folder(parent: Path, name: str) -> Path:
    """The folder in `parent` for the run of this name. Two names that shorten to the same get one each."""
    usual = parent / folder_name(name)
    own = parent / f"{usual.name}-{digest(name)[:8]}"
    holder = read_status(RunFolder(usual)).name if is_run(RunFolder(usual)) else name
    return own if own.exists() or (holder != name and folder_name(holder) == usual.name) else usual


def plain_path(path: Path) -> Path:
    """The absolute path, with no ".." in it."""
    return path.resolve() if ".." in path.parts else path.absolute()


def unlinked(folder: Path) -> Path:
    """The folder that a link leads to, or else the plain path. What lies beside that is on the same drive."""
    folder = plain_path(folder)
    return folder if folder.resolve() == folder.parent.resolve() / folder.name else folder.resolve()


def beside(output: Path) -> Path:
    """The run folder for an old command's output folder. It lies outside, as people upload that folder whole."""
    spare = spare_home() / f"{quote(os.fsencode(output), safe='')}{MARK}"
    usual = output.parent / f"{output.name}{MARK}"
    possible = output.name and (os.path.isdir(usual) or os.access(nearest_folder(output.parent), os.W_OK))
    return usual if possible and not os.path.isdir(spare) else spare


def runs_at(folder: Path) -> list[RunFolder]:
    """The run that the folder holds, or else those of the old commands that had it as their output folder."""
    folder = plain_path(folder)
    if is_run(RunFolder(folder)):
        return [RunFolder(folder)]
    return [run for run in possible_runs(folder) if is_run(run)]


def possible_runs(output: Path) -> list[RunFolder]:
    """The folders that would hold the runs of old commands with this output folder. None of them has been read."""
    paths = [beside(unlinked(output)), output / MARK, *sorted(output.glob(f"{MARK}/*"))]
    return [RunFolder(path) for path in paths if os.path.isdir(path)]


def find_run(path: Path) -> RunFolder | None:
    """The one run that a folder stands for, or None if it stands for none."""
    runs = runs_at(path)
    if len(runs) > 1:
        folders = listed([str(run.path) for run in runs])
        raise DreamtuneError(f"{path} holds several runs. Give one's result file, or its folder:{folders}")
    return runs[0] if runs else None


def named_run(path: Path) -> RunFolder:
    """The run that the user means by a run folder, an old command's output folder, or a file that a run wrote."""
    if run := find_run(path) or writer_of(plain_path(path)):
        return run
    raise DreamtuneError(f"{path} is not a run folder. Give the output folder of dreamtune train.")


def writer_of(path: Path) -> RunFolder | None:
    """The run that wrote this file or folder, if it is still as that run wrote it."""
    for folder in filter(os.path.isdir, [path, *path.parents[:DEEPEST]]):
        for run in runs_at(folder):
            if (entry := read_ledger(run).entries.get(path)) and entry.intact(path):
                return run
    return None
