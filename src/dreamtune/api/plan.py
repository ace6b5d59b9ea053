"""Everything that can be settled, and found wrong, before a model loads."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from dreamtune.api.destination import check_inputs_are_safe
from dreamtune.data.dataset import Dataset, read_dataset, refuse_broken
from dreamtune.data.examples import Example
from dreamtune.data.schedule import epoch_length
from dreamtune.data.views import Framing
from dreamtune.errors import DreamtuneError, counted, listed
from dreamtune.events import Reporter
from dreamtune.families.locate import locate
from dreamtune.families.source import Source
from dreamtune.files import cache_root, check_writable, digest, file_digest, user_path
from dreamtune.layout import Layout
from dreamtune.settings import Concept, Resolved, Settings
from dreamtune.settings.recipes import resolve

if TYPE_CHECKING:
    from dreamtune.runtime.device import Runtime
    from dreamtune.runtime.team import Team

PATHS = ("class_dir", "metadata", "dataset_cache", "log_dir")
PATHS_OR_IDS = ("data", "vae", "tokenizer")


@dataclass(frozen=True)
class Group:
    """A concept with its images."""

    dataset: Dataset
    framing: Framing

    @property
    def concept(self) -> Concept:
        return self.framing.concept

    def rows(self, most_shapes: int = 6) -> dict[str, str]:
        concept, examples = self.concept, self.dataset.examples
        buckets = Counter(self.framing.bucket(example.size) for example in examples).most_common()
        sizes = [f"{number:,} at {width}x{height}" for (width, height), number in buckets]
        sizes[most_shapes:] = [f"and {len(sizes) - most_shapes} more shapes"] * (len(sizes) > most_shapes)
        own, prompted = self.dataset.captioned, len(examples) - self.dataset.captioned
        rest = f'"{concept.prompt}"' if concept.prompt else "without one"
        captions = [f"{own:,} of their own"] * bool(own) + [f"{prompted:,} {rest}"] * bool(prompted)
        rows = {"Images": f"{len(examples):,} ({', '.join(sizes)})", "Captions": ", ".join(captions)}
        rows["Images"] += f", {concept.repeats:g} times an epoch" * (concept.repeats != 1)
        rows["Images"] += f", weight {concept.weight:g}" * (concept.weight != 1)
        if concept.class_images:
            rows["Class"] = f'{concept.class_images:,} of "{concept.class_prompt}", weight {concept.prior_weight:g}'
        return rows


@dataclass(frozen=True)
class Plan:
    settings: Resolved
    source: Source
    groups: list[Group]
    runtime: "Runtime"
    layout: Layout
    auto_precision: bool

    def identity(self, classes: Sequence[Sequence[Example]] = ()) -> dict[str, Any]:
        """A run that differs in any of this is another run."""
        settings, groups = self.settings, self.groups
        # Class images in the cache follow from the model and the prompt, and may be made again with other rounding.
        own = [[x.digest for x in images] for g, images in zip(groups, classes, strict=False) if g.concept.class_dir]
        optional = {
            "concepts": [group.concept.shaping() for group in groups] if settings.concepts else None,
            "class_dir": own and digest(own),
            "start_from": [file_digest(path) for path in settings.start_from],
        }
        return {
            "data": digest([group.dataset.digest() for group in groups]),
            "model": self.source.identity(),
            "total_batch": settings.total_batch,
            **settings.shaping(),
            **{name: value for name, value in optional.items() if value},
        }

    def rows(self) -> dict[str, str]:
        settings, rows = self.settings, {"Model": self.source.describe()}
        for number, group in enumerate(self.groups, 1):
            rows |= {f"{label} {number}" if self.groups[1:] else label: text for label, text in group.rows().items()}
        method = f"LoRA of rank {settings.rank} on {settings.layers} layers" if settings.rank else "all weights"
        method += f" (alpha {settings.alpha:g})" if settings.alpha != settings.rank else ""
        text_lr = settings.text_encoder_lr
        rates = f"{settings.lr:g}" + (f" ({text_lr:g} for text)" if text_lr not in (None, settings.lr) else "")
        parts = ["UNet"] * (not settings.freeze_unet) + ["text encoder"] * settings.train_text_encoder
        images = sum(epoch_length(len(group.dataset.examples), group.concept) for group in self.groups)
        epochs = round(settings.steps / math.ceil(images / settings.total_batch), 1)
        return rows | {
            "Training": f"{method} of the {' and '.join(parts)}",
            "Steps": f"{settings.steps:,} ({epochs:g} epochs) of {counted(settings.total_batch, 'image')}, "
            f"learning rate {rates}",
            "Device": self.runtime.describe() + f", and {settings.processes - 1} more" * (settings.processes > 1),
            "Precision": settings.precision,
            "Output": str(self.layout.root),
        }


def make_plan(given: Settings, layout: Layout | None, reporter: Reporter, team: "Team | None" = None) -> Plan:
    given = replace(given, **_anchored(vars(given)), concepts=tuple(t | _anchored(t) for t in given.concepts))
    check_inputs_are_safe(given, layout)
    datasets = [read_dataset(concept, given.seed, reporter) for concept in given.each_concept()]
    _review(datasets, reporter)
    source = locate(given.model, given)
    for note in source.notes:
        reporter.say(note)
    # Importing torch takes seconds, so the likelier mistakes are reported first.
    from dreamtune.runtime.device import Runtime
    from dreamtune.runtime.health import eight_bit_problem, idle_card_problem

    if given.device == "auto" and (problem := idle_card_problem()):
        raise DreamtuneError(f"{problem}\nOr add --device cpu to train without the card, which is far slower.")
    runtime = Runtime.choose(given, team) if team else Runtime.choose(given)
    if given.optimizer == "adamw8bit" and (problem := eight_bit_problem(runtime.device)):
        raise DreamtuneError(problem)
    settings = resolve(
        replace(given, model=source.name, precision=runtime.precision, **_start(source, given, reporter)),
        family=source.family,
        resolution=source.size(given.resolution)[0],
        images=sum(map(epoch_length, (len(dataset.examples) for dataset in datasets), given.each_concept())),
        captioned=any(dataset.captioned for dataset in datasets),
    )
    groups = [
        Group(dataset, Framing(source.size(concept.resolution, concept.height), source.stride, concept))
        for concept, dataset in zip(settings.each_concept(), datasets, strict=True)
    ]
    for folder in filter(None, (*(group.concept.class_dir for group in groups), settings.output, cache_root())):
        check_writable(folder)
    return Plan(settings, source, groups, runtime, layout or Layout(settings.output), given.precision == "auto")


def _review(datasets: list[Dataset], reporter: Reporter) -> None:
    skipped = [item for dataset in datasets for item in dataset.skipped]
    refuse_broken(skipped)
    if unused := [str(item) for item in skipped if not item.litter]:
        reporter.say(f"Skipped {counted(len(unused), 'file')}:{listed(unused, most=5)}")
    for dataset in datasets:
        if problem := dataset.caption_problem():
            raise DreamtuneError(problem)
        for remark in dataset.remarks():
            reporter.say(remark)


def _anchored(values: dict[str, Any]) -> dict[str, Any]:
    """Absolute paths, so that the saved settings work from any folder."""
    paths = {name: user_path(values[name]) for name in (*PATHS, *PATHS_OR_IDS) if values.get(name)}
    return {name: str(path.absolute()) for name, path in paths.items() if name in PATHS or path.exists()}


def _start(source: Source, given: Settings, reporter: Reporter) -> dict[str, Any]:
    """What follows from the LoRA that the run starts from."""
    if not given.start_from:
        return {}
    from dreamtune.adapters.methods import starting_lora

    lora = starting_lora(source, given, reporter)
    if idle := {part for part, _ in lora} - set(source.trained_parts(given)):
        reporter.say(f"The starting LoRA's layers for the {min(idle)} are left out, as that is not being trained.")
    (rank, alpha), _ = Counter((layer.rank, layer.alpha) for layer in lora.values()).most_common(1)[0]
    if given.rank not in (None, rank):
        raise DreamtuneError(f"{given.start_from[0]} has rank {rank}, not {given.rank}.")
    if given.alpha not in (None, alpha):
        reporter.say(f"The starting LoRA keeps its alpha of {alpha:g}, so that it goes on at the strength it had.")
    return {"rank": rank, "alpha": alpha, "start_from": tuple(path.absolute() for path in given.start_from)}
