"""How true a LoRA's gradient stays on pretrained transformers whose frozen weights are quantised.

    python -m benchmarks.gradients PHOTOS

Each figure is a cosine to the exact fp32 gradient, on batches of one photo or text that the check has not seen. No
diffusion model is among them: these are small enough for a CPU, and have the outliers that random weights lack.

A model learns the next word, a new label for each photo, or noise at each patch. The last is nearest to diffusion, and
hardest: on some photos the ViT's gradient turns on so little that bf16 alone sends it elsewhere.
"""

import argparse
from collections.abc import Callable, Mapping
from functools import cache, partial
from pathlib import Path
from statistics import fmean, median

import torch
from PIL import Image, ImageOps
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity, cross_entropy, mse_loss
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForImageClassification, AutoTokenizer

from dreamtune.adapters.modules import Adapted
from dreamtune.memory.weights import SPARE_SHARES
from dreamtune.progress.reporter import Reporter
from dreamtune.runtime.frozen.check import BATCHES, Verdict, check
from dreamtune.runtime.frozen.formats import EXACT, FORMATS
from dreamtune.runtime.frozen.layer import FrozenLinear
from dreamtune.runtime.frozen.ring import room_for
from dreamtune.tensors.named import as_pixels

DINO = "facebook/dinov2-small"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VIT = "google/vit-base-patch16-224"
CASES = {
    "dinov2-labels": (DINO, "labels"),
    "smollm2-words": (SMOL, "words"),
    "vit-labels": (VIT, "labels"),
    "dinov2-noise": (DINO, "noise"),
    "vit-noise": (VIT, "noise"),
}
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
RANK = 16
SIDE = 224
PARAGRAPHS = """\
The ferry left at dawn with nine passengers, a crate of lemons and a dog that belonged to nobody on board. By noon
the fog had lifted, and the island lay ahead of them.

To mend a flat tyre, first take the wheel off and lever one side of the tyre over the rim. Pull out the tube, pump a
little air into it, and listen for the hole.

Dear Ms Okafor, thank you for your letter of 3 March. I am sorry that the table arrived with a cracked leg. We will
collect it on Friday and bring you another.

A glacier moves because ice under its own weight creeps like a very thick liquid. Where meltwater reaches the bed,
the whole mass also slides, by up to several metres a day.

"You never told me about the attic," she said. He put down his cup. "You never asked, and I had hoped that you would
sell the house before you found the stairs."

Soften two onions in butter, add 300 g of rice and stir until it shines. Pour in hot stock a ladle at a time, and
after eighteen minutes beat in the cheese.

The council voted by 14 to 11 on Tuesday to close the old bridge to cars. Shopkeepers fear for their trade, while
the two schools on the east bank welcomed the news.

A photo of a small brown dog asleep on a striped armchair beside a window, in soft morning light, with a red ball on
the floor and a blurred bookcase behind it.

If every prime above two is odd, then the sum of two such primes is even. Whether every even number above four is
such a sum is a question that nobody has answered.

Our cat has learnt to open the fridge. She waits until the house is quiet, hooks one paw under the seal, and leans
back with all her weight until the light comes on.
"""
TEXTS = [" ".join(paragraph.split()) for paragraph in PARAGRAPHS.split("\n\n")]

Loss = Callable[[], Tensor]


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

    def cosines(self, reference: list[Tensor], name: str, exceptions: Mapping[str, str]) -> list[float]:
        pairs = zip(self.unseen_gradients(name, exceptions), reference, strict=True)
        return [cosine_similarity(ours.double(), true.double(), dim=0).item() for ours, true in pairs]

    def checked(self, name: str) -> Verdict:
        gradients = [partial(self.gradient, loss) for loss in self.losses[:BATCHES]]
        size = sum(room_for(self._packed(path, FORMATS[name].storage)) for path in self.layers)
        return check(self.layers, name, gradients, SPARE_SHARES[name] * size, Reporter())

    def _pack(self, path: str, storage: str) -> tuple[Tensor, ...]:
        format = next(each for each in FORMATS.values() if each.storage == storage)
        return format.pack(self.layers[path].read_exact())


def load(case: str, dtype: torch.dtype, photos: list[Path], unseen: int) -> Learner:
    """Returns the case's model with the check's batches, and then this many more."""
    name, task = CASES[case]
    count = BATCHES + unseen
    if task == "words":
        network = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        tokenizer = AutoTokenizer.from_pretrained(name)
        texts = [tokenizer(text, return_tensors="pt").input_ids for text in TEXTS[:count]]
        losses = [lambda ids=ids: network(ids, labels=ids, use_cache=False).loss for ids in texts]
    else:
        network = (AutoModel if case.startswith("dino") else AutoModelForImageClassification).from_pretrained(
            name, dtype=dtype
        )
        order = torch.randperm(len(photos), generator=torch.Generator().manual_seed(0))[:count]
        loss = _label_loss if task == "labels" else _noise_loss
        losses = [partial(loss, network, _pixels(photos[index]).to(dtype), index) for index in order.tolist()]
    network.requires_grad_(False)
    blocks = next(module for module in network.modules() if isinstance(module, nn.ModuleList))
    return Learner(blocks, losses)


def _pixels(photo: Path) -> Tensor:
    with Image.open(photo) as image:
        return as_pixels(ImageOps.fit(image.convert("RGB"), (SIDE, SIDE)))


def _label_loss(network: nn.Module, pixels: Tensor, label: int) -> Tensor:
    """DINOv2 has no classifier, so its features stand for one's scores."""
    outputs = network(pixels)
    scores = outputs.logits if "logits" in outputs else outputs.pooler_output
    return cross_entropy(scores.float(), torch.tensor([label]))


def _noise_loss(network: nn.Module, pixels: Tensor, seed: int) -> Tensor:
    features = network.base_model(pixels).last_hidden_state.float()
    return mse_loss(features, torch.randn(features.shape, generator=torch.Generator().manual_seed(seed)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos", type=Path, help="a folder with ten JPEG photos or more, in it or below it")
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=list(CASES))
    parser.add_argument("--precisions", nargs="+", default=list(DTYPES), choices=list(DTYPES))
    parser.add_argument("--formats", nargs="+", default=["int8", "nf4"], choices=["int8", "nf4"])
    parser.add_argument("--unseen", type=int, default=len(TEXTS) - BATCHES, help="how many batches to judge by")
    options = parser.parse_args()
    photos = sorted(options.photos.rglob("*.jpg"))
    print("| Case | Computes in | Weights | Mean | Median | Worst | The check said | Layers promoted |")
    print("|---" * 8 + "|")
    for case in options.cases:
        reference = load(case, torch.float32, photos, options.unseen).unseen_gradients(EXACT.name, {})
        for precision in options.precisions:
            learner = load(case, DTYPES[precision], photos, options.unseen)
            show = partial(_print_row, case, precision)
            if precision != "fp32":
                show("exact", learner.cosines(reference, EXACT.name, {}))
            for name in options.formats:
                show(name, learner.cosines(reference, name, {}))
                verdict = learner.checked(name)
                show(f"{name}, checked", learner.cosines(reference, name, verdict.exceptions), verdict)


def _print_row(case: str, precision: str, weights: str, cosines: list[float], verdict: Verdict | None = None) -> None:
    cells = [case, precision, weights, *(f"{summary(cosines):.4f}" for summary in (fmean, median, min))]
    cells += [f"{verdict.cosine:.4f}", f"{len(verdict.exceptions) / verdict.layers:.0%}"] if verdict else ["", ""]
    print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
