"""Times musubi-tuner's own training script for Z-Image beside the stock loop and dreamtune, on the same work.

    python -m benchmarks.musubi CHECKOUT --python ITS_PYTHON [--only NAME...]

ITS_PYTHON has musubi-tuner's requirements, and tensorboardX. Its code runs as it is, but for two constants of
zimage_config.py, which are set to the stand-in's counts of blocks and refiners. It reads the stand-in's own weights.
Its caches of latents and text are written here, with random values, in place of running its two caching scripts.
"""

import json
import os
import subprocess
import sys
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors.torch import save_file

from benchmarks import compare
from benchmarks.command_line import argument_parser, print_header
from benchmarks.contenders import lora_weights
from benchmarks.events import read_scalars
from benchmarks.flow_inputs import CHAT_TOKENS
from benchmarks.workload import Workload

LAUNCHER = """
import runpy
from musubi_tuner.zimage import zimage_config
zimage_config.DEFAULT_TRANSFORMER_N_LAYERS = {n_layers}
zimage_config.DEFAULT_TRANSFORMER_N_REFINER_LAYERS = {n_refiner_layers}
runpy.run_module("musubi_tuner.zimage_train_network", run_name="__main__")
"""
FLAGS = (
    "--dataset_config=dataset.toml --sdpa --timestep_sampling=shift --discrete_flow_shift=2 --optimizer_type=AdamW "
    "--learning_rate=1e-4 --network_module=networks.lora_zimage --max_data_loader_n_workers=0 "
    "--logging_dir=logs --output_dir=out --output_name=lora"
)


def write_dataset(folder: Path, workload: Workload, text_width: int) -> None:
    """Writes one cached image, repeated so often that all steps are of one epoch."""
    size = workload.resolution
    side = size // 8
    cache = folder / "cache"
    cache.mkdir()
    latents = {f"latents_1x{side}x{side}_float32": torch.randn(16, side, side)}
    save_file(latents, cache / f"0_{size:04d}x{size:04d}_zi.safetensors")
    text = {"varlen_llm_embed_bfloat16": torch.randn(CHAT_TOKENS, text_width).bfloat16()}
    save_file(text, cache / "0_zi_te.safetensors")
    (folder / "dataset.toml").write_text(
        '[[datasets]]\nimage_directory = "."\ncache_directory = "cache"\n'
        f"resolution = {size}\nbatch_size = {workload.batch_size}\nnum_repeats = {workload.batch_size * workload.steps}"
    )


def run(python: str, checkout: Path, workload: Workload, more_flags: list[str]) -> compare.Result:
    """Returns the times between the script's logs of its loss, which leaves out its first step."""
    transformer = workload.model.absolute() / "transformer"
    config = json.loads((transformer / "config.json").read_text())
    command = [python, "-c", LAUNCHER.format(**config), *FLAGS.split(), *more_flags]
    command += [f"--dit={min(transformer.glob('*.safetensors'))}", f"--network_dim={workload.rank}"]
    command += [f"--max_train_steps={workload.steps}", f"--mixed_precision={workload.precision}"]
    environment = os.environ | {"PYTHONPATH": str(checkout.absolute() / "src"), "PYTHONDONTWRITEBYTECODE": "1"}
    if not workload.on_cuda:
        environment["CUDA_VISIBLE_DEVICES"] = ""
    with TemporaryDirectory() as scratch:
        write_dataset(Path(scratch), workload, config["cap_feat_dim"])
        process = subprocess.run(command, cwd=scratch, env=environment, capture_output=True, text=True)
        if process.returncode:
            sys.exit(process.stderr[-2000:])
        moments = [moment for moment, _ in read_scalars(Path(scratch, "logs"))["loss/current"]]
        seconds = [later - earlier for earlier, later in pairwise(moments)]
        weights = lora_weights(Path(scratch, "out", "lora.safetensors"))
    return compare.Result(seconds[compare.warm_up_steps(workload) - 1 :], adapter_weights=weights)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--python", default=sys.executable, help="runs musubi-tuner")
    parser.add_argument("--checkpointed", action="store_true", help="also with its gradient checkpointing")
    compare.add_workload_options(parser)
    parser.set_defaults(only=["stock", "ours", "ours_int8"], tiny=False, memory_gb=None, rounds=1)
    args = parser.parse_args()
    compare.settle_hardware(args)
    title, workload = compare.build_workload("z-image", args)
    results = {"musubi": run(args.python, args.checkout, workload, [])}
    if args.checkpointed:
        results["musubi_checkpointed"] = run(args.python, args.checkout, workload, ["--gradient_checkpointing"])
    results |= compare.compare(workload, args.only, args)
    print_header(*compare.COLUMNS)
    compare.print_results(title, results)


if __name__ == "__main__":
    main()
