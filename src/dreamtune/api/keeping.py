"""`--keep best`: makes a checkpoint a run's result."""

import shutil

from dreamtune.api.convert import convert
from dreamtune.errors import DreamtuneError
from dreamtune.events import Reporter
from dreamtune.files import replacing
from dreamtune.runs import MODEL_FOLDER, STATE_FILE, RunFolder
from dreamtune.training.checkpoints import newest_good


def check_replaceable(run: RunFolder) -> None:
    """The result may give way only while a checkpoint holds the same weights."""
    if run.visible_folder != run.path:
        raise DreamtuneError("--keep best does not replace the files that an old training script's command wrote.")
    if newest_good(run, Reporter()) != run.settings().steps:
        raise DreamtuneError(f"--keep best needs a sound checkpoint of the last step. Finish training {run.path}.")


def keep(run: RunFolder, step: int) -> None:
    if run.settings().method == "full":
        with replacing(run.path / MODEL_FOLDER) as draft:
            convert(run.path, draft, checkpoint=step, dtype="fp32", reporter=Reporter())
        return
    for file in run.checkpoint(step).glob("*.safetensors"):
        if file.name != STATE_FILE:
            with replacing(run.path / file.name) as draft:
                shutil.copyfile(file, draft)
