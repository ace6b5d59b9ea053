"""Times dreamtune's training step beside the stock loop, on full-size models with random weights.

python -m benchmarks                    SD 1.5 LoRA at 512 px
python -m benchmarks sdxl-lora          chosen cases
python -m benchmarks sd15-lora --profile
"""

import argparse
import os
import statistics
from collections.abc import Callable
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from tempfile import gettempdir
from typing import Any

import torch

import dreamtune
from benchmarks import contenders, standins
from benchmarks.contenders import Job
from benchmarks.processes import in_fresh_process, peak_memory
from dreamtune.runtime.device import Runtime
from dreamtune.settings import HardwareSettings

CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "sd15-lora": ("sd15", {}),
    "sd15-lora-batch16": ("sd15", {"batch_size": 16}),
    "sd15-lora-small": ("sd15", {"resolution": 256, "batch_size": 4}),
    "sd15-lora-accumulate": ("sd15", {"resolution": 256, "accumulate": 4}),
    "sd15-lora-text": ("sd15", {"resolution": 384, "train_text_encoder": True}),
    "sd15-lora-fp32": ("sd15", {"resolution": 256, "precision": "fp32"}),
    "sd15-lora-fp16": ("sd15", {"precision": "fp16"}),
    "sd15-full": ("sd15", {"method": "full"}),
    "sd15-full-small": ("sd15", {"method": "full", "resolution": 256}),
    "sd21-lora": ("sd21-v", {"resolution": 768}),
    "sdxl-lora": ("sdxl", {"resolution": 1024}),
    "sdxl-lora-small": ("sdxl", {"resolution": 512}),
    "sd15-drawing": ("sd15", {"method": "drawing"}),
}
MODELS = Path(gettempdir(), "dreamtune-benchmark")
WARM_UP = 2


def measure(contender: Callable[[Job], list[float]], job: Job) -> tuple[list[float], float]:
    """The seconds of each step, and the peak memory in GiB: the card's, or the process's on a CPU."""
    seconds = contender(job)
    if job.device.startswith("cuda"):
        return seconds, torch.cuda.max_memory_reserved() / 2**30
    return seconds, peak_memory()


def compare(case: str, job: Job, rounds: int, *, compiled: bool) -> None:
    entrants = [contenders.stock, contenders.ours] + [contenders.ours_eager] * job.device.startswith("cuda")
    entrants += [contenders.stock_compiled, contenders.stock_reduce_overhead] * compiled
    if job.method == "drawing":
        entrants = [contenders.stock_drawing, contenders.ours_drawing]
    seconds: dict[str, list[float]] = {entrant.__name__: [] for entrant in entrants}
    peaks, starts = {}, {}
    for _ in range(rounds):  # in turn, so that a slow spell of the machine falls on all of them
        for entrant in entrants:
            timed, peaks[entrant.__name__] = in_fresh_process(measure, entrant, job)
            seconds[entrant.__name__] += timed[WARM_UP:]
            starts[entrant.__name__] = sum(timed[:WARM_UP])  # holds the compile time
    for name, timed in seconds.items():
        median, spread = statistics.median(timed), f"{min(timed):.3f} to {max(timed):.3f}"
        ratio = statistics.median(seconds[entrants[0].__name__]) / median
        rest = f"{peaks[name]:.1f} | {starts[name]:.1f}"
        print(f"| {case} | {name} | {median:.3f} | {spread} | {ratio:.2f}x | {rest} |", flush=True)


def profile(job: Job) -> None:
    """Where two steps spend their time. Eager, as a graph hides which operation launched a kernel."""
    window = torch.profiler.schedule(wait=2, warmup=1, active=2, repeat=1)
    with torch.profiler.profile(schedule=window) as profiler:

        class Stepper(dreamtune.Reporter):
            def progress(self, task: str, done: int, total: int, detail: str = "") -> None:
                if task == "Training":
                    profiler.step()

        contenders.ours(job, Stepper(), eager=True, steps=8 if job.device.startswith("cuda") else 5)
    order = "self_device_time_total" if job.device.startswith("cuda") else "self_cpu_time_total"
    print(profiler.key_averages().table(sort_by=order, row_limit=25, max_name_column_width=60))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--steps", type=int, help="timed steps a round (default: 5 on a CPU, 30 on a GPU)")
    parser.add_argument("--rounds", type=int, help="default: 2 on a CPU, 1 on a GPU")
    parser.add_argument("--tiny", action="store_true", help="narrow models at 64 px, to check the benchmark itself")
    parser.add_argument("--compiled", action="store_true", help="also the stock loop under torch.compile")
    parser.add_argument("--profile", action="store_true", help="profile dreamtune instead of comparing")
    parser.add_argument("--models", type=Path, default=MODELS, help="kept here")
    args = parser.parse_args()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(unknown)}")
    os.environ |= {"DREAMTUNE_CACHE": str(args.models / "cache"), "HF_HUB_OFFLINE": "1"}
    runtime = Runtime.choose(HardwareSettings(device=args.device, precision=args.precision))
    on_cpu = runtime.device.type == "cpu"
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "diffusers", "peft"))
    print(f"{runtime.describe()}, {torch.cpu.get_capabilities().get('cpu_name')}, {runtime.precision}; {libraries}\n")
    if not args.profile:
        print("| Case | Trainer | Median s a step | Range | Speed against stock | Peak GiB | First two steps, s |")
        print("|---" * 7 + "|")
    for case in args.cases or ["sd15-lora"]:
        kind, changes = CASES[case]
        model = in_fresh_process(standins.build, kind, args.models / (kind + "-tiny" * args.tiny), tiny=args.tiny)
        steps = WARM_UP + (args.steps or (5 if on_cpu else 30))
        usual = Job(model, steps=steps, device=str(runtime.device), precision=runtime.precision)
        job = replace(usual, **changes | ({"resolution": 64} if args.tiny else {}))
        if args.profile:
            profile(job)
        else:
            compare(case, job, args.rounds or (2 if on_cpu else 1), compiled=args.compiled)
