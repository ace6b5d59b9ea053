"""The stand-ins of the benchmarks and tests: each kind of model with random weights, at full size or tiny.

python -m benchmarks.standins KIND FOLDER
"""

import argparse
from pathlib import Path

import torch

from benchmarks import flow_standins
from dreamtune.models.sd.published import CONFIGS, V_PREDICTION_UNET, Config
from dreamtune.models.sd.standin import network, write_standin

__all__ = ["KINDS", "build", "configs", "network"]

KINDS = {
    "sd15": ("sd1", "epsilon"),
    "sd21-base": ("sd2", "epsilon"),
    "sd21-v": ("sd2", "v_prediction"),
    "sdxl": ("sdxl", "epsilon"),
}


def configs(kind: str, *, tiny: bool = False) -> dict[str, Config]:
    """Each network's configuration, by part. A tiny model has the same blocks, but is narrow and made for 64 px."""
    family, _ = KINDS[kind]
    parts = {part: dict(config) for part, config in CONFIGS[family].items()}
    if kind == "sd21-v":
        parts["unet"] |= V_PREDICTION_UNET
    if tiny:
        _narrow(parts, family)
    return parts


def _narrow(parts: dict[str, Config], family: str) -> None:
    encoders = [config for part, config in parts.items() if part.startswith("text")]
    for encoder in encoders:
        encoder |= {"hidden_size": 16, "intermediate_size": 32, "projection_dim": 16}
        encoder |= {"num_hidden_layers": 3, "num_attention_heads": 2}
    parts["vae"] |= {"block_out_channels": [8] * 4, "norm_num_groups": 2, "layers_per_block": 1}
    unet = parts["unet"]
    levels = len(unet["block_out_channels"])
    unet |= {"block_out_channels": [16, 32, 32, 32][:levels], "norm_num_groups": 2, "attention_head_dim": 2}
    unet |= {"sample_size": 8, "cross_attention_dim": 16 * len(encoders)}
    if family == "sdxl":
        unet |= {"transformer_layers_per_block": [1, 1, 2], "addition_time_embed_dim": 8}
        unet["projection_class_embeddings_input_dim"] = 6 * 8 + 16  # six time ids, and the pooled text


def build(kind: str, folder: Path, *, tiny: bool = False) -> Path:
    """Writes a pipeline folder, unless it is already there. Only Stable Diffusion's can be tiny."""
    if (folder / "model_index.json").exists():
        return folder
    if kind in flow_standins.KINDS and not tiny:
        flow_standins.write_standin(kind, folder)
    else:
        device = "cuda" if torch.cuda.is_available() and not tiny else "cpu"
        write_standin(folder, *KINDS[kind], configs(kind, tiny=tiny), device=device)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description="Writes a full-size model with random weights.")
    parser.add_argument("kind", choices=[*KINDS, *flow_standins.KINDS])
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()
    build(options.kind, options.folder)


if __name__ == "__main__":
    main()
