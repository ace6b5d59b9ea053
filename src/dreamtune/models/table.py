"""The table of families, and the ways to look one up. It needs no torch."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dreamtune.errors import DreamtuneError
from dreamtune.models.family import Family, NamedBase
from dreamtune.models.flow.rows import FLOW_FAMILIES
from dreamtune.models.sd.rows import SD1, SD2, SDXL
from dreamtune.settings import HardwareSettings

FAMILIES = {family.name: family for family in (SD1, SD2, SDXL, *FLOW_FAMILIES)}

MINIATURE_FOLDER = Path(__file__).parents[1] / "miniature" / "model"
MINIATURE = NamedBase("miniature", str(MINIATURE_FOLDER), "Miniature", "A toy to try things out, with no download", 64)
# The miniatures' folders, by their short names.
MINIATURES = {MINIATURE.short_name: MINIATURE.location, "miniature-klein": str(MINIATURE_FOLDER.with_name("klein"))}


def published_bases() -> list[NamedBase]:
    return [base for family in FAMILIES.values() for base in family.bases]


def family_of(denoiser_class: str, config: Mapping[str, Any]) -> Family:
    """Returns the last row that has this class of denoiser, and either no marks or one that its config holds."""
    fitting = []
    for family in FAMILIES.values():
        marked = any(config.get(key) == value for key, value in family.config_marks.items())
        if family.class_name(family.denoiser) == denoiser_class and (marked or not family.config_marks):
            fitting.append(family)
    return fitting[-1]


def family_titles(conjunction: str) -> str:
    """Returns them all for a message, as in "SD 1.x, SD 2.x and SDXL"."""
    *others, last = (family.title for family in FAMILIES.values())
    return f"{', '.join(others)} {conjunction} {last}"


def check_references(family: Family, flag: str, *, given: bool) -> None:
    """Refuses references for a family that does not edit."""
    if given and not family.edits:
        editors = ", ".join(other.title for other in FAMILIES.values() if other.edits)
        raise DreamtuneError(f"{flag} is not for {family.title}, which does not edit images. These do: {editors}.")


def unedited_warning(family: Family, flag: str) -> str:
    """Returns what to tell of a family that only edits and has no references. It runs without, but is not meant to."""
    return f"{family.title} is made only to edit images, and is given none. Name them with {flag}."


def check_precision(hardware: HardwareSettings, family: Family) -> None:
    if hardware.precision == "fp16" and not family.runs_in_fp16:
        raise DreamtuneError(f"--precision fp16 is not for {family.title}, which overflows in it. Leave it at auto.")


def mirror_of(hub_id: str) -> str | None:
    """Returns where a repository that was withdrawn from the Hub can still be had, or None for any other."""
    for family in FAMILIES.values():
        for withdrawn, mirror in family.mirrors.items():
            if re.fullmatch(withdrawn, hub_id):
                return re.sub(withdrawn, mirror, hub_id)
    return None


def family_named(model: str) -> Family | None:
    """Returns the family of a short name or a published Hub id, which is known without asking the Hub."""
    for family in FAMILIES.values():
        if any(model in (base.short_name, base.location) for base in family.bases):
            return family
    return None
