"""diffusers' example scripts. The tools that were forked from them build on this translation."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path

from dreamtune.data.captions import TABLES
from dreamtune.dropin.diffusers import flags
from dreamtune.dropin.flags import Flags
from dreamtune.dropin.translation import PRECISIONS, Job, Tool
from dreamtune.errors import DreamtuneError
from dreamtune.files import user_path
from dreamtune.run.finding import beside, unlinked
from dreamtune.run.layout import Files, Layout, Series

LORA_FILE = "pytorch_lora_weights.safetensors"
FILTERS = {name: name for name in ("lanczos", "bicubic", "bilinear", "hamming", "box", "nearest")}
FILTERS |= {"nearest_exact": "nearest"}


def translate_training(job: Job, log_name: str) -> Layout:
    """Everything but which files are written."""
    given = job.given
    options = job.options
    root = unlinked(user_path(given["output_dir"]))
    options |= {"output": beside(root), "name": root.name or "run"}
    (_subject_data if "instance_prompt" in given.flags else _captioned_data)(job)
    options["crop"] = "center" if given["center_crop"] else "random"
    options["interpolation"] = job.one_of("image_interpolation_mode", FILTERS | {None: "bilinear"})
    options["precision"] = job.one_of("mixed_precision", PRECISIONS | {None: "auto"})
    _optimizer(job)
    if length := given["tokenizer_max_length"]:
        options["max_tokens"] = length - 2  # there, the start and the end count
    epoch = job.steps_per_epoch()
    options["steps"] = (
        given["max_train_steps"] if "max_train_steps" in given.typed else given["num_train_epochs"] * epoch
    )
    if given["scale_lr"]:
        options["lr"] *= job.total_batch
    if options["optimizer"] == "prodigy":
        options["text_encoder_lr"] = None  # there too, it is overruled
        options["lr"] = options["lr"] if "learning_rate" in given.typed else None  # 1e-4 would teach it nothing
    if given["offset_noise"]:
        options["noise_offset"] = 0.1
    if "sample_prompt" in options:
        options["sample_every"] = given["validation_steps"] or given["validation_epochs"] * epoch
    job.set_schedule(given["lr_warmup_steps"])
    log_name = given["tracker_project_name"] or log_name
    job.set_trackers(given["report_to"] or "tensorboard", root / given["logging_dir"] / log_name)
    if pushed := given["push_to_hub"]:
        options |= {"push_to_hub": given["hub_model_id"] or root.name, "public": True}
    if wanted := given["resume_from_checkpoint"]:
        _resume(job, root, user_path(wanted).name)
    loss = "loss" if "instance_prompt" in given.flags else "train_loss"
    token = given["hub_token"] if pushed else None
    return Layout(root, steps_per_epoch=epoch, loss_name=loss, project=log_name, hub_token=token)


def _resume(job: Job, root: Path, name: str) -> None:
    """There too, only the last part of the path counts."""
    if name == "latest":
        job.set_resume("resume_from_checkpoint", foreign=any(root.glob("checkpoint-*/optimizer.bin")))
    elif match := re.fullmatch(r"checkpoint-0*([1-9]\d*)", name):
        job.set_going_back("resume_from_checkpoint", root / name, lambda: int(match[1]))
    else:
        raise DreamtuneError(f"--resume_from_checkpoint must be latest, or a name such as checkpoint-500, not {name}.")


def translate(job: Job, log_name: str) -> Layout:
    layout, given, lora = translate_training(job, log_name), job.given, job.options["method"] == "lora"
    if given["use_dora"]:
        job.options["method"] = "dora"
    result: Files = {LORA_FILE: "diffusers"} if lora else {".": "pipeline"}
    if given["output_kohya_format"]:
        result = {**result, "pytorch_lora_weights_kohya.safetensors": "kohya"}
    every = given["save_steps"] or given["checkpointing_steps"]
    files: Files = {
        "checkpoint-{step}": "diffusers-folder" if lora else "pipeline" if given["save_steps"] else "networks"
    }
    job.options |= {"checkpoint_every": every, "keep_checkpoints": 2}
    series = Series(every, files, keep=given["checkpoints_total_limit"], with_state=not given["save_steps"])
    return replace(layout, result=result, series=(series,))


def _optimizer(job: Job) -> None:
    given, options = job.given, job.options
    options["optimizer"] = job.one_of("optimizer", {None: "adamw", "adamw": "adamw", "prodigy": "prodigy"})
    if options["optimizer"] == "prodigy":
        names = ("beta3", "decouple", "use_bias_correction", "safeguard_warmup")
        options["optimizer_arg"] = [f"{name}={given[f'prodigy_{name}']}" for name in names]
    elif given["use_8bit_adam"]:
        options["optimizer"] = "adamw8bit"


def _subject_data(job: Job) -> None:
    given, options = job.given, job.options
    if "dataset_name" in given.flags:
        if bool(given["dataset_name"]) == ("data" in options):
            raise DreamtuneError("Give one of --instance_data_dir and --dataset_name.")
        options["data"] = given["dataset_name"] or options["data"]
    options["ignore_captions"] = not (given["caption_column"] or given["read_prompts_from_txts"])
    if given["with_prior_preservation"] and "concepts" not in options:
        if not given["class_prompt"]:
            raise DreamtuneError("--with_prior_preservation needs --class_prompt.")
        options["class_prompt"] = given["class_prompt"]


def _captioned_data(job: Job) -> None:
    name, folder, options = job.given["dataset_name"], job.given["train_data_dir"], job.options
    if name in ("imagefolder", "webdataset"):  # loaders of the datasets library, which the folder's files imply
        name = None
    if not (name or folder):
        raise DreamtuneError("Give --dataset_name or --train_data_dir.")
    options |= {"data": name, "dataset_dir": folder} if name else {"data": folder}
    # There, a folder's table alone says which images are used.
    tables = [path for table in TABLES if (path := user_path(options["data"]) / table).is_file()]
    if tables and not options.get("dataset_dir"):
        options["metadata"] = tables[0]


def _tool(script: str, table: Flags, method: str, log_name: str) -> Tool:
    return Tool("diffusers", script, table, partial(translate, log_name=log_name), {"method": method})


TOOLS = [
    _tool("train_dreambooth.py", flags.DB, "full", "dreambooth"),
    _tool("train_dreambooth_lora.py", flags.DBL, "lora", "dreambooth-lora"),
    _tool("train_dreambooth_lora_sdxl.py", flags.DBLX, "lora", "dreambooth-lora-sd-xl"),
    _tool("train_text_to_image.py", flags.T, "full", "text2image-fine-tune"),
    _tool("train_text_to_image_lora.py", flags.TL, "lora", "text2image-fine-tune"),
    _tool("train_text_to_image_sdxl.py", flags.TX, "full", "text2image-fine-tune-sdxl"),
    _tool("train_text_to_image_lora_sdxl.py", flags.TLX, "lora", "text2image-fine-tune"),
]
