"""`dreamtune convert`."""

from pathlib import Path
from typing import Any

from dreamtune.adapters.lora import merged
from dreamtune.errors import DreamtuneError
from dreamtune.files import check_writable, remove_drafts, replacing, user_path
from dreamtune.formats import lora as lora_files
from dreamtune.formats.metadata import family_metadata, model_metadata
from dreamtune.formats.pipeline import write_pipeline
from dreamtune.formats.single_file import write_single_file
from dreamtune.models.source import Source
from dreamtune.models.sources.loading import stored_weights, updated
from dreamtune.models.sources.locate import locate
from dreamtune.progress.console import reporting
from dreamtune.progress.reporter import Reporter
from dreamtune.run.selection import Selected, select
from dreamtune.run.weights import Weights, weights_of_file
from dreamtune.runtime.device import DTYPES
from dreamtune.settings import ConvertSettings, ModelChoice
from dreamtune.tensors.named import Tensors
from dreamtune.tensors.weight_files import PICKLE_SUFFIXES, WeightFile
from dreamtune.training.state_file import trained_weights

FILE_SUFFIXES = (".safetensors", *PICKLE_SUFFIXES)
# The header entries that say nothing of the machine or the data that a file came from.
SHAREABLE = (
    "modelspec.",
    "ss_network_",
    "ss_base_model_version",
    "ss_v2",
    "ss_output_name",
    "ss_resolution",
    "ss_clip_skip",
)


def convert(
    source: str | Path = "", target: str | Path | None = None, *, reporter: Reporter | None = None, **options: Any
) -> Path:
    """Writes a model or a LoRA in the format that the target's name implies.

    `options` are `ConvertSettings`' fields.
    """
    with reporting(reporter) as reporter:
        settings = ConvertSettings.from_mapping(options | {"source": source, "target": target})
        target, path = settings.target or Path(), user_path(settings.source)
        settings.refuse(["clip_skip", "embedding"], "on convert, as no model file holds it")
        _check_target(target)
        if (path / lora_files.peft.FILE).is_file() and not (settings.merge or settings.checkpoint):
            path /= lora_files.peft.FILE
        if not settings.checkpoint and path.is_file() and WeightFile(path).is_lora:
            weights = weights_of_file(path)
            if weights.note:
                reporter.say(weights.note)
            base = locate(settings.model) if settings.model else None
            written = _convert_lora(path, base, target, settings, reporter, _origin(weights))
        else:
            written = _convert_selected(select(settings), target, settings, reporter)
        reporter.say(f"Wrote {' and '.join(map(str, written))}")
        return target


def _check_target(target: Path) -> None:
    remove_drafts(target.parent)
    remove_drafts(target)  # a LoRA's folder, which a dead draft would keep from being empty
    if target.is_file() or (target.is_dir() and any(target.iterdir())):
        raise DreamtuneError(f"{target} already exists. Give a new name, or remove it first.")
    if target.suffix.casefold() not in FILE_SUFFIXES and target.suffix[1:].isalpha():
        raise DreamtuneError(f"There is no format {target.suffix}. Use .safetensors, .ckpt, .pt or a folder's name.")
    check_writable(target.absolute().parent)


def _convert_selected(selected: Selected, target: Path, settings: ConvertSettings, reporter: Reporter) -> list[Path]:
    if selected.weights and selected.weights.note:
        reporter.say(selected.weights.note)
    if selected.embedding and not selected.lora:
        raise DreamtuneError(f"A learnt token has one format, which other programs read as it is: {selected.embedding}")
    if selected.embedding:
        reporter.say(f"The learnt token is not in {target}. Load it too: {selected.embedding}")
    if (skip := selected.source.clip_skip) > 1:
        reporter.say(f"It was trained with clip skip {skip}, which no file holds. Set that where you use it.")
    if selected.lora and not (settings.lora or settings.merge):
        return _convert_lora(selected.lora, selected.source, target, settings, reporter, _origin(selected.weights))
    return _convert_model(selected, target, settings, reporter)


def _origin(weights: Weights | None) -> dict[str, str]:
    """Header entries that say which trained weights a file was made from."""
    facts = {"dreamtune.step": weights.step, "dreamtune.weights": weights.digest} if weights else {}
    return {key: str(value) for key, value in facts.items() if value}


def _convert_lora(
    path: Path, base: Source | None, target: Path, settings: ConvertSettings, reporter: Reporter, origin: dict[str, str]
) -> list[Path]:
    advice = "on a LoRA. To merge one, run: dreamtune convert BASE TARGET --lora FILE"
    settings.refuse(["lora", "merge", "ema", *vars(ModelChoice())], advice)
    lora, suffix = lora_files.read_lora(path, base, reporter), target.suffix.casefold()
    lora = {place: layer.at_strength(settings.strength) for place, layer in lora.items()}
    lora = lora_files.cast(lora, DTYPES[settings.dtype] if settings.dtype else None)
    if suffix not in FILE_SUFFIXES:
        target /= lora_files.peft.FILE
    usual = "diffusers" if target.name == lora_files.peft.FILE else "cloneofsimo" if suffix == ".pt" else "kohya"
    layout, pickled, header = settings.layout or usual, suffix in PICKLE_SUFFIXES, WeightFile(path).metadata
    stated = "sdxl" if "xl" in header.get("ss_base_model_version", "") else None
    family = base.family.name if base else stated or lora_files.family_of_lora(lora)
    metadata = family_metadata(family) | {key: text for key, text in header.items() if key.startswith(SHAREABLE)}
    metadata = {key: text for key, text in metadata.items() if "hash" not in key}  # of the bytes that were there
    files = {target: lora}
    if layout == "cloneofsimo" and pickled:
        lora_files.cloneofsimo.to_lists(lora)  # refuses before the first of the two files is written
        unet = {place: layer for place, layer in lora.items() if place[0] == "unet"}
        text = {place: layer for place, layer in lora.items() if place not in unet}
        files = {target: unet, target.with_suffix(f".text_encoder{suffix}"): text} if unet and text else files
    for file in files:
        _check_target(file)
    for file, layers in files.items():
        with replacing(file) as draft:
            lora_files.write_lora(draft, layers, layout, family, metadata | origin)
    return list(files)


def _convert_model(selected: Selected, target: Path, settings: ConvertSettings, reporter: Reporter) -> list[Path]:
    settings.refuse(["layout", "model"] + ["merge"] * (not selected.lora), "on a whole model")
    source = selected.source.with_average() if settings.ema else selected.source
    for note in source.notes:
        reporter.say(note)
    lora = lora_files.read_lora(selected.lora, source, reporter) if selected.lora else {}
    if foreign := {part for part, _ in lora} - set(source.networks):
        raise DreamtuneError(f"The LoRA was made for another model: this one has no {min(foreign)}.")
    source.download()
    trained = trained_weights(selected.checkpoint)

    def weights(part: str) -> Tensors:
        tensors = updated(stored_weights(source, part), trained.get(part, {}))
        dtype = DTYPES[settings.dtype] if settings.dtype else None
        return {
            name: tensor.to(dtype) for name, tensor in merged(part, tensors, lora, settings.strength, dtype).items()
        }

    with replacing(target) as draft:
        if target.suffix.casefold() in FILE_SUFFIXES:
            metadata = model_metadata(source, target.stem) | _origin(selected.weights)
            write_single_file(draft, source, weights, metadata)
        else:
            write_pipeline(draft, source, weights)
    return [target]
