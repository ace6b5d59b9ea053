"""How long a step takes under a plan, where a plain step takes 1. It only ranks plans: no figure is measured."""

from dreamtune.memory.weights import Weights
from dreamtune.models.footprint import Footprint
from dreamtune.models.memory_plan import MemoryPlan
from dreamtune.runtime.device import Runtime

# Assumed of a mid-range card. Only products with weights are counted, so attention's time is spread over them.
MULTIPLICATIONS_A_SECOND = {"bf16": 20e12, "fp16": 20e12, "fp32": 5e12}
UPLOADED_BYTES_A_SECOND = 10e9
UNHIDDEN_SHARE = 0.25  # of the shorter of computing and uploading, which overlap
STREAMING_TIME = 0.05  # for the host's work on each layer, however few are streamed

RECOMPUTING_TIME = 0.4  # with every block recomputed
ATTENTION_SHARE = 0.2  # of that
PASS_OVERHEAD_TIME = 0.1  # which the images of a pass share
KEPT_PROBABILITIES_FACTOR = 0.85
FORMAT_FACTORS = {"none": 1, "int8": 0.8, "nf4": 1.1}
MODULATION_AHEAD_FACTOR = 1.01  # for reading its layers again and again
SHARDING_TIME = 0.5
ADAPTER_OFFLOAD_TIME = 0.5
FULL_OFFLOAD_TIME = 4
NO_PREVIEWS_FACTOR = 1.25  # so previews that nobody asked for may cost the graphs, but not an offload


class Pace:
    def __init__(self, footprint: Footprint, denoiser: Weights, runtime: Runtime, blocks: int, *, full: bool) -> None:
        """`blocks` is how many can be recomputed, and `full` says whether the whole denoiser learns."""
        self._footprint = footprint
        self._denoiser = denoiser
        self._precision = runtime.precision
        self._value_bytes = runtime.dtype.itemsize
        self._blocks = blocks
        self._offload_time = FULL_OFFLOAD_TIME if full else ADAPTER_OFFLOAD_TIME

    def step_time(self, plan: MemoryPlan) -> float:
        time = self._computing_time(plan)
        if plan.storage.ring:
            shorter, longer = sorted((time, self._uploading_time(plan)))
            time = longer + UNHIDDEN_SHARE * shorter + STREAMING_TIME
        if plan.park_inputs:  # there and back, while nothing is computed
            time += 2 * self._value_bytes * self._footprint.parked / UPLOADED_BYTES_A_SECOND / self._plain_seconds
        if plan.sharded:
            time += SHARDING_TIME
        if plan.offload:
            time += self._offload_time
        if not plan.previews:
            time *= NO_PREVIEWS_FACTOR
        return time

    def _computing_time(self, plan: MemoryPlan) -> float:
        recomputing = RECOMPUTING_TIME * self._recomputed_share(plan)
        if plan.keep_attention_outputs:
            recomputing *= 1 - ATTENTION_SHARE
        overhead = PASS_OVERHEAD_TIME / plan.micro_batch
        time = (1 + recomputing) * (1 + overhead) * FORMAT_FACTORS[plan.storage.quantize]
        if plan.graphs:
            time *= self._footprint.graph_time
        if plan.keep_attention_probabilities:
            time *= KEPT_PROBABILITIES_FACTOR
        if plan.storage.modulation_ahead:
            time *= MODULATION_AHEAD_FACTOR
        return time

    def _uploading_time(self, plan: MemoryPlan) -> float:
        """Each streamed weight goes up for the forward and for the backward pass, whose images share it."""
        uploads = 2.0
        if self._denoiser.uploads_twice(plan.storage):
            uploads += self._recomputed_share(plan)
        seconds = uploads * self._denoiser.streamed(plan.storage) / UPLOADED_BYTES_A_SECOND
        return seconds / (plan.micro_batch * self._plain_seconds)

    @property
    def _plain_seconds(self) -> float:
        """Of one image's forward and backward pass."""
        return 2 * self._footprint.multiplications / MULTIPLICATIONS_A_SECOND[self._precision]

    def _recomputed_share(self, plan: MemoryPlan) -> float:
        return plan.recomputed / (self._blocks + 1)
