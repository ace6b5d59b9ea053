"""Pictures during training, always from the same noise so that they can be compared."""

from dreamtune.errors import DreamtuneError, first_line
from dreamtune.events import Reporter
from dreamtune.families.registry import Model
from dreamtune.sampling import Picture, Prompt, Sampler
from dreamtune.settings import Resolved
from dreamtune.training.records import Records


class Previews:
    def __init__(self, model: Model, settings: Resolved, reporter: Reporter) -> None:
        self._model, self._settings, self._reporter = model, settings, reporter
        self._wanted = settings.each_preview()
        self._frozen = None if settings.learns_text else self._encode()

    def due(self, step: int) -> bool:
        settings = self._settings
        regular = step % (settings.sample_every or settings.checkpoint_every) == 0 or step == settings.steps
        return bool(self._wanted) and (regular if step else settings.sample_first)

    def draw(self, step: int, records: Records) -> None:
        """A preview that fails is not worth a run, unless other processes wait for this one's slices."""
        sharded = self._model.plan.sharded
        if not (sharded or self._model.runtime.team.leads):
            return
        try:
            pictures: list[Picture] = []
            for wanted, prompt in zip(self._wanted, self._frozen or self._encode(), strict=True):
                pictures += Sampler(self._model, wanted).draw(prompt)
            records.previews(step, pictures)
        except (DreamtuneError, OSError, RuntimeError) as error:
            if sharded and isinstance(error, RuntimeError):
                raise
            self._reporter.say(f"No preview at step {step:,}: {first_line(error)}")
        self._model.release("vae")

    def _encode(self) -> list[Prompt]:
        return [Prompt.encode(self._model, wanted.prompt, wanted.negative_prompt) for wanted in self._wanted]
