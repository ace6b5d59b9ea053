"""How much memory generating images takes, and the fastest way that fits."""

from collections.abc import Iterator
from dataclasses import replace

from dreamtune.data.images import Size
from dreamtune.models.memory_plan import MemoryPlan
from dreamtune.models.sd.footprint import SLACK, WORKSPACE, Footprint
from dreamtune.models.source import Source
from dreamtune.runtime.device import Runtime

ROWS = (8, 4, 1)  # images of 512 x 512 at once


class Generation:
    """Of images of one size."""

    def __init__(self, source: Source, runtime: Runtime, size: Size) -> None:
        self._footprint = Footprint(source, size, all_layers=False)
        self._half = runtime.dtype.itemsize
        self._wide = runtime.wide_dtype.itemsize
        self._unet = self._half * source.parameter_count("unet")
        self._vae = self._wide * source.parameter_count("vae")

    def beside_unet(self, plan: MemoryPlan) -> float:
        """The most bytes that it takes on top of the UNet's weights."""
        return self._vae + max(self._denoising(plan), self._decoding(plan))

    def choose(self, budget: float, *, adapter_bytes: int = 0) -> MemoryPlan:
        """Returns the fastest plan that fits, or else the leanest."""
        plans = [replace(plan, peak=self._peak(plan, adapter_bytes)) for plan in _plans()]
        fitting = [plan for plan in plans if plan.peak <= budget]
        return fitting[0] if fitting else min(plans, key=lambda plan: (plan.peak, plan.images_at_once))

    def _peak(self, plan: MemoryPlan, adapter_bytes: int) -> float:
        denoiser = self._unet + adapter_bytes
        if plan.decode_alone:
            return WORKSPACE + max(denoiser + self._denoising(plan), self._vae + self._decoding(plan))
        return WORKSPACE + denoiser + self.beside_unet(plan)

    def _denoising(self, plan: MemoryPlan) -> float:
        rows = 2 * plan.batch_to_generate(self._footprint.size)  # guidance doubles them
        return SLACK * rows * self._half * self._footprint.denoising

    def _decoding(self, plan: MemoryPlan) -> float:
        return SLACK * self._wide * self._footprint.decoding(in_strips=plan.decode_in_strips)


def _plans() -> Iterator[MemoryPlan]:
    for alone, in_strips in ((False, False), (True, False), (True, True)):
        for rows in ROWS:
            yield MemoryPlan(images_at_once=rows, decode_in_strips=in_strips, decode_alone=alone)
