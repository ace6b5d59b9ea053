"""The denoising objective (Ho et al. 2020): what is drawn, what is predicted, and how errors are weighted."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from dreamtune.errors import DreamtuneError
from dreamtune.models.model import Model
from dreamtune.settings import Settings
from dreamtune.tensors.named import Tensors

MOST_SNR = 1000


def normal(rng: np.random.Generator, shape: tuple[int, ...]) -> Tensor:
    return torch.from_numpy(rng.standard_normal(shape, dtype=np.float32))


class Objective:
    """Everything that depends on the timestep is a table on the device, so the loss needs no scheduler."""

    def __init__(self, schedule: Mapping[str, Any], device: torch.device, settings: Settings) -> None:
        from diffusers import DDPMScheduler

        kept = DDPMScheduler(**schedule).alphas_cumprod
        signal, noise, snr = kept.sqrt(), (1 - kept).sqrt(), kept / (1 - kept)
        velocity = schedule["prediction_type"] == "v_prediction"
        target = (-noise, signal) if velocity else (torch.zeros_like(kept), torch.ones_like(kept))
        columns = [signal, noise, *target, _weights(snr, settings, velocity=velocity), _knees(snr, settings)]
        self._table, self._settings = torch.stack(columns, dim=1).to(device), settings
        self.timesteps = range(len(kept))[settings.min_timestep : settings.max_timestep]
        if not self.timesteps:
            raise DreamtuneError(f"--min-timestep must be below {len(kept)}, this model's number of timesteps.")

    def sample_noise(self, rng: np.random.Generator, shape: tuple[int, ...]) -> dict[str, Tensor]:
        """The random inputs for one image."""
        settings, timestep = self._settings, torch.tensor(self.timesteps[rng.integers(len(self.timesteps))])
        noise = normal(rng, shape) + settings.noise_offset * normal(rng, (shape[0], 1, 1))
        if settings.multires_noise:
            noise = _with_coarser_noise(noise, rng, settings.multires_noise, settings.multires_discount)
        drawn = {"timesteps": timestep, "noise": noise}
        if settings.input_perturbation:
            drawn["input_noise"] = noise + settings.input_perturbation * normal(rng, shape)
        return drawn

    def loss(self, model: Model, batch: Tensors) -> Tensor:
        """The sum of each row's mean error times its `weight`. Rows bring either encoded text or tokens."""
        latents, noise, timesteps = batch["latents"], batch["noise"], batch["timesteps"]
        columns = self._table.index_select(0, timesteps)[:, :, None, None, None].unbind(dim=1)
        signal_level, noise_level, signal_in_target, noise_in_target, weight, knee = columns
        conditioning = {**batch, **model.encode_text(batch)} if "tokens" in batch else batch
        noisy = signal_level * latents + noise_level * batch.get("input_noise", noise)
        prediction = model.predict(noisy, timesteps, conditioning)
        errors = self._errors(prediction - (signal_in_target * latents + noise_in_target * noise), knee)
        errors = errors * batch["mask"] if "mask" in batch else errors
        return (errors.mean(dim=(1, 2, 3)) * weight.flatten() * batch["weight"]).sum()

    def _errors(self, misses: Tensor, knee: Tensor) -> Tensor:
        """The pseudo-Huber losses are those of Khrapov et al. 2024, scaled as kohya scales them."""
        if (kind := self._settings.loss) in ("l2", "l1"):
            return misses.square() if kind == "l2" else misses.abs()
        smooth = 2 * ((misses.square() + knee.square()).sqrt() - knee)
        return knee * smooth if kind == "huber" else smooth


def _weights(snr: Tensor, settings: Settings, *, velocity: bool) -> Tensor:
    weights = torch.ones_like(snr)
    if cap := settings.min_snr:  # min(SNR, cap) / SNR, also where SNR is 0
        weights = snr.clamp(max=cap) / (snr + 1) if velocity else (cap / snr).clamp(max=1)
    if settings.debiased:
        bounded = snr.clamp(1 / MOST_SNR, MOST_SNR)
        weights = weights / (bounded + 1 if velocity else bounded.sqrt())
    return weights


def _knees(snr: Tensor, settings: Settings) -> Tensor:
    """Where a Huber loss turns from square to linear."""
    least = torch.full_like(snr, settings.huber_c)
    if settings.huber_schedule == "exponential":
        return least ** (torch.arange(len(snr)) / len(snr))
    return least + (1 - least) / (1 + snr.rsqrt()).square() if settings.huber_schedule == "snr" else least


def _with_coarser_noise(noise: Tensor, rng: np.random.Generator, levels: int, discount: float) -> Tensor:
    """Multi-resolution noise: level n is coarser by the nth power of a factor from 2 to 4."""
    channels, *sides = noise.shape
    for level in range(levels):
        factor = rng.uniform(2, 4) ** level
        coarse = [max(1, int(side / factor)) for side in sides]
        noise = noise + discount**level * interpolate(normal(rng, (1, channels, *coarse)), sides, mode="bilinear")[0]
        if 1 in coarse:
            break
    return noise / noise.std()
