"""`--keep best`: makes a checkpoint a run's result."""

import shutil

from dreamtune.api.convert import convert
from dreamtune.errors import DreamtuneError
from dreamtune.events import Reporter
from dreamtune.files import replacing
from dreamtune.formats.names import MODEL_FOLDER
from dreamtune.run.folder import RunFolder, result_files
from dreamtune.training.checkpoints import newest_good


def check_replaceable(run: RunFolder) -> None:
    """The result may give way only while a checkpoint holds the same weights."""
    if run.visible_folder != run.path:
        raise DreamtuneError("--keep best does not replace the files that an old training script's command wrote.")
    if newest_good(run, Reporter()) != run.settings().steps:
        raise DreamtuneError(f"--keep best needs a sound checkpoint of the last step. Finish training {run.path}.")


def keep(run: RunFolder, step: int) -> None:
    for name in result_files(run.settings()):
        with replacing(run.path / name) as draft:
            if name == MODEL_FOLDER:
                convert(run.path, draft, checkpoint=step, dtype="fp32", reporter=Reporter())
            else:
                shutil.copyfile(run.checkpoint(step) / name, draft)
