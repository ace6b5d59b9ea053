"""Run folders of formats 1 to 3 that lie inside an old command's result, which people upload whole."""

from pathlib import Path

from dreamtune.errors import DreamtuneError
from dreamtune.files.aside import move
from dreamtune.files.paths import first_free, numbered
from dreamtune.progress.reporter import Reporter
from dreamtune.run.finding import beside
from dreamtune.run.folder import MARK, PAGE_FOLDER, RunFolder
from dreamtune.run.ledger import PREVIOUS
from dreamtune.run.state import is_run


def moved_out(output: Path, reporter: Reporter) -> RunFolder:
    """Moves any run folder that lies inside the output folder to its place beside it, and returns that place."""
    run = RunFolder(beside(output))
    inner = RunFolder(output / MARK)
    if not is_run(inner):
        return run
    if inner.busy():
        raise DreamtuneError(f"Another run is writing to {inner.path}. Wait for it to end, or stop it.")
    target = first_free(numbered(run.path / PREVIOUS)) / MARK if run.path.exists() else run.path
    move(inner.path, target)
    for nested in [path for path in target.iterdir() if is_run(RunFolder(path))]:  # kohya's, of the same output folder
        move(nested, inner.path / nested.name)
    for earlier in [path for path in sorted(output.glob(f"{PREVIOUS}-*/{MARK}")) if is_run(RunFolder(path))]:
        aside = first_free(numbered(run.path / PREVIOUS))
        move(earlier.parent, aside)
        move(aside / MARK, run.with_output(aside).path)
        reporter.say(f"{earlier.parent} holds an earlier run, and moves to {aside}.")
    if (output / PAGE_FOLDER).is_dir() and not (run.path / PAGE_FOLDER).exists():
        move(output / PAGE_FOLDER, run.path / PAGE_FOLDER)
    reporter.say(f"The run's own files show your photos and paths, so they move out of {output}, to {target}.")
    return RunFolder(target)
