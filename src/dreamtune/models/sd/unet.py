"""diffusers' UNet with fewer operations a step. It keeps every weight and its name, and computes the same."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from dreamtune.runtime.modules import replace_forward

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


class Attention:
    """An attention processor that takes the joined projections that a LoRA may put in place of the separate ones."""

    def __init__(self, attend: Attend) -> None:
        self._attend = attend

    def __call__(self, layer: Any, states: Tensor, encoder_hidden_states: Tensor | None, attention_mask: None) -> Any:
        context = states if encoder_hidden_states is None else encoder_hidden_states
        if hasattr(layer, "to_qkv"):
            parts = layer.to_qkv(states).chunk(3, dim=-1)
        elif hasattr(layer, "to_kv"):
            parts = layer.to_q(states), *layer.to_kv(context).chunk(2, dim=-1)
        else:
            parts = layer.to_q(states), layer.to_k(context), layer.to_v(context)
        heads = (part.unflatten(-1, (layer.heads, -1)).transpose(1, 2) for part in parts)
        return layer.to_out[0](self._attend(*heads).transpose(1, 2).flatten(2))


def blocks(unet: Any) -> list[nn.Module]:
    return [*_of_kind(unet, "ResnetBlock2D"), *_of_kind(unet, "BasicTransformerBlock"), unet]


def _of_kind(unet: Any, kind: str) -> list[Any]:
    return [module for module in unet.modules() if type(module).__name__ == kind]


def streamline(unet: Any, attend: Attend) -> None:
    unet.set_attn_processor(Attention(attend))
    resnets = _of_kind(unet, "ResnetBlock2D")
    for module in _of_kind(unet, "Transformer2DModel"):
        replace_forward(module, _transformer)
    are_usual = all(module.time_embedding_norm == "default" and module.output_scale_factor == 1 for module in resnets)
    if are_usual and unet.time_embed_act is None:
        unet.time_embed_act = resnets[0].nonlinearity  # once, instead of in each of them
        for module in resnets:
            replace_forward(module, _resnet)


def _transformer(self: Any, image: Tensor, encoder_hidden_states: Tensor, **_: object) -> tuple[Tensor]:
    """The forward pass of Transformer2DModel. In channels-last an image is already its tokens, so nothing copies."""
    pixels = _pointwise(self.proj_in, self.norm(image).permute(0, 2, 3, 1))
    tokens = pixels.flatten(1, 2)
    for block in self.transformer_blocks:
        inputs = tokens, None, encoder_hidden_states
        tokens = self._gradient_checkpointing_func(block, *inputs) if self.gradient_checkpointing else block(*inputs)
    return (_pointwise(self.proj_out, tokens.view(pixels.shape)).permute(0, 3, 1, 2) + image,)


def _pointwise(layer: Any, pixels: Tensor) -> Any:
    """Applies a linear layer or a 1 x 1 convolution to pixels (batch, height, width, channels)."""
    if type(layer) is nn.Conv2d:
        return functional.linear(pixels, layer.weight.flatten(1), layer.bias)
    return layer(pixels)


def _resnet(self: Any, image: Tensor, time: Tensor) -> Any:
    """The forward pass of ResnetBlock2D, for a time embedding that has been activated already."""
    hidden = self.conv1(self.nonlinearity(self.norm1(image)))
    hidden = hidden + self.time_emb_proj(time)[:, :, None, None]
    hidden = self.conv2(self.nonlinearity(self.norm2(hidden)))
    return hidden + (image if self.conv_shortcut is None else self.conv_shortcut(image))
