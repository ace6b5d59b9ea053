"""How true a LoRA's gradient stays on pretrained transformers whose frozen weights are quantised.

    python -m benchmarks.gradients PHOTOS

Each figure is the mean cosine to the fp32 gradient, over batches that the check has not seen. No diffusion model is
among them: these are small enough for a CPU, and have the outliers that random weights lack.
"""

import argparse
from collections.abc import Callable, Mapping
from functools import cache, partial
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import torch
from PIL import Image, ImageOps
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity, mse_loss
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

from dreamtune.adapters.modules import Adapted
from dreamtune.progress.reporter import Reporter
from dreamtune.runtime.frozen.check import BATCHES, check, room_for_exceptions
from dreamtune.runtime.frozen.formats import EXACT, FORMATS
from dreamtune.runtime.frozen.layer import FrozenLinear
from dreamtune.tensors.named import as_pixels

DINO = "facebook/dinov2-small"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VIT = "google/vit-base-patch16-224"
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
RANK = 16
SIDE = 224
TEXTS = (
    "The ferry left at dawn with nine passengers, a crate of lemons and a dog that belonged to nobody on board. By noon "
    "the fog had lifted, and the island lay ahead of them.",
    "To mend a flat tyre, first take the wheel off and lever one side of the tyre over the rim. Pull out the tube, pump "
    "a little air into it, and listen for the hole.",
    "def mean(values):\n    if not values:\n        raise ValueError('no values')\n    return sum(values) / len(values)",
    "Dear Ms Okafor, thank you for your letter of 3 March. I am sorry that the table arrived with a cracked leg. We will "
    "collect it on Friday and bring you another.",
    "A glacier moves because ice under its own weight creeps like a very thick liquid. Where meltwater reaches the bed, "
    "the whole mass also slides, by up to several metres a day.",
    '"You never told me about the attic," she said. He put down his cup. "You never asked, and I had hoped that you would '
    'sell the house before you found the stairs."',
    "Soften two onions in butter, add 300 g of rice and stir until it shines. Pour in hot stock a ladle at a time, and "
    "after eighteen minutes beat in the cheese.",
    "The council voted by 14 to 11 on Tuesday to close the old bridge to cars. Shopkeepers fear for their trade, while "
    "the two schools on the east bank welcomed the news.",
    "A photo of a small brown dog asleep on a striped armchair beside a window, in soft morning light, with a red ball "
    "on the floor and a blurred bookcase behind it.",
    "If every prime above two is odd, then the sum of two such primes is even. Whether every even number above four is "
    "such a sum is a question that nobody has answered.",
)

Loss = Callable[[], Tensor]


class Row(NamedTuple):
    cosine: float  # on the batches that the check has not seen
    worst: float  # of them
    promoted: float = 0  # the share of the layers
    claimed: float = 0  # by the check


class Learner:
    """A network whose blocks' linear layers are frozen ones with a LoRA, and its loss on each of some batches."""

    def __init__(self, blocks: nn.Module, losses: list[Loss]) -> None:
        self.losses = losses
        self.layers: dict[str, FrozenLinear] = {}
        self._weights: list[Tensor] = []
        self._packed = cache(self._pack)  # only to save time: the layers would pack for every product
        generator = torch.Generator().manual_seed(0)
        for path, linear in list(blocks.named_modules()):
            if isinstance(linear, nn.Linear):
                weight = linear.weight.detach()
                self.layers[path] = FrozenLinear(linear, weight.detach, EXACT, None, weight)
                down = torch.randn(RANK, linear.in_features, generator=generator) / linear.in_features**0.5
                up = 1e-3 * torch.randn(linear.out_features, RANK, generator=generator)  # as after a few steps
                adapted = Adapted(self.layers[path], 1.0, spatial=False)
                adapted.matrices = tuple(matrix.to(weight.dtype).requires_grad_() for matrix in (down, up))
                self._weights += adapted.matrices
                blocks.set_submodule(path, adapted)

    def gradient(self, loss: Loss) -> Tensor:
        for path, layer in self.layers.items():
            layer.packed = self._packed(path, layer.format.storage)
        loss().backward()
        gradient = torch.cat([weight.grad.flatten() for weight in self._weights]).float()
        for weight in self._weights:
            weight.grad = None
        return gradient

    def unseen_gradients(self, name: str, exceptions: Mapping[str, str]) -> list[Tensor]:
        for path, layer in self.layers.items():
            layer.format = FORMATS[exceptions.get(path, name)]
        return [self.gradient(loss) for loss in self.losses[BATCHES:]]

    def row(self, reference: list[Tensor], name: str, *, checked: bool = False) -> Row:
        exceptions: Mapping[str, str] = {}
        claimed = 0.0
        if checked:
            gradients = [partial(self.gradient, loss) for loss in self.losses[:BATCHES]]
            weights = [layer.read_exact() for layer in self.layers.values()]
            room = room_for_exceptions([weight.shape for weight in weights], weights[0].dtype, name)
            exceptions, claimed, _ = check(self.layers, name, gradients, room, Reporter())
        pairs = zip(self.unseen_gradients(name, exceptions), reference, strict=True)
        cosines = [cosine_similarity(ours.double(), true.double(), dim=0).item() for ours, true in pairs]
        return Row(fmean(cosines), min(cosines), len(exceptions) / len(self.layers), claimed)

    def _pack(self, path: str, storage: str) -> tuple[Tensor, ...]:
        format = next(each for each in FORMATS.values() if each.storage == storage)
        return format.pack(self.layers[path].read_exact())


def load(name: str, dtype: torch.dtype, photos: list[Path], unseen: int) -> Learner:
    """Returns the model set to learn the next word, or noise at each patch of a photo."""
    count = BATCHES + unseen
    if name == SMOL:
        network = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        tokenizer = AutoTokenizer.from_pretrained(name)
        texts = [tokenizer(text, return_tensors="pt").input_ids for text in TEXTS[:count]]
        losses = [lambda ids=ids: network(ids, labels=ids, use_cache=False).loss for ids in texts]
    else:
        network = AutoModel.from_pretrained(name, dtype=dtype)
        order = torch.randperm(len(photos), generator=torch.Generator().manual_seed(0))[:count]
        losses = [partial(_noise_loss, network, _pixels(photos[index]).to(dtype), index) for index in order.tolist()]
    network.requires_grad_(False)
    blocks = next(module for module in network.modules() if isinstance(module, nn.ModuleList))
    return Learner(blocks, losses)


def _pixels(photo: Path) -> Tensor:
    with Image.open(photo) as image:
        return as_pixels(ImageOps.fit(image.convert("RGB"), (SIDE, SIDE)))


def _noise_loss(network: nn.Module, pixels: Tensor, seed: int) -> Tensor:
    """Every token has a target, as in diffusion. That is harder on int8 than a loss on one class token."""
    features = network(pixels).last_hidden_state.float()
    return mse_loss(features, torch.randn(features.shape, generator=torch.Generator().manual_seed(seed)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos", type=Path, help="a folder with ten JPEG photos or more, in it or below it")
    parser.add_argument("--models", nargs="+", default=[DINO, SMOL, VIT], choices=[DINO, SMOL, VIT])
    parser.add_argument("--precisions", nargs="+", default=list(DTYPES), choices=list(DTYPES))
    parser.add_argument("--formats", nargs="+", default=["int8", "nf4"], choices=["int8", "nf4"])
    parser.add_argument("--unseen", type=int, default=len(TEXTS) - BATCHES, help="how many batches to judge by")
    options = parser.parse_args()
    photos = sorted(options.photos.rglob("*.jpg"))
    print(
        "| Model | Computes in | Weights | Cosine | Worst batch | The check said | Layers promoted |\n"
        + "|---" * 7
        + "|"
    )
    for model in options.models:
        reference = load(model, torch.float32, photos, options.unseen).unseen_gradients(EXACT.name, {})
        for precision in options.precisions:
            learner = load(model, DTYPES[precision], photos, options.unseen)
            cases = [] if precision == "fp32" else [(EXACT.name, False)]
            cases += [(name, checked) for name in options.formats for checked in (False, True)]
            for name, checked in cases:
                row = learner.row(reference, name, checked=checked)
                of_check = f"{row.claimed:.4f} | {row.promoted:.0%}" if checked else " | "
                weights = f"{name}, checked" if checked else name
                cells = f"{model} | {precision} | {weights} | {row.cosine:.4f} | {row.worst:.4f} | {of_check}"
                print(f"| {cells} |", flush=True)


if __name__ == "__main__":
    main()
