"""Three tools that were forked from diffusers' scripts: cloneofsimo's, ShivamShrirao's and mindone's."""

import json
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from dreamtune.dropin.diffusers import flags as diffusers_flags
from dreamtune.dropin.diffusers import scripts as diffusers
from dreamtune.dropin.flags import (
    ATTENTION,
    CACHED,
    Flag,
    Given,
    needless,
    refuse,
    refused,
    truth,
    with_defaults,
    without,
)
from dreamtune.dropin.translation import Job, Tool
from dreamtune.errors import DreamtuneError
from dreamtune.files import may_be_hub_id, read_json, user_path
from dreamtune.formats.names import Format
from dreamtune.run.layout import Files, Layout, Series

LATER_ADDITIONS = (
    "variant",
    "checkpointing_steps",
    "checkpoints_total_limit",
    "resume_from_checkpoint",
    "allow_tf32",
    "report_to",
    "enable_xformers_memory_efficient_attention",
    "dataloader_num_workers",
)
DECEMBER_2022 = {
    **without(diffusers_flags.EVERYWHERE, *LATER_ADDITIONS),
    **diffusers_flags.SUBJECT,
    **diffusers_flags.TOKENIZER,
    "output_dir": Flag(str, "text-inversion-model"),
    "pretrained_vae_name_or_path": Flag(str, to="vae"),
}
CLONEOFSIMO = DECEMBER_2022 | {
    "output_format": Flag(str, "both"),
    "learning_rate_text": Flag(float, 5e-6, to="text_encoder_lr"),
    "lora_rank": Flag(int, 4, to="rank"),
    "save_steps": Flag(int, 500),
    "resize": Flag(truth, True),
    "resume_unet": Flag(str),
    "resume_text_encoder": Flag(str),
    **needless(ATTENTION, None, "use_xformers"),
    **refused(None, "color_jitter"),
}
SHIVAM = with_defaults(DECEMBER_2022, learning_rate=5e-6, instance_data_dir=None, instance_prompt=None) | {
    "concepts_list": Flag(str),
    "save_interval": Flag(int, 10_000),
    "save_min_steps": Flag(int, 0),
    "save_sample_prompt": Flag(str),
    "save_sample_negative_prompt": Flag(str, ""),
    "n_save_sample": Flag(int, 4),
    "save_guidance_scale": Flag(float, 7.5),
    "save_infer_steps": Flag(int, 20),
    "hflip": Flag(to="flip"),
    "read_prompts_from_txts": Flag(),
    **needless("every step is logged", int, "log_interval"),
    **needless("prompts are always padded, as they are when drawing", None, "pad_tokens"),
    **needless(CACHED, None, "not_cache_latents"),
}
CONCEPT_KEYS = {
    "instance_data_dir": "data",
    "instance_prompt": "prompt",
    "class_data_dir": "class_dir",
    "class_prompt": "class_prompt",
}
MINDONE = {
    "distributed": Flag(),
    **needless("the step reads from a cache already", None, "enable_mindspore_data_sink"),
}
PATH_ENDINGS = ("_dir", "_path", "_name", "_list", "_checkpoint")
NOT_IN_MINDONE = ("rank", "image_interpolation_mode", "tracker_project_name", "local_rank")


def _cloneofsimo(job: Job) -> Layout:
    given, options = job.given, job.options
    if not given["resize"]:
        refuse("--resize False")
    layout = diffusers.translate_training(job, "dreambooth")
    if not given["center_crop"]:
        options["crop"] = "bucket"  # there, whole images of any shape
    options["start_from"] = [path for name in ("resume_unet", "resume_text_encoder") if (path := given[name])]
    parts: dict[str, Format] = {".pt": "cloneofsimo-unet"}
    if options.get("train_text_encoder"):
        parts[".text_encoder.pt"] = "cloneofsimo-text"
    pickles: Files = {f"lora_weight{suffix}": kind for suffix, kind in parts.items()}
    safe: Files = {"lora_weight.safetensors": "cloneofsimo"}
    snapshots = {"lora_weight_e{epoch}_s{step}" + suffix: kind for suffix, kind in parts.items()}
    series = (Series(every, snapshots),) if (every := given["save_steps"]) else ()
    result = job.one_of("output_format", {"pt": pickles, "safe": safe, "both": {**pickles, **safe}})
    return replace(layout, result=result, series=series, dtype="fp16")


def _shivam(job: Job) -> Layout:
    given, options = job.given, job.options
    if given["concepts_list"]:
        options["concepts"] = _concepts(user_path(given["concepts_list"]), given["with_prior_preservation"])
        for name in ("data", "prompt", "class_dir"):
            options.pop(name, None)
    elif "data" not in options or not ("prompt" in options or given["read_prompts_from_txts"]):
        raise DreamtuneError("Give --concepts_list, or --instance_data_dir and --instance_prompt.")
    layout, every = diffusers.translate_training(job, "dreambooth"), given["save_interval"]
    options |= {"log_dir": layout.root / "0" / given["logging_dir"] / "dreambooth"}
    if prompt := given["save_sample_prompt"]:
        names = {"negative_prompt": "save_sample_negative_prompt", "count": "n_save_sample"}
        names |= {"guidance": "save_guidance_scale", "steps": "save_infer_steps"}
        preview = {"prompt": prompt} | {name: given[flag] for name, flag in names.items()}
        options |= {"previews": [preview], "sample_every": every}
    files: Files = {"{step}": "pipeline"}
    return replace(
        layout,
        result=files,
        series=(Series(every, files, first=given["save_min_steps"]),),
        beside={"{step}/args.json": json.dumps(_arguments(given), indent=2)},
        preview="{step}/samples/{index}.png",
    )


def _concepts(path: Path, prior: bool) -> list[dict[str, Any]]:
    listed = read_json(path)
    if not listed or not isinstance(listed, list) or not all(isinstance(concept, dict) for concept in listed):
        raise DreamtuneError(f"{path} must hold a list of concepts, each with {', '.join(CONCEPT_KEYS)}.")
    needed = ["instance_data_dir", "instance_prompt"] + ["class_prompt"] * bool(prior)
    for number, concept in enumerate(listed, 1):
        if odd := [*(concept.keys() - CONCEPT_KEYS), *(key for key in needed if not concept.get(key))]:
            raise DreamtuneError(
                f"{path}, concept {number}: {odd[0]} is {'missing' if odd[0] in needed else 'unknown'}."
            )
    return [
        {CONCEPT_KEYS[key]: value for key, value in concept.items() if value and (prior or key.startswith("instance"))}
        for concept in listed
    ]


def _mindone(job: Job, original: Tool) -> Layout:
    layout = original.translate(job)
    if "sdxl" not in original.script and "sample_prompt" in job.options:
        job.options["sample_first"] = True
    logs = layout.root / job.given["logging_dir"]
    if "log_dir" in job.options:
        job.options["log_dir"] = logs
    return replace(
        layout,
        loss_name="train/loss",
        texts={"logs/hparams.yml": yaml.safe_dump(_arguments(job.given))},
        preview="logs/validation/epoch{epochs}/{index:04d}.jpg",
    )


def _arguments(given: Given) -> dict[str, Any]:
    """The flags' values. They are written among files that people share, so a path is cut to its last name."""
    values = {name: given.typed.get(name, flag.default) for name, flag in given.flags.items() if name != "hub_token"}
    for name, value in values.items():
        if isinstance(value, str) and name.endswith(PATH_ENDINGS) and not may_be_hub_id(value):
            values[name] = user_path(value).name
    return values


def _mindone_tool(original: Tool) -> Tool:
    flags = without(with_defaults(original.flags, mixed_precision="no"), *NOT_IN_MINDONE) | MINDONE
    flags |= {"lora_rank": original.flags["rank"]} if "rank" in original.flags else {}
    return replace(original, name="mindone", flags=flags, translate=partial(_mindone, original=original))


TOOLS = [
    Tool(
        "cloneofsimo",
        "train_lora_dreambooth.py",
        CLONEOFSIMO,
        _cloneofsimo,
        {"method": "lora", "layers": "attention-geglu"},
    ),
    Tool("shivam", "train_dreambooth.py", SHIVAM, _shivam, {"method": "full"}),
    *(_mindone_tool(tool) for tool in diffusers.TOOLS if "text_to_image" in tool.script),
]
