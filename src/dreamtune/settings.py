"""Every option of `train` and `sample`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from dreamtune.errors import DreamtuneError
from dreamtune.options import Options, flag, option

Precision = Literal["auto", "fp32", "bf16", "fp16"]
Layers = Literal["attention", "transformer"]
Crop = Literal["bucket", "center", "random"]

DATA, MODEL, LENGTH, PRIOR = "Data", "Model", "Length and batch", "Prior preservation"
OPTIMIZER, LOSS, OUTPUT, HARDWARE, PICTURE = "Optimizer", "Loss", "Output", "Hardware", "Picture"


@dataclass(frozen=True, kw_only=True)
class HardwareSettings(Options):
    device: str = option("auto", HARDWARE, "cpu, cuda, cuda:1, mps... auto takes a GPU if there is one.", free=True)
    precision: Precision = option("auto", HARDWARE, "auto takes the fastest that is safe on the device.")


@dataclass(frozen=True, kw_only=True)
class Settings(HardwareSettings):
    """A training run. `None` leaves a value to the recipe for the model and method.

    Options that name data or a model are free because runs are compared by their content instead.
    """

    data: str = option("", DATA, "A folder of images, or a Hugging Face dataset by id or path.", free=True)
    prompt: str | None = option(None, DATA, "The caption of every image that has none of its own.", free=True)
    ignore_captions: bool = option(False, DATA, "Train every image on the prompt, captioned or not.", free=True)
    caption_column: str | None = option(None, DATA, "Default: text, caption or prompt.", free=True)
    image_column: str | None = option(None, DATA, "Default: the dataset's only image column.", free=True)
    dataset_config: str | None = option(None, DATA, "Which configuration of a Hugging Face dataset.", free=True)
    resolution: int | None = option(None, DATA, "Side of a square image. Default: the model's own.", least=64)
    crop: Crop = option("bucket", DATA, "bucket keeps each image's shape; center and random cut a square.")
    flip: bool = option(False, DATA, "Mirror images half of the time.")

    model: str = option("sd15", MODEL, "sd15, sd21, sdxl, miniature, a Hub id or a pipeline folder.", free=True)
    method: Literal["lora", "full"] = option("lora", MODEL, "Train a small adapter, or every weight.")
    train_text_encoder: bool = option(False, MODEL, "Train the text encoder too (both of SDXL's).")
    rank: int | None = option(None, MODEL, "Width of the LoRA. Default: 4.", least=1, below=4097)
    alpha: float | None = option(None, MODEL, "The LoRA acts at alpha / rank. Default: the rank.", above=0)
    layers: Layers = option("attention", MODEL, "transformer adds the feed-forward and projection layers.")

    steps: int | None = option(None, LENGTH, "Optimizer updates. Default: from the recipe.", least=1, free=True)
    epochs: int | None = option(None, LENGTH, "Passes over the images, in place of steps.", least=1, free=True)
    batch_size: int = option(1, LENGTH, "Images in one pass through the model.", least=1, free=True)
    accumulate: int | None = option(None, LENGTH, "Batches in one step. Default: from the recipe.", least=1, free=True)
    seed: int = option(0, LENGTH, "Decides every random draw.", least=0, below=2**63)

    class_prompt: str | None = option(None, PRIOR, 'Turns it on. The subject\'s kind: "a photo of a dog".')
    class_images: int | None = option(None, PRIOR, "How many; missing ones are generated. Default: 200.", least=1)
    class_dir: Path | None = option(None, PRIOR, "Where class images are kept. Default: the cache.", free=True)
    prior_weight: float = option(1.0, PRIOR, "Weight of the class images' loss.", least=0)

    lr: float | None = option(None, OPTIMIZER, "Learning rate. Default: from the recipe.", above=0)
    text_encoder_lr: float | None = option(None, OPTIMIZER, "Default: the learning rate.", above=0)
    schedule: Literal["constant", "linear", "cosine", "cosine_with_restarts", "polynomial"] = option(
        "constant", OPTIMIZER, "How the rate moves after the warm-up."
    )
    warmup_steps: int = option(0, OPTIMIZER, "Steps over which the rate rises from zero.", least=0)
    schedule_cycles: int = option(1, OPTIMIZER, "Cycles of cosine_with_restarts.", least=1)
    schedule_power: float = option(1.0, OPTIMIZER, "Exponent of polynomial.", above=0)
    optimizer: Literal["adamw", "adamw8bit"] = option("adamw", OPTIMIZER, "adamw8bit keeps its moments in 8 bits.")
    beta1: float = option(0.9, OPTIMIZER, "Decay of AdamW's first moment.", least=0, below=1)
    beta2: float = option(0.999, OPTIMIZER, "Decay of AdamW's second moment.", least=0, below=1)
    epsilon: float = option(1e-8, OPTIMIZER, "Added to AdamW's denominator.", above=0)
    weight_decay: float = option(0.01, OPTIMIZER, "Applies to every trained weight.", least=0)
    max_grad_norm: float = option(1.0, OPTIMIZER, "Clip the gradient to this length; 0 does not clip.", least=0)
    ema: bool = option(False, OPTIMIZER, "Make a moving average of the weights the result.")

    min_snr: float | None = option(None, LOSS, "Turns on min-SNR weighting with this cap; 5 is usual.", above=0)
    noise_offset: float = option(0.0, LOSS, "Shift the noise of each image and channel by this much.", least=0)

    name: str | None = option(None, OUTPUT, "Default: the data folder's name.", free=True)
    output: Path | None = option(None, OUTPUT, "The run folder. Default: runs/NAME.", free=True)
    checkpoint_every: int | None = option(
        None, OUTPUT, "Steps between checkpoints. Default: 100 to 1,000, by length.", least=1, free=True
    )
    keep_checkpoints: int | None = option(
        None, OUTPUT, "Keep only the newest. Default: all of a LoRA's, 2 of a full model's.", least=1, free=True
    )
    sample_prompt: tuple[str, ...] = option((), OUTPUT, "Draw a preview of this prompt. Repeatable.", free=True)
    sample_every: int | None = option(
        None, OUTPUT, "Steps between previews. Default: with each checkpoint.", least=1, free=True
    )

    gradient_checkpointing: bool = option(False, HARDWARE, "Use less memory, and more time.", free=True)
    eager: bool = option(False, HARDWARE, "Do not capture the step in a CUDA graph.", free=True)
    cache_gb: float = option(20.0, HARDWARE, "Trim the cache of encoded data to this size.", least=0, free=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.data:
            raise DreamtuneError('Say what to train on: dreamtune train FOLDER --prompt "a photo of sks dog"')
        if self.steps and self.epochs:
            raise DreamtuneError("Give --steps or --epochs, not both.")
        for name in ("prompt", "class_prompt", "name", "model"):
            if (text := getattr(self, name)) is not None and not text.strip():
                raise DreamtuneError(f"{flag(name)} is empty.")
        for names, applies, needed in (
            (("rank", "alpha", "layers"), self.method == "lora", "--method lora"),
            (("class_images", "class_dir", "prior_weight"), self.class_prompt, "--class-prompt"),
            (("text_encoder_lr",), self.train_text_encoder, "--train-text-encoder"),
            (("schedule_cycles",), self.schedule == "cosine_with_restarts", "--schedule cosine_with_restarts"),
            (("schedule_power",), self.schedule == "polynomial", "--schedule polynomial"),
            (("sample_every",), self.sample_prompt, "--sample-prompt"),
            (("ignore_captions",), self.prompt, "--prompt"),
        ):
            for name in names:
                if not applies and getattr(self, name) != getattr(Settings, name):
                    raise DreamtuneError(f"{flag(name)} has no effect without {needed}.")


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
        return self.batch_size * self.accumulate

    def maths(self) -> dict[str, Any]:
        """The settings that shape the result. A run that differs in one of them is another run."""
        # Defaults are left out, so that a run stays the same run in a release that has more options.
        chosen = {
            declared.name: value
            for declared, rules in self.declarations()
            if not rules.free and (value := getattr(self, declared.name)) != declared.default
        }
        return chosen | {"total_batch": self.total_batch}


@dataclass(frozen=True, kw_only=True)
class SampleSettings(HardwareSettings):
    source: str = option("", MODEL, "A run folder, or any model that train takes.")
    checkpoint: int | None = option(None, MODEL, "Use the run's checkpoint of this step, not its result.", least=1)
    strength: float = option(1.0, MODEL, "How strongly a run's LoRA acts; 0 is the base model.")

    prompt: tuple[str, ...] = option((), PICTURE, "What to draw. Repeatable.")
    negative_prompt: str = option("", PICTURE, "What to steer away from.")
    count: int = option(1, PICTURE, "Pictures of each prompt.", least=1)
    seed: int = option(0, PICTURE, "Of a prompt's first picture; the next ones count up.", least=0, below=2**63)
    steps: int = option(25, PICTURE, "Denoising steps.", least=1, below=1000)
    guidance: float | None = option(None, PICTURE, "Default: 7.5, or 5 for SDXL.", least=0)
    resolution: int | None = option(None, PICTURE, "Side in pixels. Default: the run's or the model's.", least=64)
    output: Path | None = option(None, OUTPUT, "Folder for the PNGs. Default: the run's samples folder, or samples.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.source or not self.prompt:
            raise DreamtuneError('Say what to draw, and with what: dreamtune sample RUN --prompt "a photo of sks dog"')
