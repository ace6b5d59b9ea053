"""Pictures during training, always from the same noise so that they can be compared."""

from collections.abc import Sequence

from dreamtune.errors import DreamtuneError, first_line
from dreamtune.events import Reporter
from dreamtune.families.registry import Model
from dreamtune.runs import SAMPLES
from dreamtune.sampling import Picture, Prompt, Sampler
from dreamtune.settings import Resolved
from dreamtune.training.publisher import Publisher
from dreamtune.training.trackers import Tracker


class Previews:
    def __init__(self, model: Model, settings: Resolved, reporter: Reporter) -> None:
        self._model, self._settings, self._reporter = model, settings, reporter
        self._wanted = settings.each_preview()
        self._frozen = None if settings.train_text_encoder else self._encode()

    def due(self, step: int) -> bool:
        settings = self._settings
        regular = step % (settings.sample_every or settings.checkpoint_every) == 0 or step == settings.steps
        return bool(self._wanted) and (regular if step else settings.sample_first)

    def draw(self, step: int, publisher: Publisher, trackers: Sequence[Tracker]) -> None:
        """A preview that fails is not worth a run."""
        try:
            pictures: list[Picture] = []
            for wanted, prompt in zip(self._wanted, self._frozen or self._encode(), strict=True):
                pictures += Sampler(self._model, wanted).draw(prompt)
            for index, picture in enumerate(pictures):
                picture.save(self._settings.output / SAMPLES / f"step-{step:06d}-{index + 1}.png")
                publisher.preview(picture, step, index)
            for tracker in trackers:
                tracker.images(step, [picture.image for picture in pictures])
        except (DreamtuneError, OSError, RuntimeError) as error:
            self._reporter.say(f"No preview at step {step:,}: {first_line(error)}")
        self._model.release("vae")

    def _encode(self) -> list[Prompt]:
        return [Prompt.encode(self._model, wanted.prompt, wanted.negative_prompt) for wanted in self._wanted]
