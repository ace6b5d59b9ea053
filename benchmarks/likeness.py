"""Whether DINO tells subjects apart: each photo is scored against its own subject's other photos, and the others'.

python -m benchmarks.likeness FOLDER        FOLDER has a subfolder of photos for each subject
"""

import argparse
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch

from dreamtune import Reporter
from dreamtune.data.framed import read_framed
from dreamtune.evaluation.encoders import Dino
from dreamtune.hub.pretrained import load_pretrained
from dreamtune.settings import Concept
from dreamtune.settings.evaluate import EvaluateSettings


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--dino-model", default=EvaluateSettings.dino_model)
    options = parser.parse_args(words)
    dino = load_pretrained(options.dino_model, partial(Dino, device=torch.device("cpu")))
    subjects = {}
    for folder in sorted(filter(Path.is_dir, options.folder.glob("[!.]*"))):
        views = read_framed(Concept(data=str(folder)), 0, Reporter()).typical_views()
        subjects[folder.name] = dino.embed_images(view.render() for view in views)
    if len(subjects) < 2 or min(map(len, subjects.values())) < 2:
        parser.error("it takes two subjects or more, each with two photos or more")
    print("| Subject | Photos ranked right | Likeness to its own | Lowest | Highest to another subject |")
    print("|---|---|---|---|---|")
    for name, photos in subjects.items():
        own = ((photos @ photos.T).sum(dim=1) - 1) / (len(photos) - 1)  # without each photo's likeness to itself
        rival = torch.stack([(photos @ subjects[other].T).mean(dim=1) for other in subjects if other != name]).amax(0)
        print(
            f"| {name} | {(own > rival).sum()} of {len(own)} | {own.mean():.3f} | {own.min():.3f} | {rival.max():.3f} |"
        )


if __name__ == "__main__":
    main()
