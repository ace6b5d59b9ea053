"""Runs the same old command through diffusers' own script and through dreamtune, and times both from start to exit.

    python -m benchmarks.jobs EXAMPLES [JOB...] [--python OTHER_PYTHON]

EXAMPLES is the examples folder of a diffusers checkout. Its scripts need torchvision and tensorboard.
"""

import os
import statistics
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import torch

from benchmarks import standins
from benchmarks.command_line import argument_parser, offline_environment, print_header, print_row
from benchmarks.compare import MODELS
from benchmarks.data import write_photos
from benchmarks.events import read_scalars
from benchmarks.processes import in_fresh_process

COMMON = "--instance_prompt=sks --resolution=512 --train_batch_size=1 --mixed_precision=bf16 --checkpointing_steps=9999"
PRIOR = "--with_prior_preservation --class_prompt=dog --class_data_dir=class --train_text_encoder"


class Command(NamedTuple):
    model: str
    script: str
    flags: str
    cpu_steps: int
    gpu_steps: int


class Timing(NamedTuple):
    total: float  # seconds from start to exit
    step: float  # the median step's seconds


JOBS = {
    "lora": Command("sd15", "train_dreambooth_lora.py", "", 8, 200),
    "dreambooth": Command("sd21-base", "train_dreambooth.py", f"{PRIOR} --num_class_images=200", 2000, 2000),
    "dreambooth-short": Command("sd21-base", "train_dreambooth.py", f"{PRIOR} --num_class_images=20", 200, 200),
}


def run(launcher: list[str], words: list[str]) -> Timing:
    """Times one run, which starts with an empty cache and no class images."""
    with TemporaryDirectory() as scratch:
        write_photos(Path(scratch, "photos"), 5)
        environment = offline_environment(Path(scratch))
        import_paths = os.environ.get("PYTHONPATH", "").split(os.pathsep)
        environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, import_paths))  # it runs in another folder
        began = time.perf_counter()
        process = subprocess.run([*launcher, *words], cwd=scratch, env=environment, capture_output=True, text=True)
        total = time.perf_counter() - began
        if process.returncode:
            sys.exit(process.stderr[-2000:])
        moments = [moment for moment, _ in read_scalars(Path(scratch, "out/logs"))["loss"]]
        return Timing(total, statistics.median(later - earlier for earlier, later in pairwise(moments)))


def command_words(command: Command, examples: Path) -> list[str]:
    """The script and its flags. The model is built, unless it is already there."""
    model = in_fresh_process(standins.build, command.model, MODELS / command.model)
    steps = command.gpu_steps if torch.cuda.is_available() else command.cpu_steps
    flags = f"{COMMON} {command.flags} --instance_data_dir=photos --output_dir=out --max_train_steps={steps}"
    script = examples.absolute() / "dreambooth" / command.script
    return [str(script), f"--pretrained_model_name_or_path={model}", *flags.split()]


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("examples", type=Path)
    parser.add_argument("jobs", nargs="*", default=["lora"], metavar="JOB", help=", ".join(JOBS))
    parser.add_argument("--python", default=sys.executable, help="runs diffusers' script")
    args = parser.parse_args()
    print_header("Job", "Trainer", "Seconds in all", "Median s a step", "Speed in all", "Speed a step")
    for job in args.jobs:
        words = command_words(JOBS[job], args.examples)
        script = run([args.python], words)
        ours = run([sys.executable, "-m", "dreamtune"], words)
        for name, timing in {"script": script, "ours": ours}.items():
            speeds = f"{script.total / timing.total:.2f}x", f"{script.step / timing.step:.2f}x"
            print_row(job, name, f"{timing.total:.0f}", f"{timing.step:.3f}", *speeds)


if __name__ == "__main__":
    main()
