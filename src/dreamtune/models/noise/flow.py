"""Flow matching (Lipman et al. 2023, Esser et al. 2024): a straight line from the latents to the noise."""

import math
from dataclasses import dataclass
from itertools import pairwise
from statistics import NormalDist

import numpy as np
import torch
from torch import Tensor

from dreamtune.errors import DreamtuneError
from dreamtune.models.noise.process import Coefficients, NoiseProcess, Predict, Shape
from dreamtune.settings.optimization import Optimization

TIMESTEPS = 1000  # pure noise, as --min-timestep and --max-timestep count
TOKEN_PIXELS = 16 * 16
EDGE = 1e-6  # keeps a quantile from 0 and 1, where a logit is infinite
# Of exp(-2 (time - 1/2)^2) between the times 0 and 1: its least value, and its mean above that.
BELL_FLOOR = math.exp(-0.5)
BELL_MEAN = math.sqrt(math.pi / 2) * math.erf(math.sqrt(0.5)) - BELL_FLOOR


def shifted(time: float, shift: float) -> float:
    """Returns the time with its odds multiplied by `shift`."""
    return shift * time / (1 + (shift - 1) * time)


@dataclass(frozen=True)
class FlowProcess(NoiseProcess):
    """A time is the share of noise, from 0 to 1. The target is the noise minus the latents."""

    latent_scale: int = 8  # pixels along one side of a latent

    solver_title = "Euler"

    def training_with(self, options: Optimization) -> NoiseProcess:
        if options.min_timestep >= TIMESTEPS:
            raise DreamtuneError(f"--min-timestep must be below {TIMESTEPS}, which is pure noise.")
        return super().training_with(options)

    def sample_time(self, rng: np.random.Generator, shape: Shape) -> Tensor:
        return self.time_at(rng.uniform(), shape)

    def time_at(self, quantile: float, shape: Shape) -> Tensor:
        options = self.options
        shift = math.exp(self._mu(shape)) if options.shift_by_resolution else options.timestep_shift or 1
        first = self._share_below(options.min_timestep / TIMESTEPS, shift)
        last = self._share_below((options.max_timestep or TIMESTEPS) / TIMESTEPS, shift)
        quantile = min(max(first + quantile * (last - first), EDGE), 1 - EDGE)
        if options.timestep_sampling == "uniform":
            return torch.tensor(shifted(quantile, shift))
        logit = NormalDist(math.log(shift), options.logit_std).inv_cdf(quantile)
        return torch.tensor(logit).sigmoid()

    def _share_below(self, time: float, shift: float) -> float:
        """Returns the share of the times that would lie below this one, if their range were not limited."""
        if not 0 < time < 1:
            return min(time, 1)
        if self.options.timestep_sampling == "uniform":
            return shifted(time, 1 / shift)
        return NormalDist(math.log(shift), self.options.logit_std).cdf(math.log(time / (1 - time)))

    def coefficients(self, times: Tensor) -> Coefficients:
        ones = torch.ones_like(times)
        return Coefficients(
            signal=1 - times,
            noise=times,
            signal_in_target=-ones,
            noise_in_target=ones,
            snr=((1 - times) / times).square(),
            progress=times,
        )

    def loss_weights(self, at: Coefficients) -> Tensor:
        times = at.noise
        match self.options.loss_weighting:
            case "sigma_sqrt":
                return times**-2
            case "cosmap":
                return 2 / (math.pi * (1 - 2 * times + 2 * times.square()))
            case "bell":
                return ((-2 * (times - 0.5).square()).exp() - BELL_FLOOR) / BELL_MEAN
        return torch.ones_like(times)

    def solve(self, predict: Predict, noise: Tensor, steps: int) -> Tensor:
        times = self.sampling_times(noise.shape[1:], steps).to(noise.device)
        latents = noise
        for time, later in pairwise(times):
            latents = latents + (later - time) * predict(latents, time)
        return latents

    def sampling_times(self, shape: Shape, steps: int) -> Tensor:
        from diffusers import FlowMatchEulerDiscreteScheduler

        schedule = dict(self.schedule)
        if steps == 1:  # the only time is 1, and stretching it to a last time would divide by zero
            schedule.pop("shift_terminal", None)
        solver = FlowMatchEulerDiscreteScheduler.from_config(schedule)
        solver.set_timesteps(steps, sigmas=self.unshifted_times(steps), mu=self.sampling_mu(shape, steps))
        times: Tensor = solver.sigmas
        return times

    def unshifted_times(self, steps: int) -> list[float] | None:
        """Returns the times to generate at, before the scheduler shifts them. None leaves them to the scheduler."""
        return [*np.linspace(1, 1 / steps, steps)]

    def sampling_mu(self, shape: Shape, steps: int) -> float:
        """Returns the logarithm of the shift to generate with, for a scheduler whose shift is not fixed."""
        return self._mu(shape)

    def tokens(self, shape: Shape) -> int:
        """Returns how many tokens the transformer makes of latents of this shape."""
        return math.prod(shape[-2:]) * self.latent_scale**2 // TOKEN_PIXELS

    def _mu(self, shape: Shape) -> float:
        """Returns the logarithm of the shift that the scheduler's config gives to images of this size."""
        schedule = self.schedule
        few_tokens = schedule.get("base_image_seq_len", 256)
        many_tokens = schedule.get("max_image_seq_len", 4096)
        at_few = schedule.get("base_shift", 0.5)
        at_many = schedule.get("max_shift", 1.15)
        return float(at_few + (at_many - at_few) * (self.tokens(shape) - few_tokens) / (many_tokens - few_tokens))
