"""Chooses the fastest way to run that fits. The total batch is the same in all of them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

from dreamtune.data.images import Size
from dreamtune.errors import DreamtuneError
from dreamtune.families.footprint import Footprint
from dreamtune.families.registry import Model
from dreamtune.families.source import Source
from dreamtune.runtime.device import Runtime
from dreamtune.runtime.memory import GIB, MemoryPlan
from dreamtune.settings import Resolved
from dreamtune.settings.optimization import MOMENT_BYTES

Numerics = tuple[bool, bool]  # 8-bit moments, bf16 weights

SQUARE = 512 * 512
# The kernels' workspaces, and blocks that the allocator holds but cannot use. These are allowances, not counts.
WORKSPACE, SLACK = 0.125 * GIB, 1.1
MORE_KEPT = {"dora": 0.3, "all": 0.1}  # DoRA keeps its layers' outputs, and adapted convolutions their inputs
DRAWING = ((8, None), (4, None), (1, None), (1, 512), (1, 256))  # pictures at once and decoding tile, fastest first


class Planner:
    def __init__(self, source: Source, settings: Resolved, runtime: Runtime, sizes: Sequence[Size]) -> None:
        """`sizes` are the shapes that will be trained on."""
        self._settings, self._runtime, self._full = settings, runtime, settings.method == "full"
        self._half, self._wide = runtime.dtype.itemsize, runtime.wide_dtype.itemsize
        self._counts = {part: source.parameter_count(part) for part in source.networks}
        self._footprint = Footprint(
            source, max(sizes, key=math.prod), self._full or not settings.layers.endswith("attention")
        )
        self._peaks = self._footprint.training_peaks()
        self._live = settings.encodes_text_live
        self._paired = any(concept.class_prompt for concept in settings.each_concept())
        self._previews = [
            Footprint(source, size, False)
            for size in {source.size(x.resolution, x.height) for x in settings.each_preview()}
        ]
        self._class_images = Footprint(source, source.size(None), False)
        self._text = sum(self._counts[part] for part in source.text_encoders)
        self._resident = self._half * (self._counts["unet"] + self._text * self._live)
        if self._full:
            self._trained = sum(self._counts[part] for part in source.trained_parts(settings))
        else:
            self._trained = self._adapter_size()

    def _adapter_size(self) -> int:
        settings, footprint = self._settings, self._footprint
        size = (settings.rank or 0) * footprint.lora_width(text=settings.train_text_encoder)
        size += (settings.conv_rank or settings.rank or 0) * footprint.convolution_width() * (settings.layers == "all")
        # A LoKr is never larger than its whole inner matrices.
        most = sum(self._counts.values()) // (settings.lokr_factor or 16) ** 2
        return min(size, most) if settings.method == "lokr" else size

    def choose(self, budget: float, host: float, fixed: Numerics | None = None, leeway: float = 1) -> MemoryPlan:
        """`fixed` holds a resumed run to the numerics it began with. The leanest plan may exceed by `leeway`."""
        plans = [plan for plan in self._plans(fixed) if plan.host <= host]
        for plan in sorted(plans, key=self._cost):
            if plan.peak <= budget:
                drawings = (self._estimated(replace(plan, drawing_rows=n, decoding_tile=tile)) for n, tile in DRAWING)
                return next(roomier for roomier in drawings if roomier.peak <= budget)
        if (leanest := min(plans, key=lambda plan: (plan.peak, self._cost(plan)))).peak <= budget * leeway:
            return leanest
        least = min(self._plans(fixed), key=lambda plan: (plan.peak, plan.host))
        other = f", or {least.peak / GIB:.1f} with {least.host / GIB:.0f} GiB of free system memory"
        raise DreamtuneError(
            f"This run needs at least {leanest.peak / GIB:.1f} GiB on {self._runtime.device}"
            f"{other * (least.peak < leanest.peak)}, and it has {max(budget, 0) / GIB:.1f}. "
            f"Close other programs, or try {'--method lora or ' * self._full}a smaller --resolution."
        )

    def apply_recomputation(self, model: Model) -> None:
        order, count = self._footprint.by_size(), model.plan.recomputed
        if count:
            model.recompute(order[:count], text=count == len(order))

    def _plans(self, fixed: Numerics | None) -> Iterator[MemoryPlan]:
        settings, runtime, on_cpu = self._settings, self._runtime, self._runtime.device.type == "cpu"
        # Accumulated batches run faster together, up to a point.
        useful = max(1, (2 if on_cpu else 16) * SQUARE // math.prod(self._footprint.size))
        most = max(settings.batch_size, min(settings.batch_size * settings.accumulate, useful)) * (1 + self._paired)
        rows = sorted({math.ceil(most / 2**halvings) for halvings in range(most.bit_length() + 1)})
        asked = settings.optimizer == "adamw8bit"
        can_round = self._full and runtime.precision == "bf16" and not settings.ema
        leaner = [(True, False)] * self._full + [(True, True)] * can_round
        numerics = [(asked, False)] + leaner * (
            runtime.can.eight_bit and not settings.shard and "adamw" in settings.optimizer
        )
        recomputed = range(len(self._peaks))[-1 if settings.gradient_checkpointing else 0 :]
        if settings.engine == "mindspore":
            numerics, recomputed = numerics[:1], recomputed[:1]
            # The card's memory is not known, so accumulated batches are not joined.
            rows = [size for size in rows if size <= settings.batch_size * (1 + self._paired)]
        in_chunks = self._footprint.source.attends_in_chunks(runtime.device.type, runtime.precision)
        for (eight_bit, rounded), size, blocks in product(
            [fixed] if fixed else dict.fromkeys(numerics), rows, recomputed
        ):
            plain = MemoryPlan(
                size, blocks, eight_bit=eight_bit, bf16_weights=rounded, drawing_rows=1, decoding_tile=256
            )
            if self._full and settings.processes > 1 and not eight_bit and settings.optimizer == "adamw":
                yield self._estimated(replace(plain, sharded=True))
                if settings.shard:
                    continue
            yield self._estimated(plain)
            # A full fine-tune's last pass overlaps the exchange, and so runs eagerly.
            one_eager_pass = self._full and settings.processes > 1 and size == most and settings.accumulate == 1
            if runtime.has_graphs and not settings.eager and not one_eager_pass:
                yield self._estimated(replace(plain, graphs=True))
            if in_chunks and not blocks:
                yield self._estimated(replace(plain, keep_attention=True))
            if self._full and runtime.can.own_memory and not rounded:
                yield self._estimated(replace(plain, offload=True))

    def _cost(self, plan: MemoryPlan) -> tuple[bool, bool, float]:
        """Whatever changes the numerics comes last. The factors only rank the rest, and are not measurements."""
        time = (1 + 0.4 * plan.recomputed / len(self._peaks)) * (1 + 0.1 / plan.rows)
        return (
            plan.bf16_weights,
            plan.eight_bit,
            time * (1 - 0.15 * (plan.graphs or plan.keep_attention)) + plan.sharded / 2 + 4 * plan.offload,
        )

    def _estimated(self, plan: MemoryPlan) -> MemoryPlan:
        """The phases follow one another, except that a graph's pool stays taken while anything else runs."""
        settings, footprint, half = self._settings, self._footprint, self._half
        own = 0 if self._full and (plan.bf16_weights or (half == 4 and not plan.offload)) else 4
        state = self._trained * (
            own
            + (2 if plan.bf16_weights else 4)
            + MOMENT_BYTES["adamw8bit" if plan.eight_bit else settings.optimizer]
            + 4 * settings.ema
        )
        resident: float = self._resident + state * (not plan.offload)
        if plan.sharded:  # and the few blocks at a time that are gathered whole
            resident = self._trained * ((16 + 4 * settings.ema) / settings.processes + (half + 4) / 8)
            resident += half * self._counts["unet"] * settings.freeze_unet
        kept = self._peaks[plan.recomputed] * (1 + sum(MORE_KEPT.get(x, 0) for x in (settings.method, settings.layers)))
        step = plan.rows * half * (kept + footprint.text_training * settings.learns_text)
        step += plan.rows * half * footprint.scores * plan.keep_attention
        # The gradient of the largest tensor on its way to fp32, or a LoRA's cast weights and their gradients.
        step += min(self._trained // 16, 2**26) * (half + 4) if self._full else self._trained * (3 * half + 4)
        between = max([plan.rows * half * footprint.denoising, *(self._drawing(plan, x) for x in self._previews)])
        peaks = [
            resident + SLACK * (step + between if plan.graphs else max(step, between)),
            self._counts["vae"] * self._wide + SLACK * self._wide * footprint.encoding(),
            self._text * half,
        ]
        if self._paired:
            peaks.append(self._counts["unet"] * half + SLACK * self._drawing(plan, self._class_images))
            peaks.append(self._wide * (self._counts["vae"] + SLACK * self._class_images.decoding(None)))
        return replace(plan, peak=WORKSPACE + max(peaks), host=state * plan.offload)

    def _drawing(self, plan: MemoryPlan, drawn: Footprint) -> float:
        rows = 2 * plan.pictures_at_once(drawn.size)  # guidance doubles them
        working = max(rows * self._half * drawn.denoising, self._wide * drawn.decoding(plan.decoding_tile))
        return self._counts["vae"] * self._wide + working
