"""What follows the last step."""

from collections.abc import Iterator
from contextlib import contextmanager

from dreamtune.api.plan import Plan
from dreamtune.events import Reporter


@contextmanager
def concluding(plan: Plan, reporter: Reporter) -> Iterator[None]:
    yield
