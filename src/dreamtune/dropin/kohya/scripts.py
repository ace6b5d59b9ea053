"""kohya's train_network.py and sdxl_train_network.py."""

import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from dreamtune.dropin.flags import Flag, Given, refuse
from dreamtune.dropin.kohya import data as kohya_data
from dreamtune.dropin.kohya.flags import FLAGS, METADATA, SDXL_FLAGS
from dreamtune.dropin.kohya.network import network, optimizer
from dreamtune.dropin.translation import PRECISIONS, Job, Tool
from dreamtune.errors import DreamtuneError
from dreamtune.files import read_toml, user_path
from dreamtune.models.sources.locate import identify
from dreamtune.models.sources.prediction import UnclearPredictionError, with_prediction
from dreamtune.run.finding import named_folder, plain_path
from dreamtune.run.folder import MARK, RunFolder
from dreamtune.run.layout import Layout, Series
from dreamtune.run.ledger import read_ledger
from dreamtune.run.state import is_run

# Zero switches these off there, and kohya's GUI writes it.
OFF_AT_ZERO = ("max_weight_norm", "text_encoder_steps", "clip_skip", "max_tokens", "max_timestep", "huber_c")


def _read_config_file(given: Given) -> None:
    """Its sections mean nothing, and the command line wins over it."""
    if not given["config_file"]:
        return
    path = user_path(given["config_file"].removesuffix(".toml") + ".toml")
    values: dict[str, Any] = {}
    for key, value in read_toml(path).items():
        values |= value if isinstance(value, dict) else {key: value}
    if "caption_extention" in values:
        values["caption_extension"] = values.pop("caption_extention")
    if unknown := [key for key, value in values.items() if key not in given.flags and value]:
        refuse(f"{', '.join(unknown)}, in {path}")
    stored = {
        key: _converted(path, key, given.flags[key], value) for key, value in values.items() if key in given.flags
    }
    given.typed = {key: value for key, value in stored.items() if value != ""} | given.typed


def _converted(path: Path, key: str, flag: Flag, value: Any) -> Any:
    try:
        if flag.kind is None:
            return {True: True, False: False}[value]
        if flag.nargs:
            return [flag.kind(item) for item in (value if isinstance(value, list) else [value])]
        return value if value == "" else flag.kind(value)
    except (KeyError, ValueError, TypeError) as error:
        raise DreamtuneError(f"{path}: {key} cannot be {value!r}.") from error


def _translate(job: Job) -> Layout:
    given = job.given
    options = job.options
    root = plain_path(user_path(given["output_dir"]))
    if set(options["name"]) & set('/\\:*?"<>|'):
        raise DreamtuneError(f"--output_name must be a plain file name, not {options['name']!r}.")
    options |= {"output": named_folder(root / MARK, options["name"]), "concepts": kohya_data.concepts(job)}
    options["resolution"] = options["concepts"][0].get("resolution")
    options["precision"] = job.one_of("mixed_precision", PRECISIONS)
    options["min_snr"] = given["min_snr_gamma"] or None
    epoch = math.ceil(sum(map(job.count, options["concepts"])) / job.total_batch)
    options["steps"] = given["max_train_epochs"] * epoch if given["max_train_epochs"] else given["max_train_steps"]
    options |= {name: options.get(name) or None for name in OFF_AT_ZERO}
    if options["max_timestep"] == 1000:
        options["max_timestep"] = None
    if any(table.get("hold_out") for table in options["concepts"]):
        options["validate_every"] = given["validate_every_n_steps"] or (given["validate_every_n_epochs"] or 1) * epoch
    if given["lr_scheduler"].startswith("adafactor"):  # it only reports the optimizer's own rate
        given.typed["lr_scheduler"] = "constant"
    job.set_schedule(given["lr_warmup_steps"])
    for step in (_prediction, network, optimizer):
        step(job)
    if given["logging_dir"] or given["log_with"]:
        folder = Path(given["logging_dir"] or root / "logs") / (given["log_prefix"] + options["name"])
        job.set_trackers(given["log_with"] or "tensorboard", folder / given["log_tracker_name"])
    if "push_to_hub" in options:
        options["public"] = given["huggingface_repo_visibility"] == "public"
    if given["resume"]:
        _resume(job, epoch)
    suffix = job.one_of("save_model_as", {name: name for name in ("safetensors", "ckpt", "pt")})
    described = {f"modelspec.{name}": given[f"metadata_{name}"] for name in METADATA}
    return Layout(
        root,
        result={f"{{name}}.{suffix}": "kohya"},
        series=_series(job, epoch, suffix),
        preview=_previews(job, epoch),
        steps_per_epoch=epoch,
        dtype=job.one_of("save_precision", {None: "fp32", "float": "fp32", "fp16": "fp16", "bf16": "bf16"}),
        metadata={
            key: text for key, text in (described | {"ss_training_comment": given["training_comment"]}).items() if text
        },
        loss_name="loss/current",
        project=given["log_tracker_name"],
        hub_token=given["huggingface_token"],
        wandb_key=given["wandb_api_key"],
    )


def _resume(job: Job, epoch: int) -> None:
    """kohya names a state after its file: NAME-000002-state by epoch, NAME-step00000500-state, or NAME-state."""
    path = user_path(job.given["resume"])
    match = re.fullmatch(r"(?P<name>.+?)(?:-step(?P<step>\d{8})|-(?P<epoch>\d{6}))?-state", path.name)
    if match and not (path / "optimizer.bin").exists():
        _refuse_other_run(job, path, match["name"])
    if match and match["step"]:
        job.set_going_back("resume", path, lambda: int(match["step"]))
    elif match and match["epoch"]:
        job.set_going_back("resume", path, lambda: _saved_step(job, path) or int(match["epoch"]) * epoch)
    else:
        job.given.notes.append(f"{path.name} names no epoch or step, so --resume goes on from the newest checkpoint.")
        job.set_resume("resume", foreign=True)


def _refuse_other_run(job: Job, state: Path, name: str) -> None:
    owner = RunFolder(named_folder(plain_path(state).parent / MARK, name))
    if is_run(owner) and owner.path.resolve() != job.options["output"].resolve():
        raise DreamtuneError(
            f"--resume {state} belongs to another run. To go on with that one, give --output_dir {owner.output} and "
            f"--output_name {name}. To start this one from its weights, give its file to --network_weights."
        )


def _saved_step(job: Job, state: Path) -> int | None:
    """The step of the file that goes with an epoch's state. An epoch may have had another length then."""
    entries = read_ledger(RunFolder(job.options["output"])).entries
    return next((entry.step for file, entry in entries.items() if f"{file.stem}-state" == state.name), None)


def _prediction(job: Job) -> None:
    """Leaving out --v_parameterization says epsilon, but is too easily forgotten to overrule a model that says v."""
    if job.given["v_parameterization"]:
        job.options["prediction_type"] = "v_prediction"
    elif (file := user_path(job.options["model"])).is_file() and (source := identify(file, None)).family.name == "sd2":
        try:
            with_prediction(source)
        except UnclearPredictionError:
            job.options["prediction_type"] = "epsilon"


def _series(job: Job, epoch: int, suffix: str) -> tuple[Series, ...]:
    given = job.given
    named = "output_name" in given.typed
    series = []
    ratio = given["save_n_epoch_ratio"]
    epochs = max(1, math.ceil(job.options["steps"] / epoch) // ratio) if ratio else given["save_every_n_epochs"]
    if epochs:
        name = ("{name}" if named else "epoch") + "-{epochs:06d}." + suffix
        by_epoch = Series(epochs * epoch, {name: "kohya"}, at_end=False, keep=given["save_last_n_epochs"])
        if given["save_state"]:
            by_epoch = replace(by_epoch, with_state=True, keep_states=given["save_last_n_epochs_state"])
        series.append(by_epoch)
    if steps := given["save_every_n_steps"]:
        name = ("{name}" if named else "at") + "-step{step:08d}." + suffix
        by_step = Series(steps, {name: "kohya"}, keep=_saves_within(given["save_last_n_steps"], steps))
        if given["save_state"]:
            states = _saves_within(given["save_last_n_steps_state"], steps)
            by_step = replace(by_step, with_state=True, keep_states=states)
        series.append(by_step)
    return tuple(series)


def _saves_within(last_steps: int | None, every: int) -> int | None:
    """How many saves fall within that many last steps. None stands for all."""
    return last_steps // every + 1 if last_steps else None


def _previews(job: Job, epoch: int) -> str | None:
    given = job.given
    if not given["sample_prompts"]:
        return None
    epochs = given["sample_every_n_epochs"]
    every = epochs * epoch if epochs else given["sample_every_n_steps"]
    if not (every or given["sample_at_first"]):
        given.notes.append("No previews: --sample_prompts needs --sample_every_n_steps or --sample_every_n_epochs.")
        return None
    if tables := kohya_data.previews(user_path(given["sample_prompts"])):
        first = bool(given["sample_at_first"])
        job.options |= {"previews": tables, "sample_every": every or job.options["steps"], "sample_first": first}
    return "sample/{name}_" + ("e{epochs:06d}" if epochs else "{step:06d}") + "_{index:02d}.png"


FIXED = {"method": "lora", "layers": "transformer", "lora_init": "uniform", "keep_checkpoints": 2}
TOOLS = [
    Tool("kohya", script, flags, _translate, FIXED, expand=_read_config_file)
    for script, flags in (("train_network.py", FLAGS), ("sdxl_train_network.py", SDXL_FLAGS))
]
