"""Finds the reading of a base model that a stored run began with."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from dreamtune.models.source import Source
from dreamtune.models.sources.parts import FolderPart, Part


def matching(source: Source, identity: str | None) -> Source | None:
    """Returns the model with that identity, if it differs from `source` only in what dreamtune chose for the user.

    That is the fp16 or the fp32 copy of each network, the prediction type of an unmarked file, and whether it is
    taken as distilled.
    """
    if identity is None:
        return None
    for ask_hub in (False, True):
        for candidate in _readings(source, ask_hub):
            if candidate.identity() == identity:
                return _as_begun(candidate)
    return None


def _as_begun(source: Source) -> Source:
    """Returns the model with its prediction type marked as the run's, unless the user has said the same already."""
    return source if source.prediction_from == "user" else replace(source, prediction_from="run")


def _readings(source: Source, ask_hub: bool) -> Iterator[Source]:
    """Yields the model with each label that it could have, and each precision of each network."""
    labelled = [source]
    if source.prediction_from == "nothing":
        labelled.append(source.predicting("v_prediction"))
    if other := source.other_reading():
        labelled.append(other)
    for model in labelled:
        for networks in product(*(_copies(model.parts[name], ask_hub) for name in model.networks)):
            yield replace(model, parts=model.parts | dict(zip(model.networks, networks, strict=True)))


def _copies(part: Part, ask_hub: bool) -> list[Part]:
    if not isinstance(part, FolderPart):
        return [part]
    if ask_hub:
        part = replace(part, repository=part.repository.whole())
    return [part, *part.other_precision()]
