"""Whether DINO tells subjects apart: each photo is scored against its own subject's other photos, and the others'.

python -m benchmarks.likeness FOLDER        FOLDER has a subfolder of photos for each subject
"""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch

from benchmarks.command_line import argument_parser, print_header, print_row
from dreamtune import Reporter
from dreamtune.data.framed import read_framed
from dreamtune.evaluation.encoders import Dino
from dreamtune.hub.pretrained import load_pretrained
from dreamtune.settings import Concept
from dreamtune.settings.evaluate import EvaluateSettings


def main(words: Sequence[str] | None = None) -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--dino-model", default=EvaluateSettings.dino_model)
    args = parser.parse_args(words)
    dino = load_pretrained(args.dino_model, partial(Dino, device=torch.device("cpu")))
    subjects = {}
    for folder in sorted(filter(Path.is_dir, args.folder.glob("[!.]*"))):
        views = read_framed(Concept(data=str(folder)), 0, Reporter()).typical_views()
        subjects[folder.name] = dino.embed_images(view.render() for view in views)
    if len(subjects) < 2 or min(map(len, subjects.values())) < 2:
        parser.error("it takes two subjects or more, each with two photos or more")
    print_header("Subject", "Photos ranked right", "Likeness to its own", "Lowest", "Highest to another subject")
    for name, embeddings in subjects.items():
        # Each photo's mean likeness to its subject's other photos. Its likeness to itself, which is 1, is left out.
        same = ((embeddings @ embeddings.T).sum(dim=1) - 1) / (len(embeddings) - 1)
        others = [(embeddings @ subjects[other].T).mean(dim=1) for other in subjects if other != name]
        rival = torch.stack(others).amax(dim=0)
        ranked_right = f"{(same > rival).sum()} of {len(same)}"
        print_row(name, ranked_right, f"{same.mean():.3f}", f"{same.min():.3f}", f"{rival.max():.3f}")


if __name__ == "__main__":
    main()
