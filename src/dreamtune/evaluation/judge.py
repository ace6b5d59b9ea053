"""The scores: each a mean of cosines between vectors from DINO or CLIP. See Ruiz et al., arXiv 2208.12242."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from statistics import fmean

import torch
from PIL import Image
from torch import Tensor

from dreamtune.data.examples import in_threads
from dreamtune.data.views import View
from dreamtune.errors import DreamtuneError
from dreamtune.evaluation.encoders import Clip, Dino
from dreamtune.evaluation.prompts import ScoredPrompt
from dreamtune.evaluation.rule import TITLES
from dreamtune.hub.pretrained import load_pretrained
from dreamtune.settings.evaluate import NO_MODEL, EvaluateSettings

Reconstructions = Callable[[Sequence[View]], Sequence[Path]]
Score = Callable[[ScoredPrompt, Sequence[Path]], dict[str, float]]


class Judge:
    """Scores with whichever models can be had. `missing` says why each other score is absent."""

    def __init__(self, settings: EvaluateSettings, device: torch.device, reconstructions: Reconstructions) -> None:
        self.missing = {"diversity": "It takes a --count of 2 or more."} if settings.count < 2 else {}
        self._panel: list[Score] = []
        dino = partial(_DinoScores, device=device, reconstructions=reconstructions)
        self._enlist("--dino-model", settings.dino_model, dino, ["likeness", "dino", "diversity", "nearness"])
        self._enlist("--clip-model", settings.clip_model, partial(_ClipScores, device=device), ["clip_i", "clip_t"])

    def _enlist(self, flag: str, model: str, load: Callable[[Path], Score], scores: list[str]) -> None:
        try:
            if model == NO_MODEL:
                raise DreamtuneError(f"{flag} is {NO_MODEL}.")
            self._panel.append(load_pretrained(model, load))
        except DreamtuneError as error:
            self.missing |= dict.fromkeys(scores, str(error))

    def score(self, pictures: Mapping[ScoredPrompt, Sequence[Path]]) -> dict[str, float | None]:
        found = [score(trial, files) for score in self._panel for trial, files in pictures.items()]
        values = {name: [scores[name] for scores in found if name in scores] for name in TITLES}
        return {name: round(fmean(each), 6) if each else None for name, each in values.items()}


class _DinoScores:
    def __init__(self, folder: Path, device: torch.device, reconstructions: Reconstructions) -> None:
        self._dino = dino = Dino(folder, device)
        self._originals = _remembering(dino)
        self._reconstructed = cache(lambda views: dino.embed_images(_opened(reconstructions(views))))

    def __call__(self, trial: ScoredPrompt, files: Sequence[Path]) -> dict[str, float]:
        drawn = self._dino.embed_images(_opened(files))
        # DINO sees the blur of a VAE too, which is the same at every step and can drown what training changed.
        alike = drawn @ self._reconstructed(trial.views).T
        scores = {
            "likeness": alike.mean(),
            "dino": (drawn @ self._originals(trial.views).T).mean(),
            "nearness": alike.amax(dim=1).mean(),
        }
        if len(drawn) > 1:
            scores["diversity"] = 1 - (drawn @ drawn.T)[~torch.eye(len(drawn), dtype=torch.bool)].mean()
        return {name: value.item() for name, value in scores.items()}


class _ClipScores:
    def __init__(self, folder: Path, device: torch.device) -> None:
        self._clip = Clip(folder, device)
        self._originals = _remembering(self._clip)

    def __call__(self, trial: ScoredPrompt, files: Sequence[Path]) -> dict[str, float]:
        drawn = self._clip.embed_images(_opened(files))
        others = {"clip_i": self._originals(trial.views), "clip_t": self._clip.embed_texts([trial.meaning])}
        return {name: (drawn @ vectors.T).mean().item() for name, vectors in others.items()}


def _remembering(encoder: Dino) -> Callable[[tuple[View, ...]], Tensor]:
    return cache(lambda views: encoder.embed_images(in_threads(View.render, views)))


def _opened(files: Sequence[Path]) -> Iterator[Image.Image]:
    return in_threads(lambda file: Image.open(file).convert("RGB"), files)
