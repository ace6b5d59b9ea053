"""Holds a flow family's footprint to what its passes allocate on the simulated card, with every block in place."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch

from benchmarks.vram.card import Card
from benchmarks.vram.operators import CARD
from benchmarks.vram.weightless import weightless, write_model
from dreamtune.adapters.methods import make_trainable
from dreamtune.memory.estimate import Estimate
from dreamtune.models.flow.outline import outline_of
from dreamtune.models.registry import open_model
from dreamtune.models.source import Source
from dreamtune.models.sources.locate import locate
from dreamtune.runtime.device import Runtime
from dreamtune.settings import Resolved, Settings
from dreamtune.settings.recipes import resolve
from dreamtune.tensors.named import Tensors

RUNTIME = Runtime(CARD, "bf16")
SIZE = (1024, 1024)


class Comparison(NamedTuple):
    counted: float  # by the footprint
    allocated: float


def default_settings(source: Source, side: int, **options: Any) -> Resolved:
    given = Settings(data="-", prompt="a dog", **options)
    return resolve(given, recipes=source.family.recipes, resolution=side, images=5, captioned=False)


def compare_passes(kind: str, options: dict[str, Any], references: int = 0) -> dict[str, Comparison]:
    """Returns the bytes of the weights and of each kind of pass, and the adapter's parameters, by name."""
    card = Card(10**12)
    with TemporaryDirectory() as folder:
        source = locate(str(write_model(kind, Path(folder))))
        settings = default_settings(source, SIZE[0], **options)
        footprint = Estimate(source, settings, RUNTIME, [SIZE], 1, references).footprint
        peaks = footprint.training_peaks()
        counted = {
            "weights": 2 * footprint.parameters(source.denoiser),
            "adapter": footprint.adapter_parameters(settings),
            "denoising": 2 * (footprint.denoising - footprint.conditioning()),
            **{f"{blocks} recomputed": 2 * peaks[blocks] for blocks in (0, len(peaks) - 1)},
            "attention kept": 2 * footprint.training_peaks(keep_attention_outputs=True)[-1],
        }
        text = outline_of(source, RUNTIME.precision).text(footprint.text_length, (SIZE,) * references).conditioning
        with card.installed(), weightless(card, None):
            allocated = _allocated(card, source, settings, text, references, footprint.by_size())
    return {name: Comparison(counted[name], allocated[name]) for name in counted}


def _allocated(
    card: Card, source: Source, settings: Resolved, text: Tensors, references: int, blocks: list[str]
) -> dict[str, int]:
    def most_added(work: Callable[[], object]) -> int:
        before = card.allocator.allocated
        card.allocator.peak_allocated = before
        work()
        return card.allocator.peak_allocated - before

    model = open_model(source, RUNTIME)
    RUNTIME.take_workspaces()
    conditioning = {name: torch.empty(each.shape, dtype=each.dtype, device=CARD) for name, each in text.items()}
    latents = torch.empty(1, *model.latent_shape(SIZE), device=CARD)
    if references:
        conditioning["references"] = latents.expand(1, references, -1, -1, -1)

    def predict() -> torch.Tensor:
        return model.predict(latents, torch.ones(1, device=CARD), conditioning)

    def train() -> None:
        """The adapter's weights are cast ahead, and their gradient is not joined: a plan counts those apart."""
        prediction = predict()
        torch.autograd.grad(prediction, matrices, torch.empty_like(prediction), allow_unused=True)

    allocated = {"weights": most_added(lambda: model.network(source.denoiser))}
    allocated["denoising"] = most_added(torch.no_grad()(predict))
    trainable = make_trainable(model, settings, model.plan)
    allocated["adapter"] = sum(weight.numel() for weight in trainable.weights.values())
    transformer = model.network_for_pass(source.denoiser, {})
    model.before_pass.clear()
    matrices = [matrix for module in transformer.modules() for matrix in getattr(module, "matrices", ())]
    allocated["0 recomputed"] = most_added(train)
    model.recompute(blocks, text=False)
    allocated[f"{len(blocks)} recomputed"] = most_added(train)
    model.plan = replace(model.plan, keep_attention_outputs=True)
    model.recompute(blocks, text=False)
    allocated["attention kept"] = most_added(train)
    return allocated
