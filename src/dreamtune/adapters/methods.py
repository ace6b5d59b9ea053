"""A method is a choice of the weights that learn."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from dreamtune.adapters.fresh import fresh_lora
from dreamtune.adapters.full import MasterWeights
from dreamtune.adapters.lora import apply_lora
from dreamtune.adapters.regularizers import NormLimit, draw_dropout
from dreamtune.formats.embedding import read_embedding
from dreamtune.formats.lora.layers import Lora, tensors_of, with_tensors
from dreamtune.formats.lora.reading import read_lora
from dreamtune.formats.names import embedding_beside
from dreamtune.models.memory_plan import MemoryPlan
from dreamtune.models.model import Model
from dreamtune.models.sources.loading import TEXT_MODEL, load_network
from dreamtune.settings import Resolved
from dreamtune.tensors.named import Tensors

TOKEN = "token."  # with a text encoder's name, the weight that holds a new token's vectors


@dataclass(frozen=True)
class Trainable:
    weights: dict[str, nn.Parameter]  # each named by its network and its path there
    leaves: dict[
        str, Tensor
    ]  # what autograd fills: the weights, their half-precision copies, or buffers that hold them
    refresh: Callable[[], None] = lambda: None  # lets the model see that they have changed
    constrain: Callable[[], None] = lambda: None  # follows each update
    draw: Callable[[np.random.Generator], Tensors] = lambda _: {}  # its random inputs for one image
    lora: Lora = field(default_factory=dict)  # views of the same weights

    def lora_with(self, weights: Tensors) -> Lora:
        """The adapter as it would be with these values of `weights`."""
        plain = {name.replace(TEXT_MODEL, ""): weight.detach() for name, weight in weights.items()}
        return {
            place: with_tensors(
                x, {role: plain.get(".".join([*place, role]), own) for role, own in tensors_of(x).items()}
            )
            for place, x in self.lora.items()
        }


def make_trainable(model: Model, settings: Resolved, plan: MemoryPlan) -> Trainable:
    if settings.method == "full":
        return _full(model, settings, plan)
    trainable = _adapter(model, settings) if settings.has_adapter else Trainable({}, {})
    token = _token(model, settings.token, settings) if settings.token else {}
    return replace(trainable, weights=trainable.weights | token, leaves={**trainable.leaves, **token})


def _used(model: Model, name: str) -> bool:
    """Weight decay would shrink layers that get no gradient."""
    return not name.replace(TEXT_MODEL, "").startswith(model.unused())


def _adapter(model: Model, settings: Resolved) -> Trainable:
    parts = model.source.trained_parts(settings)
    given = {place: layer for place, layer in read_lora(settings.start_from, model.source).items() if place[0] in parts}
    packs = apply_lora(model, fresh_lora(model, settings) | given, trainable=True)
    named = {f"{part}.{name}": weight for part, pack in packs.items() for name, weight in pack.weights.items()}
    lora = {(part, path.removeprefix(TEXT_MODEL)): x for part in packs for path, x in packs[part].layers.items()}
    weights = {name: weight for name, weight in named.items() if _used(model, name)}
    trainable = Trainable(weights, {part: pack.buffer for part, pack in packs.items()}, lora=lora)
    if settings.max_weight_norm:
        trainable = replace(trainable, constrain=NormLimit(lora.values(), settings.max_weight_norm))
    if settings.dropout or settings.rank_dropout or settings.module_dropout:
        trainable = replace(trainable, draw=partial(draw_dropout, packs, settings))
    return trainable


def _token(model: Model, word: str, settings: Resolved) -> dict[str, nn.Parameter]:
    """Textual inversion (Gal et al. 2022). The starting words' tokens are shared out among the vectors.

    A starting adapter's own token takes their place.
    """
    count, vectors = settings.token_vectors, {}
    for part, known in model.word_vectors(settings.token_init or word.strip("<>[]{}")).items():
        shares = [known[index % len(known) :: count] for index in range(count)]
        vectors[part] = torch.stack([share.mean(dim=0) for share in shares])
    for file in filter(None, map(embedding_beside, settings.start_from)):
        vectors |= read_embedding(file, model.source)[1]
    return {TOKEN + part: weight for part, weight in model.add_word(word, vectors, learns=True).items()}


def _full(model: Model, settings: Resolved, plan: MemoryPlan) -> Trainable:
    parts = model.source.trained_parts(settings)
    if plan.sharded:
        from dreamtune.adapters.sharded import own_slice, shard

        sharded = shard(model, parts, partial(_used, model))
        return Trainable({name: own_slice(weight) for name, weight in sharded.items()}, sharded)
    pairs = (pair for part in parts for pair in model.network(part).named_parameters(prefix=part))
    working = {name: weight.requires_grad_() for name, weight in pairs if _used(model, name)}
    if plan.bf16_weights or (model.runtime.precision == "fp32" and not plan.offload):
        return Trainable(working, dict(working))
    exact = (pair for part in parts for pair in load_network(model.source, part, torch.float32).named_parameters(part))
    masters = MasterWeights(working, dict(exact), torch.device("cpu") if plan.offload else model.runtime.device)
    return Trainable(masters.weights, dict(working), masters.refresh)
