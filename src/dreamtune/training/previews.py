"""Pictures during training, always from the same noise so that they can be compared."""

from dreamtune.errors import DreamtuneError, first_line
from dreamtune.events import Reporter
from dreamtune.families.registry import Model
from dreamtune.runs import SAMPLES
from dreamtune.sampling import Prompt, Sampler
from dreamtune.settings import Resolved


class Previews:
    def __init__(self, model: Model, settings: Resolved, reporter: Reporter) -> None:
        self._model, self._settings, self._reporter = model, settings, reporter
        self._frozen = None if settings.train_text_encoder else self._encode()

    def due(self, step: int) -> bool:
        settings = self._settings
        every = settings.sample_every or settings.checkpoint_every
        return bool(settings.sample_prompt) and (step % every == 0 or step == settings.steps)

    def draw(self, step: int) -> None:
        """A preview that fails is not worth a run."""
        settings, sampler = self._settings, Sampler(self._model, self._settings.resolution)
        try:
            for number, prompt in enumerate(self._frozen or self._encode(), 1):
                for picture in sampler.draw(prompt, [settings.seed]):
                    picture.save(settings.output / SAMPLES / f"step-{step:06d}-{number}.png")
        except (DreamtuneError, OSError, RuntimeError) as error:
            self._reporter.say(f"No preview at step {step:,}: {first_line(error)}")
        self._model.release("vae")

    def _encode(self) -> list[Prompt]:
        return [Prompt.encode(self._model, text) for text in self._settings.sample_prompt]
