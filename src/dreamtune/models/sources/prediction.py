"""Holds a model's prediction type to what its UNet really predicts."""

from dataclasses import replace

from dreamtune.errors import DreamtuneError
from dreamtune.files import cache_root, digest, replacing
from dreamtune.models.source import Source
from dreamtune.models.sources.locate import SHORT_NAMES
from dreamtune.models.sources.single_file import UnclearPredictionError, predicting
from dreamtune.progress.reporter import Reporter

VERSION = 1  # raise it when the probe could judge the same weights otherwise


def with_prediction(source: Source) -> Source:
    """An unmarked single file with the prediction type that its UNet shows. Any other model as it is."""
    if source.prediction_from != "nothing":
        return source
    found = _observed(source)
    if found is None and source.family.name == "sd2":  # the one family of which both kinds are common
        raise UnclearPredictionError(
            f"{source.name} is an SD 2 model that does not show what it predicts. "
            "Add --prediction-type v_prediction (the 768 px models) or --prediction-type epsilon (the 512 px ones)."
        )
    if found != "v_prediction":
        return replace(source, prediction_from="probe")
    note = (
        f"{source.title} is not marked as a v-prediction model, but behaves as one, and is taken as one. "
        "If its maker says that it has zero terminal SNR, add --zero-terminal-snr."
    )
    return replace(predicting(source, found), prediction_from="probe", notes=(*source.notes, note))


def check_prediction(source: Source, reporter: Reporter) -> None:
    """Refuses to train a model whose own label is wrong. What the user or a stored run chose is only remarked on."""
    label = source.prediction_type
    found = _observed(source)
    if found in (None, label):
        return
    if source.prediction_from == "user":
        reporter.say(f"The model now predicts {found}. Training will turn it towards {label}, which takes many steps.")
    elif source.prediction_from == "run":
        reporter.say(
            f"This run began with {label} as its target, and goes on so. But its base model predicts {found}, so the "
            f"result may be poor. To train it properly, give --prediction-type {found} and a new --output."
        )
    else:
        raise DreamtuneError(
            f"{source.name} is labelled {label}, but behaves as a {found} model, so training would spoil it. "
            f"Add --prediction-type {found}. To train towards {label} all the same, add --prediction-type {label}."
        )


def _observed(source: Source) -> str | None:
    """What the UNet predicts, or None if that is unclear. The answer is kept in the cache."""
    if source.prediction_from != "user" and (source.name == "miniature" or source.hub_id in SHORT_NAMES.values()):
        return source.prediction_type  # these labels are known to be right
    record = cache_root() / "predictions" / digest(VERSION, source.digest("unet"))
    if not record.exists():
        from dreamtune.models.sources.probe import probe

        found = probe(source)
        with replacing(record, shared=True) as draft:
            draft.write_text(found or "", encoding="ascii")
    return record.read_text(encoding="ascii") or None
