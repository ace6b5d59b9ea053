"""The options of `train`."""

import re
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal

from dreamtune.errors import DreamtuneError
from dreamtune.settings.options import option
from dreamtune.settings.shared import (
    DATA,
    HARDWARE,
    LENGTH,
    LOSS,
    MODEL,
    OPTIMIZER,
    OUTPUT,
    PREVIEWS,
    Concept,
    HardwareSettings,
    ModelChoice,
    Preview,
)

Layers = Literal["attention", "attention-geglu", "transformer"]
Schedule = Literal["constant", "linear", "cosine", "cosine_with_restarts", "polynomial", "piecewise"]
Table = dict[str, Any]

TABLES = ("concepts", "previews")  # these have no flag
LORA, TEXT = "method=lora", "train_text_encoder"


@dataclass(frozen=True, kw_only=True)
class Settings(HardwareSettings, Concept, ModelChoice):
    """A training run. `None` leaves a value to the recipe for the model and method."""

    concepts: tuple[Table, ...] = option((), DATA, "Several sets of images, each with its own options.", free=True)

    model: str = option("sd15", MODEL, "sd15, sd21, sdxl, a Hub id, a pipeline folder or a single file.", free=True)
    method: Literal["lora", "full"] = option("lora", MODEL, "Train a small adapter, or every weight.")
    train_text_encoder: bool = option(False, MODEL, "Train the text encoder too (both of SDXL's).")
    freeze_unet: bool = option(False, MODEL, "Train the text encoder alone.", needs=TEXT)
    rank: int | None = option(None, MODEL, "Width of the LoRA. Default: 4.", least=1, below=4097, needs=LORA)
    alpha: float | None = option(None, MODEL, "The LoRA acts at alpha / rank. Default: the rank.", above=0, needs=LORA)
    layers: Layers = option("attention", MODEL, "transformer adds the feed-forward and projection layers.", needs=LORA)
    lora_init: Literal["normal", "uniform"] = option("normal", MODEL, "As diffusers starts it, or kohya.", needs=LORA)
    start_from: tuple[Path, ...] = option((), MODEL, "Go on from this LoRA file, in any layout.", free=True, needs=LORA)

    steps: int | None = option(None, LENGTH, "Optimizer updates. Default: from the recipe.", least=1, free=True)
    epochs: int | None = option(None, LENGTH, "Passes over the images, in place of steps.", least=1, free=True)
    batch_size: int = option(
        1, LENGTH, "Images in each process's batch. It is split if it does not fit.", least=1, free=True
    )
    accumulate: int | None = option(None, LENGTH, "Batches in one step. Default: from the recipe.", least=1, free=True)
    seed: int = option(0, LENGTH, "Decides every random draw.", least=0, below=2**63)

    lr: float | None = option(None, OPTIMIZER, "Learning rate. Default: from the recipe.", above=0)
    text_encoder_lr: float | None = option(None, OPTIMIZER, "Default: the learning rate.", above=0, needs=TEXT)
    schedule: Schedule = option("constant", OPTIMIZER, "How the rate moves after the warm-up.")
    warmup_steps: int = option(0, OPTIMIZER, "Steps over which the rate rises from zero.", least=0)
    warmup_share: float = option(0.0, OPTIMIZER, "The same as a share of all steps.", least=0, below=1)
    schedule_cycles: int = option(1, OPTIMIZER, "Number of cycles.", least=1, needs="schedule=cosine_with_restarts")
    schedule_power: float = option(1.0, OPTIMIZER, "The exponent.", above=0, needs="schedule=polynomial")
    schedule_points: str = option(
        "0:1", OPTIMIZER, "STEP:SHARE of the rate, joined by straight lines: 0:0,100:1.", needs="schedule=piecewise"
    )
    optimizer: Literal["adamw", "adamw8bit"] = option("adamw", OPTIMIZER, "adamw8bit keeps its moments in 8 bits.")
    beta1: float = option(0.9, OPTIMIZER, "Decay of AdamW's first moment.", least=0, below=1)
    beta2: float = option(0.999, OPTIMIZER, "Decay of AdamW's second moment.", least=0, below=1)
    epsilon: float = option(1e-8, OPTIMIZER, "Added to AdamW's denominator.", above=0)
    weight_decay: float = option(0.01, OPTIMIZER, "Applies to every trained weight.", least=0)
    text_encoder_weight_decay: float | None = option(None, OPTIMIZER, "Default: the same.", least=0, needs=TEXT)
    max_grad_norm: float = option(1.0, OPTIMIZER, "Clip the gradient to this length; 0 does not clip.", least=0)
    ema: bool = option(False, OPTIMIZER, "Make a moving average of the weights the result.")
    ema_style: Literal["diffusers", "ldm"] = option(
        "diffusers", OPTIMIZER, "ldm goes on from the average in a single-file base model.", needs="ema"
    )

    min_snr: float | None = option(None, LOSS, "Turns on min-SNR weighting with this cap; 5 is usual.", above=0)
    noise_offset: float = option(0.0, LOSS, "Shift the noise of each image and channel by this much.", least=0)
    input_perturbation: float = option(0.0, LOSS, "Add this much noise that the target leaves out.", least=0)

    name: str | None = option(None, OUTPUT, "Default: the data folder's name.", free=True)
    output: Path | None = option(None, OUTPUT, "The run folder. Default: runs/NAME.", free=True)
    resume: bool = option(False, OUTPUT, "Stop, instead of starting afresh, if it holds another run.", free=True)
    checkpoint_every: int | None = option(
        None, OUTPUT, "Steps between checkpoints. Default: 100 to 1,000, by length.", least=1, free=True
    )
    keep_checkpoints: int | None = option(
        None, OUTPUT, "Keep only the newest. Default: all of a LoRA's, 2 of a full model's.", least=1, free=True
    )
    keep: Literal["last", "best"] = option(
        "last", OUTPUT, "best scores the checkpoints, and makes the recommended one the result.", free=True
    )
    report_to: tuple[Literal["tensorboard", "wandb"], ...] = option((), OUTPUT, "Log there too.", free=True)
    log_dir: Path | None = option(None, OUTPUT, "Default: the run's logs folder.", free=True, needs="report_to")
    push_to_hub: str | None = option(None, OUTPUT, "Upload the result to this Hub repository.", free=True)
    public: bool = option(False, OUTPUT, "Make a new repository public.", free=True, needs="push_to_hub")

    sample_prompt: tuple[str, ...] = option((), PREVIEWS, "Draw a preview of this prompt. Repeatable.", free=True)
    sample_count: int = option(1, PREVIEWS, "Pictures of each prompt.", least=1, free=True, needs="sample_prompt")
    sample_every: int | None = option(None, PREVIEWS, "Default: with each checkpoint.", least=1, free=True)
    sample_first: bool = option(False, PREVIEWS, "Draw them before training too.", free=True)
    previews: tuple[Table, ...] = option((), PREVIEWS, "Prompts, each with the picture options of sample.", free=True)

    processes: int = option(1, HARDWARE, "Train on this many devices of this machine.", least=1, below=65537, free=True)
    shard: bool = option(
        False, HARDWARE, "Spread the model over the processes, even if it fits each.", free=True, needs="method=full"
    )
    engine: Literal["torch", "mindspore"] = option("torch", HARDWARE, "What runs the training step.", free=True)
    memory_gb: float | None = option(
        None, HARDWARE, "Use at most this many GiB. Default: what is free.", above=0, free=True
    )
    gradient_checkpointing: bool = option(False, HARDWARE, "Recompute every block, even with room to spare.", free=True)
    tf32: bool = option(False, HARDWARE, "Let an NVIDIA card round fp32 products to TF32.", free=True)
    eager: bool = option(False, HARDWARE, "Do not capture the step in a CUDA graph.", free=True)
    cache_gb: float = option(20.0, HARDWARE, "Trim the cache of encoded data to this size.", least=0, free=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.data and self.concepts:
            raise DreamtuneError("Give a data folder or [[concepts]], not both.")
        for concept in self.each_concept():
            concept.check()
        self.check_needs(excused=[declared.name for declared in fields(Concept)])
        if self.steps and self.epochs:
            raise DreamtuneError("Give --steps or --epochs, not both.")
        if not self.model.strip():
            raise DreamtuneError("--model is empty.")
        if not self.each_preview() and (self.sample_every or self.sample_first):
            raise DreamtuneError("--sample-every and --sample-first have no effect without --sample-prompt.")
        self.points()

    def each_concept(self) -> list[Concept]:
        """What a table leaves out, it takes from the top level."""
        return [self.part(Concept, **table) for table in self.concepts or [{}]]

    def each_preview(self) -> list[Preview]:
        tables = [{"prompt": prompt, "count": self.sample_count} for prompt in self.sample_prompt] + [*self.previews]
        usual = {"seed": self.seed, "resolution": self.resolution, "height": self.height}
        return [Preview.from_mapping(usual | table) for table in tables]

    def points(self) -> list[tuple[int, float]]:
        matches = [re.fullmatch(r"\s*(\d+):(\d+\.?\d*(e-?\d+)?)\s*", word) for word in self.schedule_points.split(",")]
        if not all(matches):
            raise DreamtuneError(f"--schedule-points must look like 0:0,100:1,500:0.1, not {self.schedule_points!r}.")
        return sorted((int(match[1]), float(match[2])) for match in matches if match)


class Resolved(Settings):
    """Settings once the recipe has filled them in. The annotations only narrow the types."""

    resolution: int
    steps: int
    accumulate: int
    lr: float
    name: str
    output: Path
    checkpoint_every: int

    @property
    def total_batch(self) -> int:
        return self.batch_size * self.accumulate * self.processes
