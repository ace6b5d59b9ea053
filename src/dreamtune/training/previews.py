"""Images during training, always from the same noise so that they can be compared."""

from dataclasses import replace
from statistics import fmean
from time import perf_counter

from dreamtune.errors import DreamtuneError, first_line
from dreamtune.models.model import Model
from dreamtune.progress.reporter import Reporter
from dreamtune.runtime.memory import out_of_memory
from dreamtune.sampling.sampler import GeneratedImage, Prompt, Sampler
from dreamtune.settings import Resolved
from dreamtune.training.bookkeeping import Records

MOST_SHARE = 0.1  # of a run's time, for previews that nobody asked for


def affordable(cost: float, earlier: int, step: int, steps: int) -> bool:
    """Whether a preview that takes as long as `cost` steps fits now, after `earlier` such previews."""
    allowance = MOST_SHARE / (1 - MOST_SHARE)  # for each step of training
    if step == steps:
        return (earlier + 1) * cost <= allowance * steps
    # They are spread over the run, and leave room for the one of the result.
    return earlier * cost <= allowance * step and (earlier + 2) * cost <= allowance * steps


class Previews:
    def __init__(self, model: Model, settings: Resolved, reporter: Reporter) -> None:
        self._model = model
        self._settings = settings
        self._reporter = reporter
        self._wanted = settings.each_preview() if model.plan.previews else []
        self._frozen = None if settings.learns_text else self._encode()
        self._seconds: list[float] = []  # of each time so far

    def due(self, step: int) -> bool:
        """Whether `draw` is to be called. It reads no clock, so that all processes agree."""
        settings = self._settings
        regular = step % (settings.sample_every or settings.checkpoint_every) == 0 or step == settings.steps
        return bool(self._wanted) and (regular if step else settings.sample_first)

    def generate(self, step: int, records: Records) -> None:
        """A preview that fails is not worth a run, unless other processes wait for this one's slices."""
        world = self._model.runtime.world
        sharded = self._model.plan.sharded
        wanted = world.is_main and self._fits(step, records)
        if not (world.any(wanted)[0] if sharded else wanted):
            return
        began = perf_counter()
        try:
            records.previews(step, self._generate_within_memory())
        except (DreamtuneError, OSError, RuntimeError) as error:
            if sharded and isinstance(error, RuntimeError):
                raise
            self._reporter.say(f"No preview at step {step:,}: {first_line(error)}")
        finally:
            self._model.release("vae")
        self._seconds.append(perf_counter() - began)

    def _generate_within_memory(self) -> list[GeneratedImage]:
        """If memory runs out, this preview and the later ones take the leanest way. Training keeps its plan."""
        model = self._model
        try:
            return self._generate()
        except RuntimeError as error:
            if not out_of_memory(error) or model.plan.sharded:
                raise
        model.plan = replace(model.plan, images_at_once=1, decode_in_strips=True)
        model.runtime.reclaim()
        return self._generate()

    def _generate(self) -> list[GeneratedImage]:
        pictures: list[GeneratedImage] = []
        for preview, prompt in zip(self._wanted, self._frozen or self._encode(), strict=True):
            pictures += Sampler(self._model, preview).generate(prompt)
        return pictures

    def _fits(self, step: int, records: Records) -> bool:
        """Goes by the clock, as on a card a step replays from a graph and a preview does not."""
        if self._settings.asks_for_previews:
            return True
        previewed = records.previewed()
        if step in previewed:
            return False
        if not self._seconds:
            return True  # only a preview can tell what one costs
        cost = fmean(self._seconds) / records.seconds_a_step()
        return affordable(cost, max(len(previewed), len(self._seconds)), step, self._settings.steps)

    def _encode(self) -> list[Prompt]:
        return [Prompt.encode(self._model, wanted.prompt, wanted.negative_prompt) for wanted in self._wanted]
