"""How much memory generating images takes, and the fastest way that fits."""

import math
from collections.abc import Iterator
from dataclasses import replace

from dreamtune.data.images import Size
from dreamtune.models.footprint import SLACK, WORKSPACE, Footprint
from dreamtune.models.memory_plan import MemoryPlan
from dreamtune.models.registry import footprint_of
from dreamtune.models.source import Source
from dreamtune.runtime.device import Runtime

IMAGES_AT_ONCE = (8, 4, 1)  # the choices for a plan, fastest first
LONG_PROMPT_TOKENS = 256


class Generation:
    """The memory that generating images of one size takes, under any plan."""

    def __init__(self, source: Source, runtime: Runtime, size: Size, references: int = 0, chunks: int = 0) -> None:
        """`chunks` are the text chunks of the longest prompt, if that is known."""
        chunks = chunks or math.ceil(LONG_PROMPT_TOKENS / source.family.text_tokens)
        self._footprint = footprint_of(source, size, False, chunks, references=references, precision=runtime.precision)
        self._runtime = runtime
        self._value_bytes = runtime.dtype.itemsize  # of one weight or activation in the denoiser
        self._vae_value_bytes = runtime.wide_dtype.itemsize
        self._denoiser_bytes = self._value_bytes * self._footprint.parameters(source.denoiser)
        self._vae_bytes = self._vae_value_bytes * self._footprint.parameters("vae")

    def bytes_beside_denoiser(self, plan: MemoryPlan) -> float:
        """Returns the most that generating takes on top of the denoiser's weights."""
        return self._vae_bytes + max(self._denoising_bytes(plan), self._decoding_bytes(plan))

    def choose(self, budget: float, *, adapter_bytes: int = 0) -> MemoryPlan:
        """Returns the fastest plan that fits in `budget` bytes, or else the leanest."""
        plans = [replace(plan, peak=self._peak_bytes(plan, adapter_bytes)) for plan in _plans()]
        leanest = min(plans, key=lambda plan: (plan.peak, plan.images_at_once))
        chosen = next((plan for plan in plans if plan.peak <= budget), leanest)
        if not can_encode_text_on_cpu(self._footprint.source, self._runtime):
            return chosen
        text_bytes = WORKSPACE + text_encoding_bytes(self._footprint, self._runtime)
        return replace(chosen, text_on_cpu=text_bytes > budget)

    def _peak_bytes(self, plan: MemoryPlan, adapter_bytes: int) -> float:
        weight_bytes = self._denoiser_bytes + adapter_bytes
        if not plan.decode_alone:
            return WORKSPACE + weight_bytes + self.bytes_beside_denoiser(plan)
        while_denoising = weight_bytes + self._denoising_bytes(plan)
        while_decoding = self._vae_bytes + self._decoding_bytes(plan)
        return WORKSPACE + max(while_denoising, while_decoding)

    def _denoising_bytes(self, plan: MemoryPlan) -> float:
        batch_size = self._footprint.guided_batch * plan.batch_to_generate(self._footprint.size)
        return SLACK * batch_size * self._value_bytes * self._footprint.denoising

    def _decoding_bytes(self, plan: MemoryPlan) -> float:
        return SLACK * self._vae_value_bytes * self._footprint.decoding(in_strips=plan.decode_in_strips)


def text_encoding_bytes(footprint: Footprint, runtime: Runtime) -> float:
    """Returns the most that encoding a text takes on the device, with the encoders' weights."""
    parameters = sum(map(footprint.parameters, footprint.source.text_encoders))
    peak_bytes = runtime.dtype.itemsize * (parameters + SLACK * footprint.text_encoding())
    if footprint.references:  # a prompt's references are encoded along with it
        peak_bytes += runtime.wide_dtype.itemsize * (footprint.parameters("vae") + SLACK * footprint.encoding())
    return peak_bytes


def can_encode_text_on_cpu(source: Source, runtime: Runtime) -> bool:
    """Returns whether the text encoders may stay in system memory. They must never run in the step."""
    return runtime.can.own_memory and not source.family.trains_text


def _plans() -> Iterator[MemoryPlan]:
    """Yields every way to generate, fastest first."""
    for images in IMAGES_AT_ONCE:
        yield MemoryPlan(images_at_once=images)
    for images in IMAGES_AT_ONCE:
        yield MemoryPlan(images_at_once=images, decode_alone=True)
    for images in IMAGES_AT_ONCE:
        yield MemoryPlan(images_at_once=images, decode_alone=True, decode_in_strips=True)
