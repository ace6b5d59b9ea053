"""Runs a CLIP text encoder layer by layer.

transformers' own forward pass inspects tensors on the host to build its mask, and runs layers that SDXL never reads.
"""

from typing import Any

import torch
from torch import Tensor, nn

from dreamtune.runtime.recomputing import recomputed


def text_model(encoder: Any) -> Any:
    """Returns the module that holds the layers. In transformers 5 that is the encoder, unless it has a projection."""
    return getattr(encoder, "text_model", encoder)


def blocks(encoder: Any) -> list[nn.Module]:
    model = text_model(encoder)
    modules = [model.embeddings, *model.encoder.layers, model.final_layer_norm]
    if hasattr(encoder, "text_projection"):
        modules.append(encoder.text_projection)
    return modules


def hidden_states(encoder: Any, tokens: Tensor, *, skip: int = 0, recompute: bool = False) -> list[Tensor]:
    """Returns the embeddings, then the output of each layer but the last `skip`, as (batch, tokens, width)."""
    model = text_model(encoder)
    states = [model.embeddings(input_ids=tokens)]
    length = tokens.shape[1]
    causal = states[0].new_full((1, 1, length, length), float("-inf")).triu(1)
    for layer in model.encoder.layers[: len(model.encoder.layers) - skip]:
        states.append(recomputed(layer, states[-1], causal) if recompute else layer(states[-1], causal))
    return states


def pooled(encoder: Any, last: Tensor, tokens: Tensor, end_token: int) -> Tensor:
    """Returns the projected state (batch, width) at the end of each text, from the last layer's output."""
    end = (tokens == end_token).to(torch.int32).argmax(dim=1)
    state = last.gather(1, end[:, None, None].expand(-1, 1, last.shape[2])).squeeze(1)
    projected: Tensor = encoder.text_projection(text_model(encoder).final_layer_norm(state))
    return projected
