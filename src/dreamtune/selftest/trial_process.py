"""Inside a trial's process: makes the images and the model, and trains."""

import json
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from dreamtune.errors import first_line
from dreamtune.files.records import read_record, write_record
from dreamtune.miniature.drawing import CHARACTER, COLOURS, Canvas
from dreamtune.models.sd.standin import SELFTEST_OPTIONS, write_selftest_standin
from dreamtune.run.folder import METRICS_FILE
from dreamtune.runtime.device import Runtime
from dreamtune.runtime.memory import GIB
from dreamtune.selftest.frozen_trial import largest_error
from dreamtune.selftest.probes import Listener, VramProbe
from dreamtune.selftest.trials import OUTCOME_FILE, TRIAL_FILE, Outcome, Trial
from dreamtune.settings import HardwareSettings

Train = Callable[..., Path]

PROMPT = "a sks creature"
# Spelt out, so that reports from different versions can be compared.
COMMON: dict[str, Any] = {
    "prompt": PROMPT,
    "preset": "plain",
    "method": "lora",
    "optimizer": "adamw",
    "steps": 20,
    "batch_size": 1,
    "accumulate": 1,
    "crop": "center",
}
# It learns fast and at a changing rate, so that an update which is lost or frozen shows in the later steps.
MINIATURE: dict[str, Any] = {
    "model": "miniature",
    "rank": 8,
    "alpha": 8,
    "layers": "transformer",
    "train_text_encoder": True,
    "lr": 1e-3,
    "text_encoder_lr": 1e-3,
    "schedule": "linear",
}
FULL_SIZE: dict[str, Any] = {
    **SELFTEST_OPTIONS,
    "rank": 16,
    "alpha": 16,
    "layers": "attention",
    "train_text_encoder": False,
    "lr": 1e-4,
    "schedule": "constant",
    "sample_prompt": PROMPT,  # a plan's peak counts the previews
}
WORKING_ROOM = 1.25 * GIB  # beside the denoiser's weights, for a step and for the driver


def main(train: Train, path: str) -> None:
    folder = Path(path)
    outcome = run_trial(train, Trial(**read_record(folder / TRIAL_FILE)), folder)
    write_record(folder / OUTCOME_FILE, asdict(outcome))


def run_trial(train: Train, trial: Trial, folder: Path) -> Outcome:
    """Trains, and returns what came of it, with the error if it raised one."""
    outcome = Outcome()
    options = COMMON | {"device": trial.device, "precision": trial.precision, "eager": trial.eager}
    try:
        if trial.frozen:
            outcome.model = f"{trial.frozen} layers"
            outcome.difference = largest_error(trial.frozen, trial.device, trial.precision)
            return outcome
        if trial.full_size:
            runtime = Runtime.choose(HardwareSettings(device=trial.device))
            outcome.model = _write_model(folder / "model", runtime)
            options |= FULL_SIZE | {"model": str(folder / "model"), "reporter": VramProbe(outcome, runtime)}
        else:
            options |= MINIATURE | {"reporter": Listener(outcome)}
        run = train(_write_images(folder / "images"), output=folder / "run", **options)
        outcome.steps = [json.loads(line) for line in (run / METRICS_FILE).read_text().splitlines()]
    except Exception as error:  # whatever it is, it belongs in the table
        outcome.error = f"{type(error).__name__}: {first_line(error)}"
    return outcome


def _write_model(folder: Path, runtime: Runtime) -> str:
    """Writes a full-size stand-in that the card can hold, and returns its description."""
    free_bytes, _ = runtime.module.mem_get_info(runtime.device)
    max_parameters = (free_bytes - WORKING_ROOM) / runtime.dtype.itemsize
    return write_selftest_standin(folder, max_parameters)


def _write_images(folder: Path) -> Path:
    folder.mkdir()
    for background in ("blue", "white", "pink", "orange"):
        canvas = Canvas(COLOURS[background])
        CHARACTER.draw(canvas)
        canvas.image().save(folder / f"{background}.png")
    return folder
