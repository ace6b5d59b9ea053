"""Holds a model's prediction type to what its denoiser really predicts."""

from dataclasses import replace

from dreamtune.errors import DreamtuneError
from dreamtune.files import cache_root, digest, replacing
from dreamtune.models.source import Source
from dreamtune.models.sources.locate import SHORT_NAMES
from dreamtune.models.table import MINIATURE
from dreamtune.progress.reporter import Reporter

VERSION = 1  # raise it when a probe could judge the same weights otherwise


class UnclearPredictionError(DreamtuneError):
    pass


def with_prediction(source: Source) -> Source:
    """Returns an unmarked single file with the prediction type that its denoiser shows, and any other as it is."""
    if source.prediction_from != "nothing":
        return source
    observed = _observed(source)
    if observed is None:
        source.check_unclear_prediction()
    if observed != "v_prediction":
        return replace(source, prediction_from="probe")
    note = (
        f"{source.title} is not marked as a v-prediction model, but behaves as one, and is taken as one. "
        "If its maker says that it has zero terminal SNR, add --zero-terminal-snr."
    )
    return replace(source.predicting(observed), prediction_from="probe", notes=(*source.notes, note))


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
    """Returns what the denoiser predicts, or None if that is unclear. The answer is kept in the cache."""
    rightly_labelled = source.name == MINIATURE.short_name or source.hub_id in SHORT_NAMES.values()
    if rightly_labelled and source.prediction_from != "user":
        return source.prediction_type
    record = cache_root() / "predictions" / digest(VERSION, source.digest(source.denoiser))
    if not record.exists():
        found = source.probe_prediction()
        with replacing(record, shared=True) as draft:
            draft.write_text(found or "", encoding="ascii")
    return record.read_text(encoding="ascii") or None
