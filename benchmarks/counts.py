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
from benchmarks.workload import Workload
from dreamtune.adapters.methods import make_trainable
from dreamtune.memory.planner import Planner
from dreamtune.models.memory_plan import MemoryPlan
from dreamtune.models.model import Model
from dreamtune.models.noise.discrete import DiscreteProcess
from dreamtune.models.registry import open_model
from dreamtune.models.sd.published import SCHEDULER
from dreamtune.models.sd.source import StableDiffusionSource
from dreamtune.models.source import Source
from dreamtune.models.table import FAMILIES
from dreamtune.runtime.device import Runtime
from dreamtune.runtime.memory import GIB
from dreamtune.settings import Resolved, Settings
from dreamtune.settings.recipes import resolve
from dreamtune.training.objective import Objective
from dreamtune.training.step import Step

HOST_READS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
IDLE_OPERATORS = ("prim.", "empty", "_view", "profiler")  # parts of the names of those that launch nothing
CARD = Runtime(torch.device("cuda"), "bf16")
PLENTY = 1000 * GIB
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
        self.operations = 0
        self.host_reads = 0
        self.live = 0  # bytes
        self.peak = 0  # bytes
        self._seen: set[int] = set()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = str(operator)
        inputs = _tensors_in((args, kwargs))
        if HOST_READS & set(operator.tags):
            self.host_reads += 1
        if not operator.is_view and not any(word in name for word in IDLE_OPERATORS):
            self.operations += 1
        if "_fused_adamw_" in name and type(inputs[0]) is not torch.nn.Parameter:
            return None  # it cannot run on fake tensors, and it makes none
        outputs = operator(*args, **kwargs or {})
        self._follow_new_storages(inputs, _tensors_in(outputs))
        return outputs

    def _follow_new_storages(self, inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> None:
        old = {id(tensor.untyped_storage()) for tensor in inputs}
        for tensor in outputs:
            storage = tensor.untyped_storage()
            if id(storage) not in old and id(storage) not in self._seen:
                self._seen.add(id(storage))
                self.live += storage.nbytes()
                weakref.finalize(storage, self._free, id(storage), storage.nbytes())
        self.peak = max(self.peak, self.live)

    def _free(self, key: int, size: int) -> None:
        self._seen.discard(key)
        self.live -= size


def _tensors_in(values: Any) -> list[torch.Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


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
    """Returns a full-size source, the settings, their planner, and its plan for a card with that much memory."""
    parts: Any = {part: Unbuilt(part, config) for part, config in standins.configs(kind).items()}
    family, prediction_type = standins.KINDS[kind]
    source = StableDiffusionSource(kind, FAMILIES[family], {}, SCHEDULER | {"prediction_type": prediction_type}, parts)
    side = source.native_resolution
    settings = resolve(
        Settings(data="-", **options), recipes=source.family.recipes, resolution=side, images=5, captioned=False
    )
    planner = Planner(source, settings, CARD, [(side, side)])
    return source, settings, planner, planner.choose(gib * GIB, PLENTY)


def with_fake_weights(network: Any, dtype: torch.dtype | None = None) -> Any:
    """Gives the network fake weights: as they were or, with a `dtype`, as dreamtune lays them out on a card."""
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
    """Within this, tensors are fake CPU tensors, and take the code path of a card."""

    def load(source: Any, part: str, dtype: torch.dtype, trim: object = None) -> Any:
        with unset_fake_temporarily():
            network = source.parts[part].build()
        return with_fake_weights(network, dtype)

    with (
        patch("dreamtune.models.model.load_network", load),
        patch("dreamtune.adapters.methods.load_network", load),
        patch.object(Model, "_load_onto_device", lambda model, part: model._load(part, model.dtype(part))),
        patch("dreamtune.models.model.choose_kernels"),
        patch.object(StableDiffusionSource, "attends_in_chunks", return_value=False),
        FakeTensorMode(allow_non_fake_inputs=True),
    ):
        yield


def _fake_batch(source: Source, settings: Resolved, images: int, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    side = settings.resolution // source.latent_scale
    text_width = source.config(source.denoiser)["cross_attention_dim"]
    batch = {
        "text": torch.empty(images, 77, text_width, dtype=dtype),
        "text_embeds": torch.empty(images, 1280, dtype=dtype),
        "time_ids": torch.empty(images, 6),
        "timesteps": torch.empty(images, dtype=torch.long),
        "latents": torch.empty(images, 4, side, side),
        "noise": torch.empty(images, 4, side, side),
        "weight": torch.empty(images),
    }
    if settings.train_text_encoder:
        batch["tokens"] = torch.empty(images, 1, 1, 77, dtype=torch.long)
    return batch


def count_ours(source: Source, settings: Resolved, planner: Planner, plan: MemoryPlan) -> Counter:
    """Returns the counts of one of dreamtune's steps."""
    runtime = replace(CARD, device=torch.device("cpu"))
    objective = Objective(DiscreteProcess(source.noise_schedule), runtime.device, settings)
    with faking():
        model = open_model(source, runtime, plan)
        step = Step(partial(objective.loss, model), make_trainable(model, settings, plan), settings, runtime, plan)
        planner.apply_recomputation(model)
        batch = _fake_batch(source, settings, plan.micro_batch, runtime.dtype)
        return counted(lambda: (step.accumulate(batch), step.update()))


def count_stock(source: Source, settings: Resolved, batch_size: int) -> Counter:
    """Returns the counts of one step of the stock loop. Its optimizer is fused, which takes fewer operations."""
    import diffusers

    scheduler = diffusers.DDPMScheduler(**source.noise_schedule)
    job = Workload(Path(), settings.method, settings.resolution, batch_size)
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
