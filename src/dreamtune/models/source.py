"""A base model: what it is and where its parts lie, known without loading a weight."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from dreamtune.data.views import on_grid
from dreamtune.errors import DreamtuneError
from dreamtune.files import digest
from dreamtune.models.family import FAMILIES, Family
from dreamtune.models.sources.parts import Part
from dreamtune.settings import Resolved

INDEX = "model_index.json"
SCHEDULE_KEYS = ("num_train_timesteps", "beta_start", "beta_end", "beta_schedule", "trained_betas")


def family_of(unet: Mapping[str, Any]) -> str:
    if unet.get("addition_embed_type") == "text_time":
        return "sdxl"
    return "sd2" if unet.get("use_linear_projection") or unet.get("cross_attention_dim") == 1024 else "sd1"


@dataclass(frozen=True)
class Source:
    name: str
    index: dict[str, Any]  # as in model_index.json
    scheduler: dict[str, Any]
    parts: dict[str, Part]
    hub_id: str | None = None
    notes: tuple[str, ...] = ()  # choices made on the user's behalf
    clip_skip: int = 1  # which layer of the text encoder is read, counted from the end
    # What says which prediction type it has. "nothing" is an unmarked single file that has not been probed.
    prediction_from: Literal["model", "user", "run", "probe", "nothing"] = "model"

    @cached_property
    def family(self) -> Family:
        return FAMILIES[family_of(self.config("unet"))]

    @property
    def denoiser(self) -> str:
        """The name of the part that is a UNet or a transformer."""
        return self.family.denoiser

    @property
    def text_encoders(self) -> tuple[str, ...]:
        return tuple(part for part in self.parts if part.startswith("text_encoder"))

    @property
    def tokenizers(self) -> tuple[str, ...]:
        return tuple(part for part in self.parts if part.startswith("tokenizer"))

    @property
    def networks(self) -> tuple[str, ...]:
        return ("unet", "vae", *self.text_encoders)

    def trained_parts(self, settings: Resolved) -> tuple[str, ...]:
        return ("unet",) * (
            not settings.freeze_unet and settings.method != "embedding"
        ) + self.text_encoders * settings.train_text_encoder

    @property
    def prediction_type(self) -> str:
        return str(self.scheduler.get("prediction_type", "epsilon"))

    @property
    def v_prediction(self) -> bool:
        return self.prediction_type == "v_prediction"

    @cached_property
    def noise_schedule(self) -> dict[str, Any]:
        """What any diffusers scheduler needs to know about this model."""
        return {key: self.scheduler[key] for key in SCHEDULE_KEYS if self.scheduler.get(key) is not None} | {
            "prediction_type": self.prediction_type,
            "rescale_betas_zero_snr": bool(self.scheduler.get("rescale_betas_zero_snr")),
        }

    @cached_property
    def stride(self) -> int:
        """Pixels to a latent, each way."""
        return int(2 ** (len(self.config("vae")["block_out_channels"]) - 1))

    @cached_property
    def native_resolution(self) -> int:
        unet = self.config("unet")
        # Before 0.9, diffusers wrote a sample size of 32 for models of 512 px.
        misstated = str(unet.get("_diffusers_version")).startswith(tuple(f"0.{minor}." for minor in range(9)))
        return self.stride * int(max(unet["sample_size"], 64 * misstated))

    def attends_in_chunks(self, device: str, precision: str) -> bool:
        """That rounds the scores to bf16, which a model that asks for them in fp32 is known not to bear."""
        return (device, precision) == ("cpu", "bf16") and not self.config("unet").get("upcast_attention")

    def size(self, width: int | None, height: int | None = None) -> tuple[int, int]:
        return on_grid(width or self.native_resolution, height, self.stride)

    @property
    def title(self) -> str:
        """A name that may be shared: it holds no path."""
        return self.hub_id or Path(self.name).name

    def describe(self) -> str:
        skip = f", clip skip {self.clip_skip}" * (self.clip_skip > 1)
        return f"{self.name} ({self.family.title}, {'v-prediction' if self.v_prediction else 'epsilon'}{skip})"

    def config(self, part: str) -> dict[str, Any]:
        return self.parts[part].config

    def digest(self, *parts: str) -> str:
        return digest([file for part in parts for file in self.parts[part].digests()])

    def identity(self) -> str:
        """The same for every copy of the model, wherever it lies."""
        skip = [self.clip_skip] * (self.clip_skip > 1)
        return digest(self.digest(*self.networks, *self.tokenizers), self.noise_schedule, *skip)

    def parameter_count(self, part: str) -> int:
        return self.parts[part].parameter_count()

    def download(self) -> None:
        """Fetches whatever is not here yet. Reading the headers shows whether all of it is whole."""
        for part in self.parts:
            self.parameter_count(part)

    def check(self) -> None:
        unet, schedule = self.config("unet"), self.noise_schedule
        for refused, kind in (
            (unet.get("in_channels", 4) != unet.get("out_channels", 4), "an inpainting, depth or upscaling model"),
            (unet.get("class_embed_type") or unet.get("time_cond_proj_dim"), "an unCLIP or LCM model"),
            (schedule["prediction_type"] not in ("epsilon", "v_prediction"), "neither epsilon nor v-prediction"),
            (self.config("vae").get("latent_channels", 4) != unet.get("out_channels", 4), "paired with a foreign VAE"),
        ):
            if refused:
                raise DreamtuneError(f"{self.name} is {kind}, which dreamtune cannot use.")
