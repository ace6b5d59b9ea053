"""Runs the same old command through diffusers' own script and through dreamtune, and times both from start to exit.

    python -m benchmarks.jobs EXAMPLES [JOB...] [--python OTHER_PYTHON]

EXAMPLES is the examples folder of a diffusers checkout. Its scripts need torchvision and tensorboard.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from benchmarks import standins
from benchmarks.compare import MODELS
from benchmarks.data import write_photos
from benchmarks.events import read_scalars
from benchmarks.processes import in_fresh_process

COMMON = "--instance_prompt=sks --resolution=512 --train_batch_size=1 --mixed_precision=bf16 --checkpointing_steps=9999"
PRIOR = "--with_prior_preservation --class_prompt=dog --class_data_dir=class --train_text_encoder"
# model, script, flags, and steps on a CPU and on a GPU
JOBS = {
    "lora": ("sd15", "train_dreambooth_lora.py", "", 8, 200),
    "dreambooth": ("sd21-base", "train_dreambooth.py", f"{PRIOR} --num_class_images=200", 2000, 2000),
    "dreambooth-short": ("sd21-base", "train_dreambooth.py", f"{PRIOR} --num_class_images=20", 200, 200),
}


def run(launcher: list[str], words: list[str]) -> tuple[float, float]:
    """Seconds in all, and the median step. Each run starts with an empty cache and no class images."""
    with TemporaryDirectory() as scratch:
        write_photos(Path(scratch, "photos"), 5)
        environment = os.environ | {"DREAMTUNE_CACHE": str(Path(scratch, "cache")), "HF_HUB_OFFLINE": "1"}
        environment["PYTHONPATH"] = os.pathsep.join(
            map(os.path.abspath, os.environ.get("PYTHONPATH", "").split(os.pathsep))
        )
        began = time.perf_counter()
        done = subprocess.run([*launcher, *words], cwd=scratch, env=environment, capture_output=True, text=True)
        whole = time.perf_counter() - began
        if done.returncode:
            sys.exit(done.stderr[-2000:])
        moments = [moment for moment, _ in read_scalars(Path(scratch, "out/logs"))["loss"]]
        return whole, statistics.median(later - earlier for earlier, later in pairwise(moments))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("examples", type=Path)
    parser.add_argument("jobs", nargs="*", default=["lora"], metavar="JOB", help=", ".join(JOBS))
    parser.add_argument("--python", default=sys.executable, help="runs diffusers' script")
    args = parser.parse_args()
    print("| Job | Trainer | Seconds in all | Median s a step | Speed in all | Speed a step |\n" + "|---" * 6 + "|")
    for job in args.jobs:
        kind, script, flags, *steps = JOBS[job]
        model = in_fresh_process(standins.build, kind, MODELS / kind)
        words = [str(args.examples.absolute() / "dreambooth" / script), f"--pretrained_model_name_or_path={model}"]
        words += f"{COMMON} {flags} --instance_data_dir=photos --output_dir=out".split()
        words.append(f"--max_train_steps={steps[torch.cuda.is_available()]}")
        theirs = run([args.python], words)
        for name, (whole, step) in {"script": theirs, "ours": run([sys.executable, "-m", "dreamtune"], words)}.items():
            print(f"| {job} | {name} | {whole:.0f} | {step:.3f} | {theirs[0] / whole:.2f}x | {theirs[1] / step:.2f}x |")


if __name__ == "__main__":
    main()
