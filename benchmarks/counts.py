"""What can be counted of the GPU path without a GPU: operations and host reads, at full size on fake tensors.

python -m benchmarks.counts
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks import contenders, standins
from dreamtune.adapters.methods import make_trainable
from dreamtune.memory.planner import Planner
from dreamtune.models.memory_plan import MemoryPlan
from dreamtune.models.registry import open_model
from dreamtune.models.source import Source
from dreamtune.models.sources.published import SCHEDULER
from dreamtune.runtime.device import Runtime
from dreamtune.runtime.memory import GIB
from dreamtune.settings import Resolved, Settings
from dreamtune.settings.recipes import resolve
from dreamtune.training.objective import Objective
from dreamtune.training.step import Step

HOST_READS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
CARD, PLENTY = Runtime(torch.device("cuda"), "bf16"), 1000 * GIB
LORA = {"preset": "plain", "accumulate": 1}
DREAMBOOTH = {"method": "full", "train_text_encoder": True, "class_prompt": "a dog", "accumulate": 1}
CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "SD 1.5 LoRA": ("sd15", LORA),
    "SD 1.5 LoRA, every block recomputed": ("sd15", LORA | {"gradient_checkpointing": True}),
    "SDXL LoRA": ("sdxl", LORA),
    "SDXL LoRA, every block recomputed": ("sdxl", LORA | {"gradient_checkpointing": True}),
    "SD 2.1 768 px, full, text encoder, prior": ("sd21-v", DREAMBOOTH),
}


class Counter(TorchDispatchMode):
    """Counts the operations that do work, and follows the bytes of the tensors that they make."""

    def __init__(self) -> None:
        super().__init__()
        self.operations = self.host_reads = self.live = self.peak = 0
        self._seen: set[int] = set()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, inputs = str(operator), [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        self.host_reads += bool(HOST_READS & set(operator.tags))
        self.operations += not (
            operator.is_view or any(word in name for word in ("prim.", "empty", "_view", "profiler"))
        )
        fake_update = "_fused_adamw_" in name and type(inputs[0]) is not torch.nn.Parameter
        outputs = None if fake_update else operator(*args, **kwargs or {})
        old = {id(tensor.untyped_storage()) for tensor in inputs}
        for storage in (x.untyped_storage() for x in tree_leaves(outputs) if isinstance(x, torch.Tensor)):
            if id(storage) not in old and id(storage) not in self._seen:
                self._seen.add(id(storage))
                self.live += storage.nbytes()
                weakref.finalize(storage, self._free, id(storage), storage.nbytes())
        self.peak = max(self.peak, self.live)
        return outputs

    def _free(self, key: int, size: int) -> None:
        self._seen.discard(key)
        self.live -= size


def counted(work: Callable[[], object]) -> Counter:
    with Counter() as counter:
        work()
    return counter


@dataclass(frozen=True)
class Unbuilt:
    """A part of a model that has a configuration and no file."""

    name: str
    config: dict[str, Any]

    def build(self) -> Any:
        with torch.device("meta"):
            return standins.network(self.name, self.config).eval().requires_grad_(False)

    def parameter_count(self) -> int:
        return sum(weight.numel() for weight in self.build().parameters())


def planned(kind: str, options: dict[str, Any], gib: float) -> tuple[Source, Resolved, Planner, MemoryPlan]:
    """What dreamtune would choose on a card with that much memory."""
    parts: Any = {part: Unbuilt(part, config) for part, config in standins.configs(kind).items()}
    source = Source(kind, {}, SCHEDULER | {"prediction_type": standins.KINDS[kind][1]}, parts)
    side = source.native_resolution
    settings = resolve(
        Settings(data="-", **options), family=source.family.name, resolution=side, images=5, captioned=False
    )
    planner = Planner(source, settings, CARD, [(side, side)])
    return source, settings, planner, planner.choose(gib * GIB, PLENTY)


def with_fake_weights(network: Any, dtype: torch.dtype | None = None) -> Any:
    for module in network.modules():
        for name, old in module.named_parameters(recurse=False):
            layout = torch.channels_last if old.ndim == 4 and dtype else torch.contiguous_format
            fake = torch.empty(old.shape, dtype=dtype or old.dtype, memory_format=layout)
            module._parameters[name] = torch.nn.Parameter(fake, old.requires_grad)
        for name, old in module.named_buffers(recurse=False):
            module._buffers[name] = torch.empty(old.shape, dtype=old.dtype)
    network.to = lambda *_, **__: network  # it is where it should be, and fake weights cannot be moved
    return network


@contextmanager
def faking() -> Iterator[None]:
    """Fake CPU tensors, sent down the code path of a card."""

    def load(source: Any, part: str, dtype: torch.dtype) -> Any:
        with unset_fake_temporarily():
            network = source.parts[part].build()
        return with_fake_weights(network, dtype)

    with (
        patch("dreamtune.models.sd.sd.load_network", load),
        patch("dreamtune.adapters.methods.load_network", load),
        patch("dreamtune.models.sd.sd.choose_kernels"),
        patch.object(Source, "attends_in_chunks", return_value=False),
        FakeTensorMode(allow_non_fake_inputs=True),
    ):
        yield


def count_ours(source: Source, settings: Resolved, planner: Planner, plan: MemoryPlan) -> Counter:
    """One step's counts."""
    runtime, side = replace(CARD, device=torch.device("cpu")), settings.resolution // source.stride
    objective = Objective(source.noise_schedule, runtime.device, settings)
    with faking():
        model = open_model(source, runtime, plan)
        step = Step(partial(objective.loss, model), make_trainable(model, settings, plan), settings, runtime, plan)
        planner.apply_recomputation(model)
        unet = source.config("unet")

        def conditioning(rows: int) -> dict[str, torch.Tensor]:
            text = {"text": (rows, 77, unet["cross_attention_dim"]), "text_embeds": (rows, 1280)}
            return {name: torch.empty(shape, dtype=runtime.dtype) for name, shape in text.items()} | {
                "time_ids": torch.empty(rows, 6),
                "timesteps": torch.empty(rows, dtype=torch.long),
                "latents": torch.empty(rows, 4, side, side),
            }

        batch = conditioning(plan.micro_batch) | {"weight": torch.empty(plan.micro_batch)}
        batch["noise"] = batch["latents"].clone()
        if settings.train_text_encoder:
            batch["tokens"] = torch.empty(plan.micro_batch, 1, 1, 77, dtype=torch.long)
        return counted(lambda: (step.accumulate(batch), step.update()))


def count_stock(source: Source, settings: Resolved, rows: int) -> Counter:
    """With a fused optimizer, which favours it: the default takes more operations."""
    import diffusers

    scheduler = diffusers.DDPMScheduler(**source.noise_schedule)
    job = contenders.Job(Path(), settings.method, settings.resolution, rows)
    unet = source.parts["unet"].build().bfloat16()
    contenders.make_stock_trainable(unet, job)
    with FakeTensorMode(allow_non_fake_inputs=True):
        step = contenders.stock_step(with_fake_weights(unet), scheduler, job, fused=True)
        step()
        return counted(step)


def main() -> None:
    print("| Case | Operations | Stock loop | Host reads |\n" + "|---" * 4 + "|")
    for case, (kind, options) in CASES.items():
        source, settings, planner, plan = planned(kind, options, 80)
        ours = count_ours(source, settings, planner, plan)
        comparable = settings.method == "lora" and not plan.recomputed
        stock = f"{count_stock(source, settings, plan.micro_batch).operations:,}" if comparable else ""
        print(f"| {case} | {ours.operations:,} | {stock} | {ours.host_reads} |", flush=True)


if __name__ == "__main__":
    main()
