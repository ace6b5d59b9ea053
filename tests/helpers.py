import hashlib
import json
import os
import shutil
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file

import dreamtune

PROMPT = "a photo of sks dog"
KINDS = ["sd15", "sd21-base", "sd21-v", "sdxl"]
RECIPES = {"method": "dora", "layers": "all", "dropout": 0.1, "max_weight_norm": 0.01, "lora_plus": 2, "loss": "huber"}
RECIPES |= {"token": "<a>", "train_text_encoder": True, "text_encoder_steps": 5, "validate_every": 6}


class Listener(dreamtune.Reporter):
    def __init__(self):
        self.rows, self.said, self.totals = {}, "", {}

    def plan(self, rows):
        self.rows, self.totals = rows, {}

    def say(self, message):
        self.said += message + "\n"

    def progress(self, task, done, total, detail=""):
        self.totals[task] = total


def at_step(listener, step, action):
    """Has the listener do something once, when training reaches that step."""

    def progress(task, done, total, detail=""):
        if (task, done) == ("Training", step):
            del listener.progress
            action()

    listener.progress = progress


def photo(size=(64, 64), seed=0):
    """Smooth, and unlike itself when mirrored or turned."""
    coarse = np.random.default_rng(seed).integers(256, size=(4, 4, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def distance(first, second):
    """Mean difference of two images, in levels of 255."""
    return np.abs(np.asarray(first, dtype=float) - np.asarray(second, dtype=float)).mean()


def relative_error(found, expected):
    found, expected = (
        torch.cat([tensor.detach().flatten().double().cpu() for tensor in ([x] if torch.is_tensor(x) else x)])
        for x in (found, expected)
    )
    return ((found - expected).norm() / expected.norm()).item()


def randomise_up_weights(weights):
    """At zero, half of a LoRA's gradients vanish."""
    generator = torch.Generator().manual_seed(1)
    for name, weight in weights.items():
        if name.endswith(".up"):
            weight.data.copy_(0.05 * torch.randn(weight.shape, generator=generator))


def metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def losses(run):
    return torch.tensor([row["loss"] for row in metrics(run)])


def result(run):
    """Every tensor of a run's LoRA, or of its denoiser."""
    lora = run / "lora.safetensors"
    denoiser = run / "model" / ("transformer" if (run / "model/transformer").exists() else "unet")
    return load_file(lora if lora.exists() else denoiser / "diffusion_pytorch_model.safetensors")


def identical(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def fingerprint(folder):
    return {
        path: (path.stat().st_mtime_ns, path.is_file() and hashlib.sha256(path.read_bytes()).digest())
        for path in [folder, *folder.rglob("*")]
    }


def sha256(file):
    return hashlib.sha256(file.read_bytes()).hexdigest()


def contents(folder):
    """Each file's digest, by its path within the folder."""
    return {path.relative_to(folder).as_posix(): sha256(path) for path in folder.rglob("*") if path.is_file()}


def stock_pipeline(folder):
    from diffusers import DiffusionPipeline

    pipeline = DiffusionPipeline.from_pretrained(folder, dtype=torch.float32)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def stock_prediction(pipeline, noisy, timesteps, captions, time_ids=None):
    text, _, *pooled = pipeline.encode_prompt(
        captions, device=noisy.device, num_images_per_prompt=1, do_classifier_free_guidance=False
    )
    added = {"text_embeds": pooled[0], "time_ids": time_ids} if pooled else None
    return pipeline.unet(noisy, timesteps, text, added_cond_kwargs=added).sample


def scalars(folder):
    from benchmarks.events import read_scalars

    return {name: [value for _, value in entries] for name, entries in read_scalars(folder).items()}


class Killed(BaseException):
    pass


@contextmanager
def killed_at(moves, monkeypatch, once=lambda: True):
    """Leaves the folder `runs` as it was after that many renames in it, with no chance to tidy up."""
    replace = os.replace
    left = iter(range(moves))

    def last_or_not(source, target):
        if "runs" in Path(target).parts and once() and next(left, None) is None:
            if not Path("frozen").exists():
                shutil.copytree("runs", "frozen", ignore=shutil.ignore_patterns("*.lock"))
            raise Killed
        replace(source, target)

    with monkeypatch.context() as patch, suppress(Killed):
        patch.setattr(os, "replace", last_or_not)
        yield
    if Path("frozen").exists():
        shutil.rmtree("runs")
        Path("frozen").rename("runs")
