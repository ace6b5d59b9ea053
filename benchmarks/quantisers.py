"""How other libraries quantise the stock loop's denoiser, each set up for speed."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from benchmarks.workload import Workload
from dreamtune.runtime.device import DTYPES

IN_A_BLOCK = r"(blocks|layers|refiner|attentions)\.(\w+\.)?\d+\."
MODULATION = r"norm|_mod\b|modulation|time_emb"


class Quantiser(NamedTuple):
    package: str
    convert: Callable[[Any, Workload], None]  # of a network in system memory, before it gets its LoRA


def _linear_layers(network: nn.Module) -> dict[str, nn.Linear]:
    return {path: module for path, module in network.named_modules() if isinstance(module, nn.Linear)}


def _layers_to_quantise(network: nn.Module, workload: Workload) -> dict[str, nn.Linear]:
    """Returns the blocks' linear layers. Modulation sees one token, so only a lack of memory adds its layers."""
    layers = {path: layer for path, layer in _linear_layers(network).items() if re.search(IN_A_BLOCK, path)}
    if workload.memory_gb:
        return layers
    return {path: layer for path, layer in layers.items() if not re.search(MODULATION, path)}


def _convert_to_bnb_nf4(network: Any, workload: Workload) -> None:
    """It is given bitsandbytes' own layers, as diffusers' loader for them asks for a card."""
    from bitsandbytes.nn import Linear4bit, Params4bit

    options = {"quant_type": "nf4", "compress_statistics": False}
    for path, layer in _layers_to_quantise(network, workload).items():
        dtype = DTYPES[workload.precision]
        swapped = Linear4bit(layer.in_features, layer.out_features, compute_dtype=dtype, device="meta", **options)
        swapped.weight = Params4bit(layer.weight.data, module=swapped, **options)
        swapped.bias = layer.bias
        network.set_submodule(path, swapped.to(workload.device))  # which quantises it
    network.is_loaded_in_4bit = True  # peft chooses its kind of layer by this


def _convert_to_bnb_int8(network: Any, workload: Workload) -> None:
    """Its default threshold of 0 leaves out the search for outliers, which is its slowest part."""
    from bitsandbytes.nn import Int8Params, Linear8bitLt

    for path, layer in _layers_to_quantise(network, workload).items():
        swapped = Linear8bitLt(layer.in_features, layer.out_features, has_fp16_weights=False, device="meta")
        swapped.weight = Int8Params(layer.weight.data, requires_grad=False)
        swapped.bias = layer.bias
        network.set_submodule(path, swapped.to(workload.device))
    network.is_loaded_in_8bit = True


def _convert_to_torchao_int8(network: Any, workload: Workload) -> None:
    """Its int8 products in both directions. The weights stay as they are, and its authors ask for torch.compile."""
    from torchao.prototype.quantized_training import Int8MixedPrecisionTrainingConfig
    from torchao.quantization import quantize_

    layers = _layers_to_quantise(network, workload)
    quantize_(network, Int8MixedPrecisionTrainingConfig(module_swap=True), filter_fn=lambda _, path: path in layers)


def _convert_to_sdnq_int8(network: Any, workload: Workload) -> None:
    """Its int8 products in both directions, on int8 weights with a scale a row. It compiles its own kernels."""
    from sdnq.training import sdnq_training_post_load_quant

    others = _linear_layers(network).keys() - _layers_to_quantise(network, workload).keys()
    sdnq_training_post_load_quant(
        network,
        weights_dtype="int8",
        group_size=-1,
        use_quantized_matmul=True,
        use_grad_ckpt=network.is_gradient_checkpointing,
        use_stochastic_rounding=False,  # it is for weights that learn
        add_skip_keys=False,  # they name whole blocks, which would be most of a shallow model
        modules_to_not_convert=[f"{path}.weight" for path in others],
        quantization_device=workload.device,
        return_device=workload.device,
    )


BNB_NF4 = Quantiser("bitsandbytes", _convert_to_bnb_nf4)
BNB_INT8 = Quantiser("bitsandbytes", _convert_to_bnb_int8)
TORCHAO_INT8 = Quantiser("torchao", _convert_to_torchao_int8)
SDNQ_INT8 = Quantiser("sdnq", _convert_to_sdnq_int8)
