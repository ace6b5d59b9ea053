"""Reporters that watch a trial, and fill in its outcome."""

from dreamtune.progress.reporter import Reporter
from dreamtune.runtime.device import Runtime
from dreamtune.runtime.memory import GIB
from dreamtune.selftest.trials import AnnouncedPlan, Outcome


class Listener(Reporter):
    def __init__(self, outcome: Outcome) -> None:
        self._outcome = outcome

    def say(self, message: str) -> None:
        self._outcome.said.append(message)


class VramProbe(Listener):
    """Measures the card at every event, and holds the run to its first plan.

    With VRAM to spare, the allocator keeps blocks that it no longer needs, and its peak would fail a sound plan.
    Under a cap it gives them back, as it must on a card that the plan only just fits.
    """

    def __init__(self, outcome: Outcome, runtime: Runtime) -> None:
        super().__init__(outcome)
        self._backend = runtime.module
        self._device = runtime.device
        self._free_at_first, self._total = self._backend.mem_get_info(self._device)
        self._free_at_first += self._backend.memory_reserved(self._device)
        self._run_cap: float | None = None  # the one that the run set itself, as a share of the card
        outcome.free_gib = self._free_at_first / GIB

    def say(self, message: str) -> None:
        super().say(message)
        self._measure()
        plan = AnnouncedPlan.read(message)
        if not plan:
            return
        if self._run_cap is None:
            self._run_cap = self._backend.get_per_process_memory_fraction(self._device)
            cap = min(self._run_cap, plan.limit_gib * GIB / self._total)
        else:  # the first plan has failed, and the other checks still need the run to end
            cap = self._run_cap
        self._backend.set_per_process_memory_fraction(cap, self._device)

    def progress(self, task: str, done: int, total: int, detail: str = "") -> None:
        self._measure()

    def _measure(self) -> None:
        free, _ = self._backend.mem_get_info(self._device)
        outside = self._free_at_first - free - self._backend.memory_reserved(self._device)
        self._outcome.outside_gib = max(self._outcome.outside_gib, outside / GIB)
        self._outcome.reserved_gib = self._backend.max_memory_reserved(self._device) / GIB
