"""Which checkpoint `evaluate` recommends when the miniature model is trained too little, and too much.

python -m benchmarks.choice --seeds 6
"""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import dreamtune
from benchmarks.command_line import argument_parser
from dreamtune.api.demo import write_demo_images

# With this, the miniature learns the demo's character in about 100 steps.
RECIPE: dict[str, Any] = {
    "model": "miniature",
    "rank": 8,
    "layers": "transformer",
    "lr": 1e-3,
    "batch_size": 5,
    "preset": "plain",
    "no_previews": True,
}
RUNS: dict[str, dict[str, Any]] = {
    "undertrained": {"steps": 50, "checkpoint_every": 10},
    "overtrained": {"steps": 400, "checkpoint_every": 80, "lr": 3e-3},
}


def scores(kind: str, seed: int, folder: Path, **options: Any) -> dict[str, Any]:
    """Trains one of RUNS, and returns what `evaluate` makes of it. The seed decides the training and the images."""
    common: dict[str, Any] = {"device": "cpu", "precision": "fp32", "reporter": dreamtune.Reporter()}
    data = write_demo_images(folder / "images")[0].parent
    run = dreamtune.train(data, output=folder / f"{kind}-{seed}", seed=seed, **RECIPE | RUNS[kind] | common)
    return dreamtune.evaluate(run, **common | {"seed": 100 * seed, "clip_model": "none"} | options)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--seeds", type=int, default=6)
    seeds = range(parser.parse_args().seeds)
    with TemporaryDirectory() as folder:
        for kind, run in RUNS.items():
            chosen = [scores(kind, seed, Path(folder))["recommended"] for seed in seeds]
            print(f"{kind}, with checkpoints from {run['checkpoint_every']} to {run['steps']}: {chosen}", flush=True)


if __name__ == "__main__":
    main()
