"""Quantised files, written here by their formats' rules, against the weights that they were made from."""

import json
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from dreamtune import DreamtuneError
from dreamtune.models.table import MINIATURE_FOLDER
from dreamtune.tensors.quantised import open_weights
from tests.helpers import relative_error

WEIGHT = torch.randn(6, 512, generator=torch.Generator().manual_seed(0)) * torch.logspace(-2, -1, 6)[:, None]
BIAS = torch.arange(6.0).bfloat16()
FP8 = torch.float8_e4m3fn


def marker(**entries):
    return torch.tensor(list(json.dumps(entries).encode()), dtype=torch.uint8)


def in_fp8(scale_name):
    scale = WEIGHT.abs().max() / 448
    return {"weight": (WEIGHT / scale).to(FP8), scale_name: scale}


def in_int8(weight):
    scale = weight.abs().amax(dim=1, keepdim=True) / 127
    return {"weight": (weight / scale).round().to(torch.int8), "weight_scale": scale}


def rotated(group):
    """An entry is negative for each pair of base-4 digits of its row and column that add up to 3."""
    digits = np.array([[int(digit) for digit in np.base_repr(number, 4).zfill(4)] for number in range(group)])
    signs = (-1.0) ** (digits[:, None] + digits[None] == 3).sum(axis=-1)
    return (WEIGHT.view(6, -1, group) @ torch.tensor(signs / group**0.5).float()).flatten(1)


def written(path, layer, header=None):
    tensors = {f"model.fc.{name}": tensor for name, tensor in (layer | {"bias": BIAS}).items()}
    save_file(tensors, path, header and {"_quantization_metadata": json.dumps({"layers": {"fc": header}})})
    return path


INT8 = {"format": "int8_tensorwise"}


@pytest.mark.parametrize(
    ("layer", "header", "error"),
    [
        ({"weight": WEIGHT.bfloat16()}, None, 0.003),
        ({"weight": WEIGHT.to(FP8)}, None, 0.04),
        (in_fp8("scale_weight") | {"scale_input": torch.tensor(3.0), "scaled_fp8": torch.zeros(2).to(FP8)}, None, 0.04),
        (in_fp8("weight_scale") | {"comfy_quant": marker(format="float8_e4m3fn")}, None, 0.04),
        (in_int8(WEIGHT), INT8, 0.01),
        (in_int8(rotated(256)) | {"comfy_quant": marker(**INT8, convrot=True)}, None, 0.01),
        (in_int8(rotated(64)), INT8 | {"params": {"convrot": True, "convrot_groupsize": 64}}, 0.01),
    ],
    ids=["bf16", "fp8", "old scaled fp8", "scaled fp8", "int8", "ConvRot", "ConvRot in the header"],
)
def test_comfyuis_formats_give_their_weights(tmp_path, layer, header, error):
    file = open_weights(written(tmp_path / "model.safetensors", layer, header))
    assert file.shapes == {"model.fc.weight": (6, 512), "model.fc.bias": (6,)}
    assert set(file.dtypes.values()) == {torch.bfloat16}
    assert relative_error(file.tensors()["model.fc.weight"], WEIGHT) < error
    assert torch.equal(file.tensors()["model.fc.bias"], BIAS)


@pytest.mark.parametrize(
    ("layer", "named"),
    [
        (in_int8(WEIGHT), "int8 of an unstated kind"),
        ({"weight": torch.zeros(6, 256, dtype=torch.uint8), "comfy_quant": marker(format="nvfp4")}, "nvfp4"),
        (in_fp8("weight_scale") | {"comfy_quant": marker(format="mxfp8")}, "mxfp8"),
        (in_fp8("scale_weight") | {"scale_weight": torch.ones(6, 8, 1)}, "in blocks"),
        (in_fp8("weight_scale_inv"), "in blocks"),
        (in_fp8("weight_scale") | {"pre_quant_scale": torch.ones(512)}, "AWQ"),
        ({"weight.quant_state.bitsandbytes__nf4": torch.zeros(9, dtype=torch.uint8)}, "bitsandbytes"),
        (in_int8(WEIGHT) | {"comfy_quant": marker(**INT8, convrot=True, convrot_groupsize=32)}, "groups of 32"),
        (in_int8(WEIGHT) | {"comfy_quant": torch.ones(3, dtype=torch.uint8)}, "damaged"),
    ],
)
def test_what_could_be_decoded_wrongly_is_refused(tmp_path, layer, named):
    with pytest.raises(DreamtuneError, match=named):
        open_weights(written(tmp_path / "model.safetensors", layer))


@pytest.mark.windows
@pytest.mark.parametrize(("kind", "error"), [("BF16", 0.003), ("F16", 0.001), ("Q8_0", 0.01), ("Q4_0", 0.1)])
def test_gguf_gives_its_weights_in_their_first_shapes(tmp_path, kind, error):
    path = tmp_path / "model.gguf"
    stored = gguf.GGMLQuantizationType[kind]
    writer = gguf.GGUFWriter(path, "flux")
    writer.add_array("comfy.gguf.orig_shape.conv.weight", [6, 128, 2, 2])
    for name in ("fc.weight", "conv.weight"):
        writer.add_tensor(name, gguf.quantize(WEIGHT.numpy(), stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    file = open_weights(path)
    assert file.shapes == {"fc.weight": (6, 512), "conv.weight": (6, 128, 2, 2)}
    assert file.metadata["general.architecture"] == "flux"
    assert all(relative_error(tensor, WEIGHT) < error for tensor in file.tensors().values())
    (tmp_path / "cut.gguf").write_bytes(path.read_bytes()[:-100])
    with pytest.raises(DreamtuneError, match="damaged"):
        open_weights(tmp_path / "cut.gguf").tensors()


def test_a_quantised_pipeline_folder_is_refused(train):
    model = shutil.copytree(MINIATURE_FOLDER, Path("model"))
    config = json.loads((model / "unet/config.json").read_text())
    (model / "unet/config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "sdnq"}}))
    with pytest.raises(DreamtuneError, match=r"unet of .* is quantised as sdnq"):
        train(model=model)
