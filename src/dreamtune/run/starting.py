"""What follows from the adapter that a run starts from."""

from collections import Counter
from typing import TYPE_CHECKING, Any, get_args

from dreamtune.errors import DreamtuneError
from dreamtune.formats.names import embedding_beside
from dreamtune.models.source import Source
from dreamtune.progress.reporter import Reporter
from dreamtune.settings import Layers, Resolved, Settings
from dreamtune.settings.presets import PLAIN

if TYPE_CHECKING:
    from dreamtune.formats.lora.layers import Lora


def read_start(source: Source, given: Settings, reporter: Reporter) -> "Lora":
    """The layers of --start-from, which are none without it."""
    if not given.start_from:
        return {}
    from dreamtune.formats.lora.layers import method_of
    from dreamtune.formats.lora.reading import read_lora

    lora = read_lora(given.start_from, source, reporter)
    if (method := method_of(lora)) != given.method:
        raise DreamtuneError(f"{given.start_from[0].absolute()} is a {method}. Give --method {method}.")
    if method != "lokr" and given.rank not in (None, rank := _rank_and_alpha(lora)[0]):
        raise DreamtuneError(f"{given.start_from[0]} has rank {rank}, not {given.rank}.")
    return lora


def settings_from_start(lora: "Lora", given: Settings) -> dict[str, Any]:
    """The settings that the adapter decides. It keeps its shape, rather than grow to a preset's."""
    if not lora:
        return {}
    from dreamtune.adapters.fresh import holds

    decided: dict[str, Any] = {"start_from": tuple(path.absolute() for path in given.start_from)}
    if given.method != "lokr":  # its layers' shapes are their own
        decided["rank"], decided["alpha"] = _rank_and_alpha(lora)
    if given.preset == PLAIN:
        return decided
    if given.layers is None:
        covering = (layers for layers in get_args(Layers) if all(holds(layers, path) for _, path in lora))
        decided["layers"] = next(covering, "all")
    if given.train_text_encoder is None and all(part == "unet" for part, _ in lora):
        decided["train_text_encoder"] = False
    return decided


def review_start(lora: "Lora", source: Source, given: Settings, settings: Resolved, reporter: Reporter) -> None:
    if idle := {part for part, _ in lora} - set(source.trained_parts(settings)):
        reporter.say(f"The starting LoRA's layers for the {min(idle)} are left out, as that is not being trained.")
    for file in filter(None, map(embedding_beside, settings.start_from)):
        reporter.say(
            f"The token goes on from {file}." if given.token else f"{file} is left out, as there is no --token."
        )
    if given.alpha not in (None, alpha := settings.alpha):
        reporter.say(f"The starting LoRA keeps its alpha of {alpha:g}, so that it goes on at the strength it had.")


def _rank_and_alpha(lora: "Lora") -> tuple[int, float]:
    """Those of most of its layers."""
    return Counter((layer.rank, layer.alpha) for layer in lora.values()).most_common(1)[0][0]
