"""How other libraries quantise the stock loop's denoiser, each set up for speed. None of them is a dependency."""

from collections.abc import Callable
from typing import Any, NamedTuple

from benchmarks.workload import Workload
from dreamtune.runtime.device import DTYPES


class Quantiser(NamedTuple):
    package: str
    config: Callable[[Workload], Any] | None = None  # for `from_pretrained`
    convert: Callable[[Any, Workload], None] | None = None  # of a network in system memory that has its LoRA


def _nf4_config(workload: Workload) -> Any:
    from diffusers import BitsAndBytesConfig

    dtype = DTYPES[workload.precision]
    return BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)


def _int8_config(workload: Workload) -> Any:
    """A threshold of 0 leaves out the search for outliers, which is its slowest part."""
    from diffusers import BitsAndBytesConfig

    return BitsAndBytesConfig(load_in_8bit=True, llm_int8_threshold=0.0)


def _convert_with_torchao(network: Any, workload: Workload) -> None:
    """Its int8 products in both directions. The weights stay as they are, and its authors ask for torch.compile."""
    from torchao.prototype.quantized_training import Int8MixedPrecisionTrainingConfig
    from torchao.quantization import quantize_

    config = Int8MixedPrecisionTrainingConfig(module_swap=True)
    quantize_(network, config, filter_fn=lambda _, path: path.endswith(".base_layer"))


def _convert_with_sdnq(network: Any, workload: Workload) -> None:
    """Its int8 products in both directions, on int8 weights with a scale a row. It compiles its own kernels."""
    from sdnq.training import sdnq_training_post_load_quant

    sdnq_training_post_load_quant(
        network,
        weights_dtype="int8",
        group_size=-1,
        use_quantized_matmul=True,
        use_grad_ckpt=network.is_gradient_checkpointing,
        use_stochastic_rounding=False,  # it is for weights that learn
        modules_to_not_convert=["lora_A", "lora_B"],
        quantization_device=workload.device,
        return_device=workload.device,
    )


BNB_NF4 = Quantiser("bitsandbytes", config=_nf4_config)
BNB_INT8 = Quantiser("bitsandbytes", config=_int8_config)
TORCHAO_INT8 = Quantiser("torchao", convert=_convert_with_torchao)
SDNQ_INT8 = Quantiser("sdnq", convert=_convert_with_sdnq)
