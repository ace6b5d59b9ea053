"""Language models as text encoders: their chat templates, and their inner states."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn


def user_turn(tokenizer: Any, text: str, **template_options: Any) -> str:
    """Returns the text as the user's turn of a chat, followed by the opening of the answer."""
    messages = [{"role": "user", "content": text}]
    return str(tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **template_options))


def decoder_of(encoder: Any) -> Any:
    """Returns the module that holds the layers of a language model, with or without a head or a vision tower."""
    model = getattr(encoder, "model", encoder)
    return getattr(model, "language_model", model)


def trim_language_model(encoder: Any, layers: int | None = None, *, keep_vision: bool = False) -> None:
    """Takes out the head and the vision tower. With `layers`, it keeps only so many, and no final norm."""
    encoder.lm_head = None
    model = getattr(encoder, "model", encoder)
    if hasattr(model, "visual") and not keep_vision:
        model.visual = None
    if layers is not None:
        decoder = decoder_of(encoder)
        del decoder.layers[layers:]
        decoder.norm = nn.Identity()


def hidden_states(encoder: Any, **inputs: Tensor) -> Sequence[Tensor]:
    """Returns the embeddings and then each layer's output, each (batch, tokens, width). The last is normed."""
    model = getattr(encoder, "model", encoder)
    device = decoder_of(encoder).embed_tokens.weight.device
    on_device = {name: tensor.to(device) for name, tensor in inputs.items()}
    states: Sequence[Tensor] = model(**on_device, output_hidden_states=True, use_cache=False).hidden_states
    return states
