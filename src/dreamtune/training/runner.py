"""Runs the step from captured graphs, once they have been shown to do what the eager step does."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from dreamtune.distributed.gradient_sync import GradientSync
from dreamtune.distributed.world import ALONE
from dreamtune.errors import first_line
from dreamtune.progress.reporter import Reporter
from dreamtune.runtime.graphs import Recorded, Recorder, shapes
from dreamtune.runtime.memory import running_out_together
from dreamtune.tensors.named import Tensors
from dreamtune.training.step import Step

Pair = tuple[Tensors, Tensors]  # two different batches of one shape

# Checking a captured update means undoing it from a copy. Past this size the copy costs more than capture
# gains: the update is then a few large kernels, launched while the backward graph is still running.
MOST_BYTES_TO_COPY = 2**30
TRIAL_RATES = (1.0, 0.25)
TRIAL_LOSS_SCALE = 2.0**8  # low enough not to overflow, as a skipped update would prove nothing
# Attention's backward pass adds in no fixed order on a GPU, so gradients differ a little between any two runs.
LOSS_TOLERANCE, NORM_TOLERANCE = 0.01, 0.05


class StepRunner:
    """Takes whole steps. Shapes without a graph run eagerly, as all do until `capture` is called."""

    def __init__(self, step: Step, reporter: Reporter, gradient_sync: GradientSync | None = None) -> None:
        self._step = step
        self._plan = step.plan
        self._reporter = reporter
        self.gradient_sync = gradient_sync or GradientSync([], ALONE)
        self.graphs: dict[object, Recorded] = {}
        self._update: Callable[[], None] = step.update

    def __call__(self, batches: Sequence[Tensors], rate_factor: float) -> None:
        unforeseen = self.graphs and any(shapes(batch) not in self.graphs for batch in batches)
        if unforeseen and not self._plan.eager_beside_graphs:
            self._give_up("a new shape of batch has come, and there is no room for it beside the graphs")
        with running_out_together(self._step.runtime.world, self._plan.sharded):
            self._accumulate(batches[:-1])
            with self.gradient_sync.last_pass():
                self._accumulate(batches[-1:], eager=self.gradient_sync.overlaps)
        self.gradient_sync.finish()
        self._step.rate_factor.fill_(rate_factor)
        self._update()

    def capture(self, pairs: Sequence[Pair], recorder: Recorder) -> None:
        """Leaves the weights and the optimizer as it found them, whatever happens."""
        step = self._step
        state = step.state()
        whole = step.optimizer.capturable and sum(tensor.nbytes for tensor in state.values()) <= MOST_BYTES_TO_COPY
        saved = {name: tensor.detach().to("cpu", copy=True) for name, tensor in state.items()} if whole else None
        loss_scale, problem = step.loss_scale.clone(), None
        try:
            with recorder.session():
                eager = [self._rehearse(pair, saved) for pair in pairs]  # doubles as the warm-up
                for example, _ in pairs:
                    self.graphs[shapes(example)] = Recorded(step.accumulate, example, recorder, step.runtime)
                if whole:
                    self._update = recorder.record(step.update)
                if not all(map(_agree, eager, (self._rehearse(pair, saved) for pair in pairs))):
                    problem = "its replay disagreed with the eager step"
        except RuntimeError as error:
            problem = first_line(error)
        if problem:
            self._give_up(problem)
        self._reset(saved)
        step.loss_scale.copy_(loss_scale)

    def drop_graphs(self) -> None:
        """Hands back their memory, and forgets the gradients of a step that was cut short."""
        self.graphs = {}
        self._update = self._step.update
        self._step.runtime.reclaim()
        self._step.clear()

    def _rehearse(self, pair: Pair, saved: Tensors | None) -> list[tuple[Tensor, float]]:
        """Takes two trial steps. Returns what they did, each figure with its tolerance."""
        step, seen = self._step, []
        self._reset(saved)
        step.loss_scale.clamp_(max=TRIAL_LOSS_SCALE)
        for batch, rate in zip(pair, TRIAL_RATES, strict=True):
            self._accumulate([batch])
            seen += [(step.loss_sum.clone(), LOSS_TOLERANCE), (step.gradient_norms(), NORM_TOLERANCE)]
            if saved:
                before = [weight.detach().clone() for weight in step.weights.values()]
                step.rate_factor.fill_(rate)
                self._update()
                moves = [torch.dist(old, new.detach()) for old, new in zip(before, step.weights.values(), strict=True)]
                seen.append((torch.stack(moves), NORM_TOLERANCE))
        return seen

    def _reset(self, saved: Tensors | None) -> None:
        self._step.clear()
        if saved:
            self._step.restore(saved)

    def _accumulate(self, batches: Sequence[Tensors], *, eager: bool = False) -> None:
        for batch in batches:
            if not eager and (graph := self.graphs.get(shapes(batch))):
                graph(batch)
            else:
                self._step.accumulate(self._step.runtime.send(batch))

    def _give_up(self, reason: str) -> None:
        self._reporter.say(f"Training without a CUDA graph, which is slower: {reason}")
        self.drop_graphs()


def _agree(eager: list[tuple[Tensor, float]], replayed: list[tuple[Tensor, float]]) -> bool:
    return all(
        torch.dist(expected, found) <= tolerance * expected.norm()
        for (expected, tolerance), (found, _) in zip(eager, replayed, strict=True)
    )
