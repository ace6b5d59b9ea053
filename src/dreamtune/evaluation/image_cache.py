"""The images in a run's evaluation folder. Each is named for all that shaped it, so none is drawn twice."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from dreamtune.data.views import View
from dreamtune.files import digest, file_digest, replacing, scratch
from dreamtune.formats.names import STATE_FILE
from dreamtune.models.source import Source
from dreamtune.progress.reporter import Reporter
from dreamtune.run.folder import EVALUATION, RunFolder
from dreamtune.run.generating import generating_with, write_samples
from dreamtune.run.selection import Selected, select
from dreamtune.sampling.sampler import Sampler
from dreamtune.settings import MemorySettings, SampleSettings
from dreamtune.settings.commands import Selection
from dreamtune.settings.evaluate import EvaluateSettings
from dreamtune.settings.shared import SamplingOptions


@dataclass(frozen=True)
class ImageCache:
    run: RunFolder
    base: Source
    settings: EvaluateSettings
    reporter: Reporter

    def generated(self, step: int, prompts: Sequence[str]) -> list[list[Path]]:
        """Each prompt's images by the checkpoint of this step. Step 0 is the base model."""
        settings, folder = self.settings, self.run.path / EVALUATION / f"step-{step:06d}"
        weights = self.base.identity(), step and file_digest(self.run.checkpoint(step) / STATE_FILE)
        manner = settings.part(SamplingOptions, count=1, seed=0).to_mapping()
        seeds = range(settings.seed, settings.seed + settings.count)
        paths = {text: [folder / f"{digest(weights, manner, text)[:12]}-{x}.png" for x in seeds] for text in prompts}
        if absent := [text for text, files in paths.items() if not all(map(Path.exists, files))]:
            wanted = SampleSettings(
                source=str(self.run.path),
                prompt=tuple(absent),
                **vars(settings.part(SamplingOptions)),
                **vars(settings.part(MemorySettings)),
            )
            relay = _Relay(self.reporter, f"step {step:,}" if step else "the base model")
            with scratch(folder.parent) as drafts:
                drawn = list(write_samples(self._selected(step), wanted, drafts, relay))
                folder.mkdir(parents=True, exist_ok=True)
                for draft, path in zip(drawn, (path for text in absent for path in paths[text]), strict=True):
                    draft.replace(path)
        return [paths[text] for text in prompts]

    def reconstructions(self, views: Sequence[View]) -> list[Path]:
        """The training images after a pass through the VAE."""
        folder, vae = self.run.path / EVALUATION / "training", self.base.digest("vae")
        paths = [folder / f"{digest(vae, view.recipe())[:12]}.png" for view in views]
        absent = [(view, path) for view, path in zip(views, paths, strict=True) if not path.exists()]
        if not absent:
            return paths
        largest = max((view.size for view, _ in absent), key=math.prod)
        with generating_with(Selected(self.base), self.settings, largest, self.reporter) as model:
            for view, path in self.reporter.track("Encoding training images", absent, len(absent)):
                with replacing(path, folder.parent) as draft:
                    Sampler(model, self.settings).reconstruct(view.render()).save(draft)
        return paths

    def _selected(self, step: int) -> Selected:
        if step:
            return select(Selection(source=str(self.run.path), checkpoint=step))
        return Selected(self.base, run=self.run)


@dataclass(frozen=True)
class _Relay(Reporter):
    """Passes on progress with the weights' name, and none of what would be said again for every checkpoint."""

    reporter: Reporter
    weights: str

    def progress(self, task: str, done: int, total: int, detail: str = "") -> None:
        self.reporter.progress(f"{task} with {self.weights}", done, total, detail)
