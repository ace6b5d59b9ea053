"""Recognises a model in one .safetensors or .ckpt file. Such a file holds no config, so ours supply them."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from dreamtune.errors import DreamtuneError
from dreamtune.files import cache_root, check_format, digest, read_text, read_yaml, replacing
from dreamtune.hub import repository
from dreamtune.models.source import Source, family_of
from dreamtune.models.sources import edm
from dreamtune.models.sources.parts import TOKENIZER_FILES, VOCABULARY, FilePart, FolderPart, Part
from dreamtune.models.sources.published import CONFIGS, SCHEDULER, TOKENIZER, V_PREDICTION_UNET, Config, pipeline_index
from dreamtune.tensors.weight_files import WeightFile

EMBEDDED, FORMAT = "dreamtune.pipeline", 1  # the metadata key under which our own files carry their configs
UNET, EMA, VAE = "model.diffusion_model.", "model_ema.", "first_stage_model."
PREFIXES = {
    "sd1": {"unet": UNET, "vae": VAE, "text_encoder": "cond_stage_model.transformer."},
    "sd2": {"unet": UNET, "vae": VAE, "text_encoder": "cond_stage_model.model."},
    "sdxl": {
        "unet": UNET,
        "vae": VAE,
        "text_encoder": "conditioner.embedders.0.transformer.",
        "text_encoder_2": "conditioner.embedders.1.model.",
    },
}
PLAIN_NOTE = "{} holds plain weights and their moving average. The plain ones are used."


class UnclearPredictionError(DreamtuneError):
    pass


def identify(path: Path, prediction_type: str | None) -> Source:
    """`prediction_type` is for a file that states none. Without it, such a file is epsilon until it is probed."""
    file = WeightFile(path.absolute())
    edm.check_file(file)
    if EMBEDDED in file.metadata:
        stored = json.loads(file.metadata[EMBEDDED])
        check_format(path, stored["format"], FORMAT)
        return _source(file, stored["index"], stored["scheduler"], stored["configs"], stored["tokenizers"])
    family = _family(file)
    configs = CONFIGS[family]
    tokenizers = {
        part: {"tokenizer_config.json": json.dumps(config)}
        for part, config in configs.items()
        if part.startswith("tokenizer")
    }
    scheduler = SCHEDULER | {"_class_name": "DDIMScheduler", "rescale_betas_zero_snr": "ztsnr" in file.shapes}
    source = _source(file, pipeline_index(family), scheduler, configs, tokenizers)
    if stated := _stated_prediction(file) or prediction_type:
        return predicting(source, stated)
    return replace(predicting(source, "epsilon"), prediction_from="nothing")


def predicting(source: Source, prediction_type: str) -> Source:
    """A file's model with that prediction type, which for SD 2 also tells the 768 px model from the 512 px one."""
    unet = source.parts["unet"]
    if isinstance(unet, FilePart) and source.family.name == "sd2" and prediction_type == "v_prediction":
        unet = replace(unet, config=unet.config | V_PREDICTION_UNET)
    scheduler = source.scheduler | {"prediction_type": prediction_type}
    return replace(source, scheduler=scheduler, parts=source.parts | {"unet": unet})


def lone_vae(path: Path, config: Config) -> FilePart:
    file = WeightFile(path.absolute())
    for prefix in ("", VAE):
        if f"{prefix}encoder.conv_in.weight" in file.shapes:
            return FilePart("vae", file, prefix, config)
    raise DreamtuneError(f"{path} holds no VAE.")


def ema_name(name: str) -> str:
    return EMA + name.removeprefix("model.").replace(".", "")


def has_ema(file: WeightFile) -> bool:
    return ema_name(UNET + "out.2.weight") in file.shapes


def with_average(source: Source) -> Source:
    """The same model, with the moving average of its UNet in place of the plain weights."""
    unet = source.parts["unet"]
    if not isinstance(unet, FilePart) or not has_ema(unet.file):
        raise DreamtuneError(f"{source.name} holds no moving average.")
    notes = tuple(note for note in source.notes if note != PLAIN_NOTE.format(unet.file.path.name))
    return replace(source, parts=source.parts | {"unet": replace(unet, ema=True)}, notes=notes)


def _source(
    file: WeightFile, index: Config, scheduler: Config, configs: dict[str, Config], tokenizers: dict[str, Any]
) -> Source:
    parts: dict[str, Part] = {}
    for part, prefix in PREFIXES[family_of(configs["unet"])].items():
        if part != "vae" and not any(name.startswith(prefix) for name in file.shapes):  # --vae may supply that
            raise DreamtuneError(f"{file.path} is not a whole model: it has no {part}.")
        parts[part] = FilePart(part, file, prefix, configs[part])
    parts |= {part: _tokenizer(part, files) for part, files in tokenizers.items()}
    notes = (PLAIN_NOTE.format(file.path.name),) if has_ema(file) else ()
    return Source(str(file.path), index, scheduler, parts, notes=notes)


def _tokenizer(part: str, own_files: dict[str, str]) -> FolderPart:
    """transformers reads tokenizers only from folders, so one is laid out in the cache."""
    folder = cache_root() / "tokenizers" / digest(own_files)[:32]
    usual = {} if "tokenizer.json" in own_files else {name: read_text(TOKENIZER / name) for name in VOCABULARY}
    for name, text in (usual | own_files).items():
        if name in TOKENIZER_FILES and not (folder / name).exists():
            with replacing(folder / name, shared=True) as draft:
                draft.write_bytes(text.encode())
    return FolderPart(part, repository.folder(folder), "")


def _family(file: WeightFile) -> str:
    def has(prefix: str) -> bool:
        return any(name.startswith(prefix) for name in file.shapes)

    if not has(UNET + "input_blocks."):
        kind = (
            "a LoRA, not a base model. Name its base, and give it with --lora or --start-from"
            if file.is_lora
            else "not an SD 1.x, SD 2.x or SDXL model"
        )
        raise DreamtuneError(f"{file.path} is {kind}.")
    width, channels = file.shapes.get(UNET + "input_blocks.0.0.weight", (0, 0))[:2]
    if channels != 4:
        raise DreamtuneError(f"{file.path} is an inpainting, depth or upscaling model, which dreamtune cannot use.")
    text_width = file.shapes.get(UNET + "input_blocks.4.1.transformer_blocks.0.attn2.to_k.weight", (0,))[-1]
    for family, configs in CONFIGS.items():
        if (width, text_width) == (configs["unet"]["block_out_channels"][0], configs["unet"]["cross_attention_dim"]):
            return family
    kind = "SDXL's refiner" if has("conditioner.embedders.0.model.") else "of no published size, and holds no config"
    raise DreamtuneError(f"{file.path} is {kind}. dreamtune takes SD 1.x, SD 2.x and SDXL base models.")


def _stated_prediction(file: WeightFile) -> str | None:
    said = {"v"} if "v_pred" in file.shapes else set()
    if "modelspec.prediction_type" in file.metadata:
        said.add(file.metadata["modelspec.prediction_type"])
    if (beside := file.path.with_suffix(".yaml")).is_file():
        said.add(str((read_yaml(beside).get("model") or {}).get("params", {}).get("parameterization", "eps")))
    # Tools write "epsilon" by default, and "v" only on purpose.
    return "v_prediction" if said & {"v", "v_prediction"} else "epsilon" if said else None
