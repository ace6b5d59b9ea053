"""The most memory that a run would take at any moment, under a plan. `python -m benchmarks.vram` holds it to that."""

import math
from collections.abc import Sequence
from dataclasses import replace

from dreamtune.data.images import Size
from dreamtune.memory.generation import Generation
from dreamtune.models.memory_plan import MemoryPlan
from dreamtune.models.sd.footprint import SLACK, WORKSPACE, Footprint
from dreamtune.models.source import Source
from dreamtune.runtime.device import Runtime
from dreamtune.settings import Resolved
from dreamtune.settings.optimization import MOMENT_BYTES

MORE_KEPT = {"dora": 0.3, "all": 0.1}  # DoRA keeps its layers' outputs, and adapted convolutions their inputs


class Estimate:
    def __init__(
        self, source: Source, settings: Resolved, runtime: Runtime, sizes: Sequence[Size], chunks: int
    ) -> None:
        """`sizes` are the shapes that will be trained on, and `chunks` those of the longest caption."""
        self._source = source
        self._settings = settings
        self._full = settings.method == "full"
        self._half = runtime.dtype.itemsize
        self._wide = runtime.wide_dtype.itemsize
        self._counts = {part: source.parameter_count(part) for part in source.networks}
        self._text = sum(self._counts[part] for part in source.text_encoders)
        all_layers = self._full or not settings.layers.endswith("attention")
        self.footprint = Footprint(source, max(sizes, key=math.prod), all_layers, chunks)
        self._activations = self.footprint.training_peaks()
        self._trained = self._trained_count()
        self._previews = [
            Generation(source, runtime, size)
            for size in {source.size(preview.resolution, preview.height) for preview in settings.each_preview()}
        ]
        self._preparing = WORKSPACE + max(self._text * self._half, self._encoding_images())
        if any(concept.class_prompt for concept in settings.each_concept()):
            leanest = Generation(source, runtime, source.size(None)).choose(0)
            self._preparing = max(self._preparing, leanest.peak)

    @property
    def most_recomputed(self) -> int:
        return len(self._activations) - 1

    def of(self, plan: MemoryPlan) -> MemoryPlan:
        """Returns the plan with its estimates filled in."""
        in_pass = self._training_pass(plan)
        between = self._between_passes(plan)
        working = max(in_pass, between)
        if plan.graphs:
            # Their pool stays taken while anything else runs. It gives nothing back, so it has more gaps.
            pool = in_pass + plan.micro_batch * self._half * self.footprint.denoising
            working = pool + (working if plan.eager_beside_graphs else between)
        training = WORKSPACE + self._resident(plan) + working + plan.outside_allocator
        host = self._state(plan) if plan.offload else 0
        return replace(plan, peak=max(training, self._preparing), training_peak=training, host=host)

    def _trained_count(self) -> int:
        settings = self._settings
        if self._full:
            return sum(self._counts[part] for part in self._source.trained_parts(settings))
        count = (settings.rank or 0) * self.footprint.lora_width(text=settings.train_text_encoder)
        if settings.layers == "all":
            count += (settings.conv_rank or settings.rank or 0) * self.footprint.convolution_width()
        if settings.method == "lokr":  # it is never larger than its whole inner matrices
            return min(count, sum(self._counts.values()) // (settings.lokr_factor or 16) ** 2)
        return count

    def _encoding_images(self) -> float:
        loaded = self._wide * self._counts["vae"]
        if self._settings.encodes_text_live:
            loaded += self._half * self._text
        return loaded + SLACK * self._wide * self.footprint.encoding()

    def _state(self, plan: MemoryPlan) -> int:
        """The bytes of the exact weights, their gradients, moments and average."""
        learns_in_place = self._full and (plan.bf16_weights or (self._half == 4 and not plan.offload))
        weights = 0 if learns_in_place else 4
        gradients = 2 if plan.bf16_weights else 4
        moments = MOMENT_BYTES["adamw8bit" if plan.eight_bit else self._settings.optimizer]
        average = 4 if self._settings.ema else 0
        return self._trained * (weights + gradients + moments + average)

    def _resident(self, plan: MemoryPlan) -> float:
        settings = self._settings
        if plan.sharded:
            gathered = self._trained * (self._half + 4) / 8  # a few blocks at a time are whole
            frozen = self._half * self._counts["unet"] if settings.freeze_unet else 0
            return self._trained * (16 + 4 * settings.ema) / settings.processes + gathered + frozen
        networks = self._counts["unet"] + (self._text if settings.encodes_text_live else 0)
        return self._half * networks + (0 if plan.offload else self._state(plan))

    def _training_pass(self, plan: MemoryPlan) -> float:
        settings = self._settings
        values: float = self._activations[plan.recomputed]
        values *= 1 + MORE_KEPT.get(settings.method, 0) + MORE_KEPT.get(settings.layers, 0)
        if settings.learns_text:
            values += self.footprint.text_training(recomputed=plan.recomputed == self.most_recomputed)
        if plan.keep_attention:
            values += self.footprint.scores
        activations = plan.micro_batch * self._half * values
        if self._full:  # the gradient of the largest tensor, on its way to fp32
            return SLACK * (activations + min(self._trained // 16, 2**26) * (self._half + 4))
        # An adapter's gradient comes in pieces. Once the activations have gone, they are joined and widened.
        pieces = self._half * self._trained
        whole = pieces if plan.offload else pieces + 4 * self._trained
        if plan.graphs:  # their pool keeps the activations' blocks, which are too small for it
            return SLACK * (self._cast_adapter() + pieces + activations + whole)
        return SLACK * (self._cast_adapter() + pieces + max(activations, whole))

    def _between_passes(self, plan: MemoryPlan) -> float:
        """Validating, generating previews, and saving or checking the weights."""
        uses = [SLACK * plan.micro_batch * self._half * self.footprint.denoising]
        if plan.previews:
            uses += [preview.beside_unet(plan) for preview in self._previews]
        if not self._full and not plan.offload:
            uses.append(SLACK * 4 * self._trained)
        return self._cast_adapter() + max(uses)

    def _cast_adapter(self) -> float:
        """Its copy in the precision of the passes, in which joined layers take more room."""
        return 0 if self._full else 1.25 * self._half * self._trained
