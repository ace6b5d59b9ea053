"""Runs a CLIP text encoder layer by layer.

transformers' own forward pass inspects tensors on the host to build its mask, and runs layers that SDXL never reads.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


def text_model(encoder: Any) -> Any:
    """transformers 5 has this level only in the encoder that has a projection."""
    return getattr(encoder, "text_model", encoder)


def blocks(encoder: Any) -> list[nn.Module]:
    model, projection = text_model(encoder), getattr(encoder, "text_projection", None)
    return [model.embeddings, *model.encoder.layers, model.final_layer_norm, *filter(None, [projection])]


def hidden_states(encoder: Any, tokens: Tensor, *, skip: int = 0, recompute: bool = False) -> list[Tensor]:
    """The output of each layer but the last `skip`, before the final norm."""
    model = text_model(encoder)
    states = [model.embeddings(input_ids=tokens)]
    length = tokens.shape[1]
    causal = states[0].new_full((1, 1, length, length), float("-inf")).triu(1)
    for layer in model.encoder.layers[: len(model.encoder.layers) - skip]:
        states.append(recomputed(layer, states[-1], causal) if recompute else layer(states[-1], causal))
    return states


def recomputed(module: Any, *inputs: Any) -> Any:
    """Gradient checkpointing that can be captured: nothing inside is random, so no generator state is saved."""
    return checkpoint(module, *inputs, use_reentrant=False, preserve_rng_state=False)


def pooled(encoder: Any, last: Tensor, tokens: Tensor, end_token: int) -> Tensor:
    """The projected state at the end of the text."""
    end = (tokens == end_token).to(torch.int32).argmax(dim=1)
    state = last.gather(1, end[:, None, None].expand(-1, 1, last.shape[2])).squeeze(1)
    projected: Tensor = encoder.text_projection(text_model(encoder).final_layer_norm(state))
    return projected
