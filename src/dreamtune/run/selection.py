"""What `sample` and `convert` are pointed at."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from dreamtune.errors import DreamtuneError
from dreamtune.families.locate import locate
from dreamtune.families.matching import matching
from dreamtune.families.prediction import with_prediction
from dreamtune.families.single_file import predicting
from dreamtune.families.source import INDEX, Source
from dreamtune.files import user_path
from dreamtune.formats.names import EMBEDDING_FILE, LORA_FILE, MODEL_FOLDER, embedding_beside
from dreamtune.run.folder import CHECKPOINTS, RunFolder, result_files
from dreamtune.settings import ModelChoice, Resolved
from dreamtune.settings.commands import Selection


@dataclass(frozen=True)
class Selected:
    """A base model, perhaps with an adapter and a learnt token, perhaps with a checkpoint of all its weights."""

    source: Source
    lora: Path | None = None
    checkpoint: Path | None = None
    run: RunFolder | None = None
    embedding: Path | None = None


def select(wanted: Selection) -> Selected:
    path = user_path(wanted.source)
    # What training printed or saved stands for its run.
    path = path.parent if path.name in (LORA_FILE, EMBEDDING_FILE) and path.is_file() else path
    if path.parent.name == CHECKPOINTS and (match := re.fullmatch(r"step-(\d+)", path.name)):
        path, wanted = path.parents[1], replace(wanted, checkpoint=int(match[1]))
    run = RunFolder.within(path)
    if run and (wanted.checkpoint or not (path / INDEX).exists()):
        selected = _from_run(run, wanted)
    elif wanted.checkpoint:
        raise DreamtuneError(f"--checkpoint needs a run folder, and {wanted.source} is not one.")
    else:
        selected = Selected(locate(wanted.source, wanted))
    if wanted.lora and selected.lora:
        raise DreamtuneError(f"{wanted.source} has a LoRA of its own. Give --lora with a base model.")
    if wanted.embedding and selected.embedding:
        raise DreamtuneError(f"{wanted.source} has a learnt token of its own. Give --embedding with a base model.")
    if wanted.lora:
        selected = _with_lora(selected, wanted.lora, wanted)
    if wanted.embedding:
        other = RunFolder.within(wanted.embedding)
        selected = replace(selected, embedding=other.path / EMBEDDING_FILE if other else wanted.embedding)
    if wanted.strength != 1 and not selected.lora:
        raise DreamtuneError("--strength has no effect without a LoRA.")
    return replace(selected, source=with_prediction(selected.source))


def _with_lora(selected: Selected, path: Path, wanted: Selection) -> Selected:
    """A run's adapter comes with the token and the clip skip that it was trained with."""
    file = named.path / LORA_FILE if (named := RunFolder.within(path)) else path
    run = RunFolder(file.parents[2] if file.parent.parent.name == CHECKPOINTS else file.parent)
    source = selected.source
    if file.name == LORA_FILE and run.identity() and not wanted.clip_skip and source.family != "sdxl":
        source = replace(source, clip_skip=run.settings().clip_skip or source.clip_skip)
    return replace(selected, source=source, lora=file, embedding=embedding_beside(file) or selected.embedding)


def _from_run(run: RunFolder, wanted: Selection) -> Selected:
    trained, steps, step = run.settings(), run.checkpoint_steps(), wanted.checkpoint
    folder = run.checkpoint(step) if step else run.path
    saved = f"Its checkpoints, for --checkpoint: {', '.join(map(str, steps)) or 'none'}."
    if trained.method == "full" and not step:
        if (folder / MODEL_FOLDER).exists():
            choice = replace(wanted, clip_skip=wanted.clip_skip or trained.clip_skip)  # no pipeline holds it
            return Selected(locate(str(folder / MODEL_FOLDER), choice), run=run)
        if trained.steps in steps:  # a replaced tool's run, whose result lies elsewhere
            step, folder = trained.steps, run.checkpoint(trained.steps)
    if step and step not in steps:
        raise DreamtuneError(f"{run.path} has no checkpoint of step {step}. {saved}")
    if not step and not all((folder / name).exists() for name in result_files(trained)):
        raise DreamtuneError(f"{run.path} has not finished. {saved}")
    base = _base(run, trained, wanted)
    if trained.method == "full":
        return Selected(base, checkpoint=folder, run=run)
    lora, embedding = (folder / name if name in result_files(trained) else None for name in (LORA_FILE, EMBEDDING_FILE))
    return Selected(base, lora, run=run, embedding=embedding)


def _base(run: RunFolder, trained: Resolved, wanted: Selection) -> Source:
    """The run's base model as it was trained on, but for what the user now says of it."""
    changes = {name: value for name, value in vars(wanted.part(ModelChoice)).items() if value}
    identity = run.identity().get("model")
    base = locate(trained.model, trained.part(ModelChoice, **changes))
    if not changes:
        note = f"{base.name} has changed since this run was trained on it."
        return matching(base, identity) or replace(base, notes=(*base.notes, note))
    if base.prediction_from == "nothing":
        with suppress(DreamtuneError):  # the change may stand in for a file that is gone
            if begun := matching(locate(trained.model, trained.part(ModelChoice)), identity):
                return replace(predicting(base, begun.prediction_type), prediction_from="run")
    return base
