"""Sets each recipe's step time against its arithmetic. Both are given as multiples of a plain SD 1.5 LoRA's.

python -m benchmarks.recipes [RECIPE...]
"""

import os
import statistics
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image
from torch.utils.flop_counter import FlopCounterMode

import dreamtune
from benchmarks import standins
from benchmarks.command_line import argument_parser, offline_environment, print_header, print_row
from benchmarks.compare import MODELS, WARM_UP
from benchmarks.processes import in_fresh_process
from dreamtune.training.trainer import Trainer

RECIPES: dict[str, dict[str, Any]] = {
    "dora": {"method": "dora"},
    "lokr": {"method": "lokr"},
    "convolutions": {"layers": "all"},
    "dropout": {"dropout": 0.1, "rank_dropout": 0.1, "module_dropout": 0.1},
    "norm-limit-lora-plus": {"max_weight_norm": 1, "lora_plus": 16},
    "embedding": {"method": "embedding", "token": "<dog>"},
    "pivotal": {"token": "<dog>", "train_text_encoder": True, "text_encoder_steps": 4, "clip_skip": 2},
    "mask-huber-multires": {"mask": "alpha", "loss": "huber", "multires_noise": 6},
    "shuffled-tags": {"shuffle_tags": True, "tag_dropout": 0.1},
    "long-caption": {"prompt": "a small red dog, " * 40},
    "prodigy": {"optimizer": "prodigy"},
    "lion": {"optimizer": "lion"},
    "adafactor": {"optimizer": "adafactor"},
}
BASE_OPTIONS = {
    "prompt": "a dog, small, red, running",
    "steps": 100,
    "validate_every": 0,
    "preset": "plain",
    "no_previews": True,
}


def prepared(folder: Path, options: dict[str, Any]) -> Trainer:
    """The trainer as `train` leaves it before its first step."""
    trainers: list[Trainer] = []
    with patch.object(Trainer, "train", lambda self: trainers.append(self)):
        options = BASE_OPTIONS | options
        dreamtune.train(folder / "photos", output=folder / "run", reporter=dreamtune.Reporter(), **options)
    return trainers[0]


def flops(trainer: Trainer) -> int:
    """The floating-point operations of the products and convolutions in one forward and backward pass."""
    # The counter does not know this in-place product. Its formulas are given the operands' shapes.
    in_place = {torch.ops.aten.addmm_: lambda _, first, second, **__: 2 * first[0] * first[1] * second[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        trainer.step.accumulate(trainer.model.runtime.send(trainer.batcher.batches(0)[0]))
    trainer.step.clear()
    return counter.get_total_flops()


def seconds(trainer: Trainer, step: int) -> float:
    """How long one step takes, until its metrics have reached the host."""
    began = time.perf_counter()
    trainer.runner(trainer.batcher.batches(step), 1.0)
    trainer.step.metrics.tolist()
    return time.perf_counter() - began


def compare(common: dict[str, Any], recipe: dict[str, Any], steps: int) -> tuple[float, float]:
    """A recipe's step time and arithmetic, as multiples of the plain LoRA's.

    The two take turns in one process, so that a slow spell of the machine falls on both.
    """
    with TemporaryDirectory() as scratch:
        photos = Path(scratch, "photos")
        photos.mkdir()
        pixels = np.random.default_rng(0).integers(256, size=(512, 512, 4), dtype=np.uint8)
        Image.fromarray(pixels).save(photos / "a.png")
        plain = prepared(Path(scratch), common)
        other = prepared(Path(scratch), common | recipe)
        ratios = [seconds(other, step) / seconds(plain, step) for step in range(WARM_UP + steps)]
        return statistics.median(ratios[WARM_UP:]), flops(other) / flops(plain)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("recipes", nargs="*", metavar="RECIPE", help=", ".join(RECIPES))
    parser.add_argument("--resolution", type=int, default=512)
    parser.add_argument("--steps", type=int, default=5)
    args = parser.parse_args()
    os.environ.update(offline_environment(MODELS))
    common = {"model": in_fresh_process(standins.build, "sd15", MODELS / "sd15"), "resolution": args.resolution}
    print_header("Recipe", "Time", "Arithmetic", "Unexplained")
    for name in args.recipes or RECIPES:
        time_ratio, flop_ratio = in_fresh_process(compare, common, RECIPES[name], args.steps)
        print_row(name, f"{time_ratio:.2f}", f"{flop_ratio:.2f}", f"{time_ratio / flop_ratio - 1:+.0%}")


if __name__ == "__main__":
    main()
