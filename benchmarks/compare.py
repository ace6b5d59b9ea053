"""Times dreamtune's training step beside the stock loop, on full-width models with random weights.

python -m benchmarks                    SD 1.5 LoRA at 512 px
python -m benchmarks sdxl-lora krea2    chosen cases
python -m benchmarks flow               the ten flow families: some blocks at 512 px on a CPU, all at 1024 px on a card
python -m benchmarks klein-4b --only stock ours_int8
python -m benchmarks klein-4b --only ours ours_int8 --profile
"""

import argparse
import os
import statistics
import sys
import traceback
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from tempfile import gettempdir
from typing import Any

import torch

import dreamtune
from benchmarks import contenders, flow_standins, standins, timed_models
from benchmarks.command_line import argument_parser, offline_environment, print_header, print_row
from benchmarks.lineup import CONTENDERS, choose_contenders
from benchmarks.processes import in_fresh_process, peak_memory
from benchmarks.workload import Timing, Workload
from dreamtune.errors import first_line
from dreamtune.runtime.device import Runtime
from dreamtune.runtime.memory import out_of_memory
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
    **{kind: (kind, {}) for kind in timed_models.CUTS},
    "krea2-small": ("krea2", {"resolution": 512}),
}
QUANTISED_CASES = {"sdxl-lora-small", "krea2-small", *timed_models.CUTS}  # these get the quantised contenders too
MODELS = Path(gettempdir(), "dreamtune-benchmark")
WARM_UP = 2


@dataclass
class Result:
    """A contender's figures over all rounds, or why it has none."""

    seconds: list[float] = field(default_factory=list)
    warm_up_seconds: float = 0  # they hold the compile time
    peak_gib: float = 0
    adapter_weights: int | None = None
    failure: str | None = None


def measure(name: str, workload: Workload, packages: Path | None) -> tuple[Timing, float] | str:
    """Returns the timing and the peak GiB (the card's, or the process's on a CPU), or why a contender did not run."""
    contender = CONTENDERS[name]
    if quantiser := contender.keywords.get("quantiser"):
        if packages:
            sys.path.append(str(packages))
        if not find_spec(quantiser.package):
            return f"skipped: {quantiser.package} is not installed"
    if workload.memory_gb and workload.on_cuda:
        total = torch.cuda.get_device_properties(workload.device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, workload.memory_gb * 2**30 / total), workload.device)
    try:
        timing = contender(workload)
    except Exception as error:
        if out_of_memory(error):
            return "out of memory"
        traceback.print_exc()
        return f"failed: {type(error).__name__}: {first_line(error)}"
    return timing, torch.cuda.max_memory_reserved() / 2**30 if workload.on_cuda else peak_memory()


def compare(workload: Workload, names: list[str], args: argparse.Namespace) -> dict[str, Result]:
    results = {name: Result() for name in names}
    warm_up = warm_up_steps(workload)
    for _ in range(args.rounds):  # in turn, so that a slow spell of the machine falls on all of them
        for name, result in results.items():
            if result.failure:
                continue
            try:
                outcome = in_fresh_process(measure, name, workload, args.packages)
            except BrokenProcessPool:
                outcome = "failed: its process died, perhaps for lack of system memory"
            if isinstance(outcome, str):
                result.failure = outcome
                continue
            (seconds, result.adapter_weights), result.peak_gib = outcome
            result.seconds += seconds[warm_up:]
            result.warm_up_seconds = sum(seconds[:warm_up])
    return results


def warm_up_steps(workload: Workload) -> int:
    return 1 if workload.flow_family and not workload.on_cuda else WARM_UP


def print_results(case: str, results: dict[str, Result]) -> None:
    """Prints a row for each contender. Speeds are against the first that ran."""
    first_median = None
    for name, result in results.items():
        if result.failure:
            print_row(case, name, result.failure, "", "", "", "")
            continue
        median = statistics.median(result.seconds)
        first_median = first_median or median
        print_row(
            case,
            name,
            f"{median:.3f}",
            f"{min(result.seconds):.3f} to {max(result.seconds):.3f}",
            f"{first_median / median:.2f}x",
            f"{result.peak_gib:.1f}",
            f"{result.warm_up_seconds:.1f}",
        )
    counts = {name: result.adapter_weights for name, result in results.items() if result.adapter_weights}
    if len(set(counts.values())) > 1:
        sys.exit(f"These figures are not of the same work, as the LoRAs differ in size: {counts}")


def profile(name: str, workload: Workload) -> None:
    """Prints where two steps spend their time. They run eagerly, as a graph hides which operation launched a kernel."""
    warm_up = warm_up_steps(workload)
    window = torch.profiler.schedule(wait=warm_up, warmup=1, active=2, repeat=1)
    with torch.profiler.profile(schedule=window) as profiler:

        class Stepper(dreamtune.Reporter):
            def progress(self, task: str, done: int, total: int, detail: str = "") -> None:
                if task == "Training":
                    profiler.step()

        CONTENDERS[name](workload, Stepper(), eager=True, steps=8 if workload.on_cuda else warm_up + 3)
    order = "self_device_time_total" if workload.on_cuda else "self_cpu_time_total"
    print(profiler.key_averages().table(sort_by=order, row_limit=25, max_name_column_width=60), flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = argument_parser(__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join([*CASES, "flow"]))
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, metavar="NAME", help=", ".join(CONTENDERS))
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--batch-size", type=int)
    parser.add_argument("--resolution", type=int)
    parser.add_argument("--memory-gb", type=float, help="GiB of a card's memory that each contender may use")
    parser.add_argument("--steps", type=int, help="timed steps a round (default: 5 on a CPU, 30 on a GPU)")
    parser.add_argument("--rounds", type=int, help="default: 2 on a CPU, 1 on a GPU")
    parser.add_argument("--tiny", action="store_true", help="narrow models at 64 px, to check the benchmark itself")
    parser.add_argument("--compiled", action="store_true", help="also the stock loop under torch.compile")
    parser.add_argument("--profile", action="store_true", help="profile dreamtune instead of comparing")
    parser.add_argument("--models", type=Path, default=MODELS, help="the folder that keeps the models between runs")
    parser.add_argument("--packages", type=Path, help="a folder with sdnq and torchao, which only their loops see")
    args = parser.parse_args()
    if "flow" in args.cases:
        args.cases = [*timed_models.CUTS, *(case for case in args.cases if case != "flow")]
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(unknown)}")
    if args.profile and not all(CONTENDERS[name].func is contenders.ours for name in args.only or ()):
        parser.error("--profile is only for dreamtune's own training")
    return args


def build_workload(case: str, args: argparse.Namespace) -> tuple[str, Workload]:
    """Returns the case's title and its workload. Its model is built, unless it is already there."""
    kind, changes = CASES[case]
    workload = Workload(Path(), device=args.device, precision=args.precision, memory_gb=args.memory_gb)
    notes = []
    if kind in timed_models.CUTS:
        depth: timed_models.Depth = "full" if workload.on_cuda else "shallow"
        if args.tiny:
            depth = "tiny"
        if depth != "full":
            notes.append(timed_models.CUTS[kind].share)
        model = in_fresh_process(timed_models.build, kind, args.models / f"{kind}-{depth}", depth)
        resolution = 1024 if workload.on_cuda else 512
        workload = replace(workload, flow_family=flow_standins.KINDS[kind].family, resolution=resolution)
    else:
        folder = args.models / (f"{kind}-tiny" if args.tiny else kind)
        model = in_fresh_process(standins.build, kind, folder, tiny=args.tiny)
    workload = replace(workload, model=model, steps=warm_up_steps(workload) + args.steps, **changes)
    if args.tiny:
        workload = replace(workload, resolution=64)
    if args.resolution:
        workload = replace(workload, resolution=args.resolution)
    if args.batch_size:
        workload = replace(workload, batch_size=args.batch_size)
    notes += [f"{workload.resolution} px", f"batch {workload.batch_size}"]
    if workload.memory_gb:
        notes.append(f"at most {workload.memory_gb:g} GiB" if workload.on_cuda else "only ours is capped")
    return f"{case} ({', '.join(notes)})", workload


def choose_hardware(device: str, precision: str) -> tuple[str, str, str]:
    """Returns the device, the precision and a description.

    It gets a process of its own, so that no contender inherits what dreamtune sets up for itself.
    """
    runtime = Runtime.choose(HardwareSettings(device=device, precision=precision))
    return str(runtime.device), runtime.precision, runtime.describe()


def main() -> None:
    args = parse_arguments()
    os.environ.update(offline_environment(args.models))
    args.device, args.precision, hardware = in_fresh_process(choose_hardware, args.device, args.precision)
    args.steps = args.steps or (5 if args.device == "cpu" else 30)
    args.rounds = args.rounds or (2 if args.device == "cpu" else 1)
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "diffusers", "peft"))
    print(f"{hardware}, {torch.cpu.get_capabilities().get('cpu_name')}, {args.precision}; {libraries}\n")
    if not args.profile:
        print_header(
            "Case", "Trainer", "Median s a step", "Range", "Speed against the first", "Peak GiB", "Warm-up steps, s"
        )
    failed = False
    for case in args.cases or ["sd15-lora"]:
        title, workload = build_workload(case, args)
        if args.profile:
            for name in args.only or ["ours"]:
                print(f"{title}, {name}", flush=True)
                in_fresh_process(profile, name, workload)
            continue
        names = args.only or choose_contenders(workload, quantised=case in QUANTISED_CASES, compiled=args.compiled)
        results = compare(workload, names, args)
        print_results(title, results)
        failed |= any(result.failure and name.startswith("ours") for name, result in results.items())
    if failed:
        sys.exit("dreamtune did not run in every case.")
