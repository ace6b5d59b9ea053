"""Whether every plan that dreamtune accepts fits to the end, on a simulated card. No figure here is a measurement.

python -m benchmarks.vram [WORD...] [--free GIB...]        the words choose among the rows
"""

import argparse
import gc
import multiprocessing
import os
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import get_args

import torch

from benchmarks import flow_standins
from benchmarks.vram.life import Case, Outcome, live
from benchmarks.vram.weightless import write_judges, write_model, write_training_adapter
from dreamtune.models import table
from dreamtune.runtime.memory import GIB
from dreamtune.settings.method import PresetName

LARGER_CARDS = (6.7, 10.7, 14.5, 22.0, 29.5, 45.0, 77.0)  # the free GiB of cards of 8, 12, 16, 24, 32, 48 and 80 GB
SMALL_CARDS = LARGER_CARDS[:2]
AT_1024 = {"resolution": 1024, "distilled": False}  # or it would fetch a published training adapter
FAMILIES = {"SDXL": "sdxl", "SD 2.1": "sd21-v", "SD 1.5": "sd15"}
CLASS_IMAGES = {"class_prompt": "a photo of a dog", "class_images": 2}
CASES = {
    **{
        f"{title}, {preset}": Case(kind, {"preset": preset})
        for title, kind in FAMILIES.items()
        for preset in get_args(PresetName)
    },
    "SDXL, class images, fp16": Case("sdxl", CLASS_IMAGES, photos=2, precision="fp16"),
    "SDXL, text encoders, rank 32": Case("sdxl", {"train_text_encoder": True, "rank": 32}, photos=2),
    "SD 1.5, 30 photos at batch 4": Case("sd15", {"batch_size": 4}, photos=30),
    "SD 1.5, full, class images": Case("sd15", {"method": "full", **CLASS_IMAGES}, photos=2),
    **{
        f"{kind}, default": Case(kind, AT_1024, 2, edits=table.FAMILIES[family].only_edits, free_gib=LARGER_CARDS)
        for kind, (family, _) in flow_standins.KINDS.items()
    },
    **{
        f"{kind}, editing": Case(kind, AT_1024, 2, edits=True, free_gib=SMALL_CARDS)
        for kind, (family, _) in flow_standins.KINDS.items()
        if table.FAMILIES[family].edits and not table.FAMILIES[family].only_edits
    },
    **{
        f"{kind}, in {quantize}": Case(kind, {"quantize": quantize}, 2, free_gib=SMALL_CARDS)
        for kind, quantize in product(("sdxl", "klein-4b", "klein-9b"), ("int8", "nf4"))
    },
    **{
        f"{kind}, with a {extra}": Case(kind, AT_1024, 2, extra=extra, free_gib=SMALL_CARDS)
        for kind, extra in product(("z-image", "krea2"), ("training adapter", "preview model"))
    },
    "klein-4b, without bf16": Case("klein-4b", AT_1024, 2, precision="fp16", free_gib=SMALL_CARDS),
    "klein-4b, DoRA, class images": Case("klein-4b", {"method": "dora", **CLASS_IMAGES}, 2, free_gib=LARGER_CARDS),
}


def outcomes(free_gib: Sequence[float] | None, case: Case) -> list[Outcome]:
    """Returns the case's outcome for each amount of free memory, which are by default its own."""
    traces = {}
    with TemporaryDirectory() as folder:
        model = write_model(case.kind, Path(folder, "model"))
        judges = write_judges(Path(folder))
        if case.extra == "training adapter":
            adapter = write_training_adapter(model, Path(folder, "adapter.safetensors"))
            case = replace(case, options=case.options | {"distilled": True, "training_adapter": str(adapter)})
        if case.extra == "preview model":
            preview_model = write_model(case.kind, Path(folder, "preview"))
            case = replace(case, options=case.options | {"preview_model": str(preview_model)})
        return [live(case, model, judges, gib, traces) for gib in free_gib or case.free_gib]


def start_worker() -> None:
    """Imports the libraries and hides their objects from the garbage collector, which dreamtune calls on a card."""
    torch.set_num_threads(1)
    outcomes([0], Case("sd15"))  # imports them
    gc.freeze()
    gc.set_threshold(100_000)


def table_row(name: str, gib: float, outcome: Outcome) -> str:
    plan = outcome.plan
    if outcome.problem:
        verdict = f"**Fails:** {outcome.problem}"
    elif plan:
        verdict = "Fits"
    else:
        verdict = "Refused"
    figures = " | | | "
    if plan:
        figures = f"{plan.peak / GIB:.2f} | {outcome.reserved / GIB:.2f} | {outcome.host / GIB:.1f} | {plan.describe()}"
    return f"| {name} | {gib:g} | {verdict} | {figures} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--free", type=float, nargs="+")
    options = parser.parse_args()
    cases = {name: case for name, case in CASES.items() if all(word in name for word in options.words)}
    if not cases:
        parser.error(f"no row has all of those words: {'; '.join(CASES)}")
    print("| Run | Free GiB | Verdict | Planned GiB | Reserved GiB | RAM GiB | Plan |\n" + "|---" * 7 + "|")
    failures = 0
    workers = min(os.cpu_count() or 1, 4, len(cases))
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), start_worker) as pool:
        for name, found in zip(cases, pool.map(partial(outcomes, options.free), cases.values()), strict=True):
            for gib, outcome in zip(options.free or cases[name].free_gib, found, strict=True):
                print(table_row(name, gib, outcome), flush=True)
                if outcome.problem:
                    failures += 1
    if failures:
        sys.exit(f"{failures} accepted plans did not fit.")
