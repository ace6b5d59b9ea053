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
from benchmarks.command_line import argument_parser, offline_environment, print_header, print_row
from benchmarks.contenders import Workload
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
    "sd15-drawing": ("sd15", {"method": "sampling"}),
}
MODELS = Path(gettempdir(), "dreamtune-benchmark")
WARM_UP = 2

Contender = Callable[[Workload], list[float]]


def measure(contender: Contender, workload: Workload) -> tuple[list[float], float]:
    """The seconds of each step, and the peak memory in GiB: the card's, or the process's on a CPU."""
    seconds = contender(workload)
    if workload.on_cuda:
        return seconds, torch.cuda.max_memory_reserved() / 2**30
    return seconds, peak_memory()


def choose_contenders(workload: Workload, *, compiled: bool) -> list[Contender]:
    """The contenders for a workload. The first is the stock one, to which the others are compared."""
    if workload.method == "sampling":
        return [contenders.stock_sampling, contenders.ours_sampling]
    chosen: list[Contender] = [contenders.stock, contenders.ours]
    if workload.on_cuda:
        chosen.append(contenders.ours_eager)
    if compiled:
        chosen += [contenders.stock_compiled, contenders.stock_reduce_overhead]
    return chosen


def compare(case: str, workload: Workload, rounds: int, *, compiled: bool) -> None:
    """Prints a row for each contender."""
    chosen = choose_contenders(workload, compiled=compiled)
    step_seconds: dict[Contender, list[float]] = {contender: [] for contender in chosen}
    warm_up_seconds = {}  # they hold the compile time
    peaks = {}
    for _ in range(rounds):  # in turn, so that a slow spell of the machine falls on all of them
        for contender in chosen:
            seconds, peaks[contender] = in_fresh_process(measure, contender, workload)
            step_seconds[contender] += seconds[WARM_UP:]
            warm_up_seconds[contender] = sum(seconds[:WARM_UP])
    stock_median = statistics.median(step_seconds[chosen[0]])
    for contender, seconds in step_seconds.items():
        median = statistics.median(seconds)
        print_row(
            case,
            contender.__name__,
            f"{median:.3f}",
            f"{min(seconds):.3f} to {max(seconds):.3f}",
            f"{stock_median / median:.2f}x",
            f"{peaks[contender]:.1f}",
            f"{warm_up_seconds[contender]:.1f}",
        )


def profile(workload: Workload) -> None:
    """Prints where two steps spend their time. They run eagerly, as a graph hides which operation launched a kernel."""
    window = torch.profiler.schedule(wait=2, warmup=1, active=2, repeat=1)
    with torch.profiler.profile(schedule=window) as profiler:

        class Stepper(dreamtune.Reporter):
            def progress(self, task: str, done: int, total: int, detail: str = "") -> None:
                if task == "Training":
                    profiler.step()

        contenders.ours(workload, Stepper(), eager=True, steps=8 if workload.on_cuda else 5)
    order = "self_device_time_total" if workload.on_cuda else "self_cpu_time_total"
    print(profiler.key_averages().table(sort_by=order, row_limit=25, max_name_column_width=60))


def parse_arguments() -> argparse.Namespace:
    parser = argument_parser(__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--steps", type=int, help="timed steps a round (default: 5 on a CPU, 30 on a GPU)")
    parser.add_argument("--rounds", type=int, help="default: 2 on a CPU, 1 on a GPU")
    parser.add_argument("--tiny", action="store_true", help="narrow models at 64 px, to check the benchmark itself")
    parser.add_argument("--compiled", action="store_true", help="also the stock loop under torch.compile")
    parser.add_argument("--profile", action="store_true", help="profile dreamtune instead of comparing")
    parser.add_argument("--models", type=Path, default=MODELS, help="the folder that keeps the models between runs")
    args = parser.parse_args()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(unknown)}")
    return args


def build_workload(case: str, args: argparse.Namespace, runtime: Runtime) -> Workload:
    """The case's workload. Its model is built, unless it is already there."""
    kind, changes = CASES[case]
    folder = args.models / (f"{kind}-tiny" if args.tiny else kind)
    model = in_fresh_process(standins.build, kind, folder, tiny=args.tiny)
    timed_steps = args.steps or (5 if runtime.device.type == "cpu" else 30)
    workload = Workload(model, steps=WARM_UP + timed_steps, device=str(runtime.device), precision=runtime.precision)
    workload = replace(workload, **changes)
    return replace(workload, resolution=64) if args.tiny else workload


def main() -> None:
    args = parse_arguments()
    os.environ.update(offline_environment(args.models))
    runtime = Runtime.choose(HardwareSettings(device=args.device, precision=args.precision))
    rounds = args.rounds or (2 if runtime.device.type == "cpu" else 1)
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "diffusers", "peft"))
    print(f"{runtime.describe()}, {torch.cpu.get_capabilities().get('cpu_name')}, {runtime.precision}; {libraries}\n")
    if not args.profile:
        print_header(
            "Case", "Trainer", "Median s a step", "Range", "Speed against stock", "Peak GiB", "First two steps, s"
        )
    for case in args.cases or ["sd15-lora"]:
        workload = build_workload(case, args, runtime)
        if args.profile:
            profile(workload)
        else:
            compare(case, workload, rounds, compiled=args.compiled)
