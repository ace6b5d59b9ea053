"""What the tools' translations have in common."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from dreamtune.data.finding import find
from dreamtune.data.order import epoch_length
from dreamtune.distributed.rank import Rank
from dreamtune.dropin.flags import Flags, Given, refuse
from dreamtune.errors import DreamtuneError
from dreamtune.run.branching import branches
from dreamtune.run.folder import MARK, RunFolder
from dreamtune.run.layout import Layout
from dreamtune.settings import Concept

Options = dict[str, Any]

PRECISIONS = {"no": "fp32", "fp16": "fp16", "bf16": "bf16"}
SCHEDULES = ("constant", "constant_with_warmup", "linear", "cosine", "cosine_with_restarts", "polynomial")


@dataclass
class Job:
    """A translation in progress. `options` start as the values of the flags that map straight to a setting."""

    given: Given
    options: Options
    processes: int = 1
    cards: str = ""  # their numbers, if the tool names them
    resumed: str = ""  # the name of the saved state that it goes back to

    def one_of(self, name: str, choices: Mapping[Any, Any]) -> Any:
        value = self.given[name]
        if (key := value.casefold() if isinstance(value, str) else value) not in choices:
            refuse(f"--{name} {value}")
        return choices[key]

    @property
    def total_batch(self) -> int:
        factors = [self.options.get("batch_size", 1), self.options.get("accumulate", 1), self.processes]
        if not all(isinstance(factor, int) and factor >= 1 for factor in factors):
            raise DreamtuneError("The batch size and the accumulation must be whole numbers, and at least 1.")
        return int(math.prod(factors))

    def count(self, table: Mapping[str, Any]) -> int:
        """How many images an epoch takes from one concept."""
        with self.given.errors_in_tools_words():
            concept = self._concept(table)
        return epoch_length(self.images(table) - (concept.hold_out or 0), concept)

    def images(self, table: Mapping[str, Any]) -> int:
        with self.given.errors_in_tools_words():
            return len(find(self._concept(table), 0).entries)

    def _concept(self, table: Mapping[str, Any]) -> Concept:
        names = {declared.name for declared, _ in Concept.declarations()}
        return Concept.from_mapping({name: v for name, v in {**self.options, **table}.items() if name in names})

    def steps_per_epoch(self) -> int:
        """With prior preservation, these tools' epoch runs to the end of the longer list."""
        tables = self.options.get("concepts") or [{}]
        classes = sum(self.options["class_images"] for t in tables if (self.options | t).get("class_prompt"))
        return math.ceil(max(sum(map(self.count, tables)), classes) / self.total_batch)

    def set_schedule(self, warmup: float) -> None:
        name = self.one_of("lr_scheduler", {name: name for name in SCHEDULES})
        if name == "constant" and warmup and "lr_warmup_steps" in self.given.typed:
            self.given.notes.append("--lr_warmup_steps does nothing under constant. Use constant_with_warmup for that.")
        self.options["schedule"] = name.removesuffix("_with_warmup")
        if name != "constant":
            self.options |= {"warmup_share": warmup} if 0 < warmup < 1 else {"warmup_steps": int(warmup)}

    def set_trackers(self, names: str, folder: Path) -> None:
        wanted = [name.strip().casefold() for name in names.split(",")]
        if wanted == ["all"]:
            wanted = ["tensorboard"] + ["wandb"] * bool(find_spec("wandb"))
        for name in set(wanted) - {"tensorboard", "wandb", "none"}:
            refuse(f"the tracker {name}")
        if wanted != ["none"]:
            self.options |= {"report_to": wanted, "log_dir": folder}

    def set_resume(self, flag: str, *, foreign: bool) -> None:
        """Goes on from the newest checkpoint. `foreign`: the flag points at a state that the old tool saved."""
        run = RunFolder(self.options["output"])
        ours = run.checkpoint_steps() or RunFolder(run.output / MARK).checkpoint_steps()
        if foreign and not ours:
            _refuse_foreign_state(flag)
        self.options["resume"] = True

    def set_going_back(self, flag: str, state: Path, find_step: Callable[[], int]) -> None:
        """Goes on from the step of a saved state that the flag names."""
        if (state / "optimizer.bin").exists():
            _refuse_foreign_state(flag)
        self.set_resume(flag, foreign=True)
        # The same command means the same step, even if the name has since gone to later weights, or been pruned.
        earlier = branches(RunFolder(self.options["output"]))
        repeated = earlier and earlier[-1].resumed == state.name
        self.options.setdefault("from_checkpoint", earlier[-1].step if repeated else find_step())
        self.resumed = state.name


def _refuse_foreign_state(flag: str) -> None:
    if Rank.launched().is_main:  # the others may not see the run folder
        raise DreamtuneError(
            f"--{flag} has no dreamtune checkpoint to continue from, and the old tool's optimizer state cannot be "
            "read. Leave it out to start again; what the old tool saved is kept."
        )


@dataclass(frozen=True)
class Tool:
    name: str
    script: str
    flags: Flags
    translate: Callable[[Job], Layout]
    fixed: Options = field(default_factory=dict)
    takes_overrides: bool = False  # words of the form a.b=c
    expand: Callable[[Given], None] | None = None  # adds the values that files hold
