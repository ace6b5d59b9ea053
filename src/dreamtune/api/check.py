"""`dreamtune check`: what training would see, without a model."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dreamtune.data.dataset import refuse_broken
from dreamtune.data.examples import Skipped, in_threads
from dreamtune.data.framed import FramedDataset, read_framed
from dreamtune.data.sheets import contact_sheet
from dreamtune.data.views import View
from dreamtune.errors import DreamtuneError
from dreamtune.files import cache_root, check_writable, digest, replacing, user_path
from dreamtune.progress.console import reporting
from dreamtune.progress.reporter import Reporter
from dreamtune.progress.wording import counted, listed
from dreamtune.run.destination import refuse_inside
from dreamtune.settings import CheckSettings, Concept
from dreamtune.settings.file import gather_settings


def check(
    data: str | Path | None = None,
    *,
    config: str | Path | None = None,
    reporter: Reporter | None = None,
    **options: Any,
) -> dict[str, list[dict[str, Any]]]:
    """Reads a dataset as training would. Returns its images and what was skipped, broken files included.

    `options` are `CheckSettings`' fields. With `config`, the data and its options are those of that training file.
    """
    given = options | ({} if data is None else {"data": data})
    with reporting(Reporter() if given.get("json") else reporter) as reporter:
        settings = CheckSettings.from_mapping(given)
        concepts, seed = _concepts(settings, config, given)
        for folder in filter(None, (settings.dump, settings.sheet and settings.sheet.parent)):
            for concept in concepts:
                refuse_inside(folder, "the images", user_path(concept.data), "the data")
            check_writable(folder)
        groups = [read_framed(concept, seed, reporter) for concept in concepts]
        views = [view for group in groups for view in group.typical_views()]
        dumps = _dump(views, settings.dump, reporter) if settings.dump else [None] * len(views)
        skipped = [item for group in groups for item in group.dataset.skipped]
        report = {
            "images": [_described(view, dump) for view, dump in zip(views, dumps, strict=True)],
            "skipped": [{"path": item.name, "reason": item.reason, "broken": item.broken} for item in skipped],
        }
        for group in groups:
            _tell(group, reporter)
        if views and (settings.sheet or not settings.json):
            reporter.say(f"Contact sheet: {_write_sheet(views, settings.sheet)}")
        return report


def check_command(*data: str, **given: Any) -> None:
    """As `check`, but prints JSON if asked to, and fails if training would not start."""
    report = check(*data, **given)
    if given.get("json"):
        print(json.dumps(report, indent=1))
    refuse_broken([Skipped(item["path"], item["reason"], item["broken"]) for item in report["skipped"]])


def _concepts(settings: CheckSettings, config: str | Path | None, given: dict[str, Any]) -> tuple[list[Concept], int]:
    if not config:
        settings.part(Concept).check()
        return [settings.part(Concept)], 0
    training = gather_settings(config, {name: value for name, value in given.items() if hasattr(Concept, name)})
    return training.each_concept(), training.seed


def _described(view: View, dump: Path | None) -> dict[str, Any]:
    entry, (width, height) = view.example.entry, view.size
    caption = next(iter(entry.captions), "")
    return {"path": entry.name, "caption": caption, "width": width, "height": height, "dump": dump and str(dump)}


def _dump(views: Sequence[View], folder: Path, reporter: Reporter) -> Sequence[Path | None]:
    """The names hold a digest of the image, so they can replace nothing but an earlier copy of it."""
    paths = [folder / f"{number:05d}-{digest(view.recipe())[:10]}.png" for number, view in enumerate(views, 1)]

    def write(index: int) -> Path:
        with replacing(paths[index], durable=False) as draft:
            views[index].render().save(draft, compress_level=1)
        return paths[index]

    return list(reporter.track("Writing images", in_threads(write, range(len(views))), len(views)))


def _tell(group: FramedDataset, reporter: Reporter) -> None:
    dataset = group.dataset
    reporter.plan({"Data": group.concept.data} | group.summary(max_shapes=100))
    captions = Counter(" | ".join(example.entry.captions) for example in dataset.examples if example.entry.captions)
    if captions:
        reporter.say("Final captions:" + listed([f'{uses:,} x "{text}"' for text, uses in captions.most_common()]))
    if harmless := [str(item) for item in dataset.skipped if not item.broken]:
        reporter.say(f"Skipped {counted(len(harmless), 'file')}:{listed(harmless, most=50)}")
    for remark in [*dataset.remarks(), dataset.problem()]:
        if remark:
            reporter.say(remark)


def _write_sheet(views: Sequence[View], path: Path | None) -> Path:
    if path and path.exists():
        raise DreamtuneError(f"{path} already exists. Give the sheet a new name.")
    path = path or cache_root() / "sheets" / f"{digest(views[0].example.entry.name)[:10]}.png"
    with replacing(path) as draft:
        contact_sheet(views).save(draft, "PNG")
    return path
