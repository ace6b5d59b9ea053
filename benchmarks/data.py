"""Time and peak memory of `check` and of caching, as a dataset of captioned JPEGs grows.

python -m benchmarks.data 1000 10000
"""

import os
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image

import dreamtune
from benchmarks.command_line import print_header, print_row
from benchmarks.processes import in_fresh_process, peak_memory

SIZES = ((1024, 768), (768, 1024), (900, 900))


def write_photos(folder: Path, count: int, *, captions: bool = False) -> None:
    folder.mkdir()
    rng = np.random.default_rng(0)
    for number in range(count):
        coarse = Image.fromarray(rng.integers(256, size=(24, 24, 3), dtype=np.uint8))
        coarse.resize(SIZES[number % len(SIZES)], Image.Resampling.BILINEAR).save(folder / f"{number}.jpg")
        if captions:
            (folder / f"{number}.txt").write_text(f"image number {number}")


def check(folder: Path) -> tuple[float, float]:
    """The seconds and the peak GiB of `check`."""
    began = time.perf_counter()
    dreamtune.check(folder, reporter=dreamtune.Reporter())
    return time.perf_counter() - began, peak_memory()


def cache(folder: Path) -> tuple[float, float]:
    """The seconds from the first caption encoded to the first step, and the peak GiB.

    It uses the miniature model, so that the encoders' time hides nothing.
    """
    task_starts = {}

    class Timer(dreamtune.Reporter):
        def progress(self, task: str, done: int, total: int, detail: str = "") -> None:
            task_starts.setdefault(task, time.perf_counter())
            if task == "Training":
                raise dreamtune.Stopped

    try:
        dreamtune.train(
            folder,
            model="miniature",
            preset="plain",
            no_previews=True,
            epochs=1,
            output=folder.with_name("run"),
            reporter=Timer(),
        )
    except dreamtune.Stopped:
        return task_starts["Training"] - task_starts["Encoding captions"], peak_memory()
    raise AssertionError("training never began")


def main() -> None:
    print_header("Images", "Work", "Seconds", "Peak GiB")
    for count in map(int, sys.argv[1:] or (1000, 10_000)):
        with TemporaryDirectory() as scratch:
            os.environ["DREAMTUNE_CACHE"] = str(Path(scratch, "cache"))
            write_photos(Path(scratch, "photos"), count, captions=True)
            for work in (check, cache):
                seconds, peak = in_fresh_process(work, Path(scratch, "photos"))
                print_row(f"{count:,}", work.__name__, f"{seconds:.1f}", f"{peak:.2f}")


if __name__ == "__main__":
    main()
