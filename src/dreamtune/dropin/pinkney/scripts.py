"""Justin Pinkney's main.py."""

import glob
from datetime import datetime
from pathlib import Path
from typing import Any

import yaml

from dreamtune.dropin.flags import AUTOMATIC, LAUNCHER, Flag, needless, refuse, refused, truth
from dreamtune.dropin.pinkney.config import Config
from dreamtune.dropin.pinkney.data import data_options
from dreamtune.dropin.translation import Job, Tool
from dreamtune.errors import DreamtuneError
from dreamtune.files import user_path
from dreamtune.run.finding import find_run, plain_path, writer_of
from dreamtune.run.folder import MARK
from dreamtune.run.layout import Layout, Series
from dreamtune.run.ledger import read_ledger
from dreamtune.run.state import read_status
from dreamtune.settings.recipes import folder_name

MODEL, TRAINER, LOGGER = "model.params", "lightning.trainer", "lightning.callbacks.image_logger"
# Flags that override a key. They are saved with it, so that --resume needs none of them again.
KEYS = {
    "finetune_from": f"{MODEL}.ckpt_path",
    "seed": "dreamtune.seed",
    "scale_lr": "dreamtune.scale_lr",
    **{
        name: f"{TRAINER}.{name}"
        for name in (
            "gpus",
            "num_nodes",
            "max_steps",
            "max_epochs",
            "accumulate_grad_batches",
            "precision",
            "gradient_clip_val",
        )
    },
}
FLAGS = {
    "train": Flag(truth, nargs="?", aliases=("-t",)),
    "base": Flag(str, (), nargs="*", aliases=("-b",)),
    "resume": Flag(str, aliases=("-r",)),
    "name": Flag(str, "", aliases=("-n",)),
    "postfix": Flag(str, "", aliases=("-f",)),
    "logdir": Flag(str, "logs", aliases=("-l",)),
    "seed": Flag(int, aliases=("-s",)),
    "scale_lr": Flag(truth, nargs="?"),
    "gradient_clip_val": Flag(float),
    **dict.fromkeys(("finetune_from", "gpus", "precision"), Flag(str)),
    **dict.fromkeys(("num_nodes", "max_steps", "max_epochs", "accumulate_grad_batches"), Flag(int)),
    **needless("there is no test pass", truth, "no-test", nargs="?"),
    **needless("it was never read", str, "project", aliases=("-p",)),
    **needless("previews follow the image logger", float, "check_val_every_n_epoch", "val_check_interval"),
    **needless("previews follow the image logger", float, "num_sanity_val_steps", "limit_val_batches"),
    **needless("every step is logged", int, "log_every_n_steps", "progress_bar_refresh_rate"),
    **needless(AUTOMATIC, truth, "benchmark", "auto_select_gpus", nargs="?"),
    **needless(LAUNCHER, str, "accelerator"),
    **refused(truth, "debug", nargs="?", aliases=("-d",)),
    **refused(str, "resume_from_checkpoint"),
}
# What these must be, if they are given.
FIXED: dict[str, list[Any]] = {
    "model.target": ["ldm.models.diffusion.ddpm.LatentDiffusion"],
    f"{MODEL}.linear_start": [0.00085],
    f"{MODEL}.linear_end": [0.012],
    f"{MODEL}.timesteps": [1000],
    f"{MODEL}.scale_factor": [0.18215],
    f"{MODEL}.num_timesteps_cond": [1],
    f"{MODEL}.channels": [4],
    f"{MODEL}.conditioning_key": ["crossattn"],
    f"{MODEL}.loss_type": ["l2"],
    f"{MODEL}.unet_trainable": [True, "all"],
    f"{MODEL}.unet_config.target": ["ldm.modules.diffusionmodules.openaimodel.UNetModel"],
    f"{MODEL}.first_stage_config.target": ["ldm.models.autoencoder.AutoencoderKL"],
    f"{MODEL}.cond_stage_config.target": [f"ldm.modules.encoders.modules.Frozen{x}CLIPEmbedder" for x in ("", "Open")],
    f"{MODEL}.scheduler_config.target": ["ldm.lr_scheduler.LambdaLinearScheduler"],
    "data.target": ["main.DataModuleFromConfig"],
    f"{LOGGER}.target": ["main.ImageLogger"],
}
NEEDLESS = (
    f"{MODEL}.*_config.params.*",
    f"{MODEL}.*_config.ckpt_path",
    f"{MODEL}.*_stage_key",
    *(f"{MODEL}.{name}" for name in ("image_size", "log_every_t", "monitor")),
    *(f"data.params.{name}" for name in ("num_workers", "num_val_workers", "wrap", "validation.*")),
    *(f"data.params.train.params.{name}" for name in ("image_key", "caption_key")),
    "lightning.find_unused_parameters",
    "lightning.modelcheckpoint.params.monitor",
    f"{LOGGER}.params.*",
    *(f"{TRAINER}.{name}" for name, flag in FLAGS.items() if flag.needless),
)


def _translate(job: Job) -> Layout:
    given, options = job.given, job.options
    if not given["train"]:
        raise DreamtuneError("main.py trains only with -t (--train).")
    # --base takes every word up to the next flag.
    overrides = [word for word in given["base"] if "=" in word and not Path(word).exists()]
    files = [user_path(word) for word in given["base"] if word not in overrides]
    resumed = _resumed_folder(given["resume"]) if given["resume"] else None
    config = Config([*_saved_files(resumed), *files], overrides + given.rest)
    for name, key in KEYS.items():
        if given[name] is not None:
            config.set(key, given[name])
    for key, allowed in FIXED.items():
        config.expect(key, *allowed)
    root = plain_path(resumed or _run_folder(job, files, config))
    options |= data_options(config) | {"output": root / MARK, "name": root.name}
    _model(job, config)
    _hardware(job, config)
    epoch = job.steps_per_epoch()
    _training(job, config, epoch)
    _previews(job, config)
    job.set_trackers("tensorboard", root / "testtube")
    if given["resume"]:
        _resume(job, root, plain_path(user_path(given["resume"])))
    saving = "lightning.modelcheckpoint.params"
    every, keep = config.get(f"{saving}.every_n_train_steps", epoch, int), config.get(f"{saving}.save_top_k", 0, int)
    options["checkpoint_every"] = every
    if idle := config.unread(NEEDLESS):
        given.notes.append(f"Not needed: {', '.join(idle)}.")
    stamp, project = datetime.now().strftime("%Y-%m-%dT%H-%M-%S"), dict(config.tree)
    lightning = {"lightning": project.pop("lightning")} if "lightning" in project else {}
    by_epoch = Series(every, {"checkpoints/epoch={epoch:06d}.ckpt": "single-file"}, keep=max(keep, 0), with_state=True)
    return Layout(
        root,
        result={"checkpoints/last.ckpt": "single-file"},
        on_checkpoint={"checkpoints/last.ckpt": "single-file"},
        series=(by_epoch,) if keep else (),
        texts={
            f"configs/{stamp}-{name}.yaml": yaml.safe_dump(tree)
            for name, tree in (("project", project), ("lightning", lightning))
        },
        preview="images/val/samples_gs-{step:06d}_e-{epoch:06d}_b-{index:06d}.png",
        steps_per_epoch=epoch,
        loss_name="train/loss",
    )


def _run_folder(job: Job, files: list[Path], config: Config) -> Path:
    """A new one, stamped with the time, unless the same command was cut short in the last one."""
    name = folder_name((job.given["name"] or "".join(file.stem for file in files[:1])) + job.given["postfix"])
    logs = user_path(job.given["logdir"]).absolute()
    for last in sorted(logs.glob(f"????-??-??T??-??-??_{glob.escape(name)}"))[-1:]:
        run = find_run(last)
        if run and read_status(run).state != "finished" and Config(_saved_files(last), []).tree == config.tree:
            return last
    return logs / f"{datetime.now():%Y-%m-%dT%H-%M-%S}_{name}"


def _resumed_folder(typed: str) -> Path:
    path = user_path(typed).absolute()
    folder = path.parents[1] if path.is_file() or path.suffix == ".ckpt" else path
    if not folder.exists():
        raise DreamtuneError(f"There is no run to resume at {path}.")
    return folder


def _resume(job: Job, root: Path, path: Path) -> None:
    """The folder and last.ckpt mean the newest checkpoint, and an epoch's file means its own."""
    if path == root or path.name == "last.ckpt":
        job.set_resume("resume", foreign=(root / "checkpoints").exists())
    else:
        job.set_going_back("resume", path, lambda: _step_of(path))


def _step_of(file: Path) -> int:
    run = writer_of(file)
    step = read_ledger(run).entries[file].step if run else None
    if not step:
        raise DreamtuneError(f"dreamtune has no checkpoint that goes with {file}. Give the run's folder to --resume.")
    return step


def _saved_files(run: Path | None) -> list[Path]:
    return sorted(run.glob("configs/*.yaml")) if run else []


def _model(job: Job, config: Config) -> None:
    if not (start := config.get(f"{MODEL}.ckpt_path", "", str)):
        refuse("training from scratch: give --finetune_from")
    job.options["model"] = start
    if config.expect(f"{MODEL}.parameterization", "eps", "v") == "v":
        job.options["prediction_type"] = "v_prediction"
    if config.get(f"{MODEL}.use_ema", True):
        job.options |= {"ema": True, "ema_style": "ldm"}
    job.options["train_text_encoder"] = config.get(f"{MODEL}.cond_stage_trainable", False)


def _hardware(job: Job, config: Config) -> None:
    """A list of cards has a comma. A bare number is a count."""
    gpus = str(config.get(f"{TRAINER}.gpus", job.processes)).strip("[]")
    cards = [card.strip() for card in gpus.split(",") if card.strip()]
    if not cards or not all(card.lstrip("-").isdigit() for card in cards):
        raise DreamtuneError(f"--gpus must be a count, or a list such as 0,1, not {gpus!r}.")
    job.processes = len(cards) if "," in gpus else max(1, int(gpus))
    job.cards = gpus if "," in gpus else ""
    precisions = {"32": "fp32", "16": "fp16", "bf16": "bf16"}
    job.options["precision"] = precisions[str(config.expect(f"{TRAINER}.precision", 32, 16, *precisions))]
    job.options["batch_size"] = config.get("data.params.batch_size", 1, int)
    job.options["accumulate"] = config.get(f"{TRAINER}.accumulate_grad_batches", 1, int)
    scale = job.total_batch if config.get("dreamtune.scale_lr", True) else 1  # there, nodes are not counted
    job.options["lr"] = config.get("model.base_learning_rate", 1e-4, float) * scale
    job.processes *= config.get(f"{TRAINER}.num_nodes", 1, int)


def _training(job: Job, config: Config, epoch: int) -> None:
    limits = [config.get(f"{TRAINER}.max_steps", 0, int), config.get(f"{TRAINER}.max_epochs", 0, int) * epoch]
    job.options |= {
        "steps": min([limit for limit in limits if limit > 0], default=1000 * epoch),
        "seed": config.get("dreamtune.seed", 23),
        "max_grad_norm": config.get(f"{TRAINER}.gradient_clip_val", 0.0, float),
    }
    if config.peek(f"{MODEL}.scheduler_config"):
        job.options |= {"schedule": "piecewise", "schedule_points": _schedule_points(config)}


def _schedule_points(config: Config) -> str:
    """Each cycle is two straight lines: its warm-up, and a fall that is reckoned from the cycle's start."""
    names = ("warm_up_steps", "cycle_lengths", "f_start", "f_max", "f_min")
    columns = [config.get(f"{MODEL}.scheduler_config.params.{n}", [], lambda v: [*map(float, v)]) for n in names]
    if len({len(column) for column in columns}) != 1 or not columns[0] or min(columns[1]) < 1:
        raise DreamtuneError(f"scheduler_config.params needs lists of one length for {', '.join(names)}.")
    points: dict[int, float] = {}
    start = 0
    for warmup, length, first, most, least in zip(*columns, strict=True):
        for step in (0, 1, warmup - 1, warmup, length):
            if 0 <= step <= length:
                falling = least + (most - least) * (1 - step / length)
                share = first + (most - first) * step / warmup if step < warmup else falling
                points.setdefault(start + int(step), share)  # a cycle's last step is its own, not the next one's
        start += int(length)
    return ",".join(f"{step}:{share!r}" for step, share in sorted(points.items()))


def _previews(job: Job, config: Config) -> None:
    if config.peek("data.params.validation.target") != "ldm.data.simple.TextOnly":
        return
    wanted: dict[str, Any] = {
        "resolution": config.get("data.params.validation.params.output_size", 512, int),
        "guidance": config.get(f"{LOGGER}.params.log_images_kwargs.unconditional_guidance_scale", 7.5, float),
    }
    job.options |= {
        "previews": [{"prompt": text} | wanted for text in config.get("data.params.validation.params.captions", [])],
        "sample_every": config.get(f"{LOGGER}.params.batch_frequency", 750, int),
        "sample_first": config.get(f"{LOGGER}.params.log_first_step", False),
    }


TOOLS = [Tool("pinkney", "main.py", FLAGS, _translate, {"method": "full"}, takes_overrides=True)]
