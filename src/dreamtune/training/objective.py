"""The denoising objective (Ho et al. 2020): what is drawn, what is predicted, and how errors are weighted."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dreamtune.families.registry import Model
from dreamtune.runtime.tensors import Tensors
from dreamtune.settings import Settings


def normal(rng: np.random.Generator, shape: tuple[int, ...]) -> Tensor:
    return torch.from_numpy(rng.standard_normal(shape, dtype=np.float32))


class Objective:
    """Everything that depends on the timestep is a table on the device, so the loss needs no scheduler."""

    def __init__(self, schedule: Mapping[str, Any], device: torch.device, settings: Settings) -> None:
        from diffusers import DDPMScheduler

        kept = DDPMScheduler(**schedule).alphas_cumprod
        signal, noise, snr = kept.sqrt(), (1 - kept).sqrt(), kept / (1 - kept)
        min_snr = settings.min_snr
        one, zero = torch.ones_like(kept), torch.zeros_like(kept)
        if schedule["prediction_type"] == "v_prediction":
            target = -noise, signal
            weight = snr.clamp(max=min_snr) / (snr + 1) if min_snr else one
        else:
            target = zero, one
            weight = (min_snr / snr).clamp(max=1) if min_snr else one  # min(SNR, cap) / SNR, also where SNR is 0
        self._table = torch.stack([signal, noise, *target, weight], dim=1).to(device)
        self._offset, self._perturbation = settings.noise_offset, settings.input_perturbation

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> dict[str, Tensor]:
        """The random inputs for one image."""
        timestep = torch.tensor(rng.integers(len(self._table)))
        noise = normal(rng, shape) + self._offset * normal(rng, (shape[0], 1, 1))
        perturbed = {"input_noise": noise + self._perturbation * normal(rng, shape)} if self._perturbation else {}
        return {"timesteps": timestep, "noise": noise} | perturbed

    def loss(self, model: Model, batch: Tensors) -> Tensor:
        """The sum of each row's squared error times its `weight`. Rows bring either encoded text or tokens."""
        latents, noise, timesteps = batch["latents"], batch["noise"], batch["timesteps"]
        columns = self._table.index_select(0, timesteps)[:, :, None, None, None].unbind(dim=1)
        signal_level, noise_level, signal_in_target, noise_in_target, weight = columns
        conditioning = {**batch, **model.encode_text(batch)} if "tokens" in batch else batch
        noisy = signal_level * latents + noise_level * batch.get("input_noise", noise)
        prediction = model.predict(noisy, timesteps, conditioning)
        errors = (prediction - (signal_in_target * latents + noise_in_target * noise)).square()
        return (errors.mean(dim=(1, 2, 3)) * weight.flatten() * batch["weight"]).sum()
