"""kohya's datasets and preview prompts, as concepts and previews."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dreamtune.dropin.flags import asks_too_much, refuse
from dreamtune.dropin.kohya.flags import DATA
from dreamtune.dropin.translation import Job, Options
from dreamtune.errors import DreamtuneError
from dreamtune.files import read_json, read_text, read_toml, user_path

OWN_KEYS = (
    "image_dir",
    "num_repeats",
    "class_tokens",
    "is_reg",
    "batch_size",
    "caption_extention",
    "datasets",
    "subsets",
)
CAPTIONS = {
    "shuffle_caption": "shuffle_tags",
    "caption_prefix": "caption_prefix",
    "caption_suffix": "caption_suffix",
    "caption_dropout_rate": "caption_dropout",
    "caption_tag_dropout_rate": "tag_dropout",
}
PROMPT_OPTIONS = {
    "n": ("negative_prompt", str),
    "w": ("width", int),
    "h": ("height", int),
    "d": ("seed", int),
    "s": ("sample_steps", int),
    "l": ("scale", float),
}
PREVIEW_NAMES = {"width": "resolution", "sample_steps": "steps", "scale": "guidance"}


def concepts(job: Job) -> list[Options]:
    """Also sets the batch size, which a dataset file may give."""
    file = job.given["dataset_config"]
    subsets = list(_from_toml(user_path(file)) if file else _from_folders(job))
    if not any(not subset.get("is_reg") for subset in subsets):
        raise DreamtuneError("No training images were named. Give --train_data_dir with folders such as 10_name.")
    sizes = {subset.get("batch_size", job.options["batch_size"]) for subset in subsets}
    if len(sizes) > 1:
        refuse("a batch_size that differs between datasets")
    job.options["batch_size"] = sizes.pop()
    own, prior = ([_concept(job, s) for s in subsets if bool(s.get("is_reg")) == reg] for reg in (False, True))
    if job.given["masked_loss"] and not any("mask" in table for table in own):
        raise DreamtuneError("--masked_loss needs a conditioning_data_dir, or --alpha_mask.")
    if prior:
        # There are as many regularisation images to an epoch as training images, shared out by their repeats.
        share = sum(map(job.count, own)) / sum(map(job.count, prior))
        own += [
            table | {"repeats": table["repeats"] * share, "weight": job.given["prior_loss_weight"]} for table in prior
        ]
    return own


def _from_folders(job: Job) -> Iterator[Options]:
    for flag in ("train_data_dir", "reg_data_dir"):
        if not job.given[flag]:
            continue
        if not (root := user_path(job.given[flag])).is_dir():
            raise DreamtuneError(f"There is no folder {root.absolute()}.")
        folders = sorted(path for path in root.iterdir() if path.is_dir() and not path.name.startswith("."))
        named = {path: match for path in folders if (match := re.fullmatch(r"0*([1-9]\d*)(?:_(.*))?", path.name))}
        if skipped := [path.name for path in folders if path not in named]:
            job.given.notes.append(f"Not used, having no repeats in front of the name: {', '.join(skipped)}")
        if not named:  # the folder of images itself, which kohya reports as empty
            match = re.fullmatch(r"(?:([1-9]\d*)_)?(.*)", root.absolute().name)
            named = {root: match} if match and flag == "train_data_dir" else {}
        for path, match in named.items():
            repeats, tokens = int(match[1] or 1), match[2] if match[1] else None
            yield {
                "image_dir": str(path),
                "num_repeats": repeats,
                "class_tokens": tokens,
                "is_reg": flag == "reg_data_dir",
            }


def _from_toml(path: Path) -> Iterator[Options]:
    content = read_json(path) if path.suffix == ".json" else read_toml(path)
    try:
        layers = [
            {**content.get("general", {}), **dataset, **subset}
            for dataset in content["datasets"]
            for subset in dataset["subsets"]
        ]
    except (KeyError, TypeError, AttributeError) as error:
        raise DreamtuneError(f"{path} needs [[datasets]], each with its [[datasets.subsets]].") from error
    if stray := content.keys() - {"general", "datasets"}:
        refuse(f"{min(stray)}, at the top of {path}")
    for subset in layers:
        for key, value in subset.items():
            if key not in OWN_KEYS and (asks_too_much(DATA[key], value) if key in DATA else value):
                refuse(f"{key}, in {path}")
        if "image_dir" not in subset:
            raise DreamtuneError(f"{path} has a subset without an image_dir.")
        yield subset


def _concept(job: Job, subset: Options) -> Options:
    def value(key: str) -> Any:
        return subset[key] if key in subset else job.given[key]

    if not re.fullmatch(r"\[?(\d+(, ?\d+)?)?]?", size := str(value("resolution") or "")):
        raise DreamtuneError(f"resolution must be one number, or width,height, not {size!r}.")
    sides = [int(side) for side in re.findall(r"\d+", size)]
    crop = {(0, 0): "center", (0, 1): "random", (1, 0): "bucket", (1, 1): "random-bucket"}
    table = {
        "data": subset["image_dir"],
        "prompt": subset.get("class_tokens") or None,
        "repeats": subset.get("num_repeats", 1),
        "skip_subfolders": True,
        "caption_extension": subset.get("caption_extention") or value("caption_extension"),
        "resolution": sides[0] if sides else None,
        "height": sides[1] if len(set(sides)) > 1 else None,
        "crop": crop[bool(value("enable_bucket")), bool(value("random_crop"))],
        "flip": bool(value("flip_aug")),
        "interpolation": value("resize_interpolation"),
    }
    if value("enable_bucket"):
        names = {"bucket_min": "min_bucket_reso", "bucket_max": "max_bucket_reso", "bucket_step": "bucket_reso_steps"}
        table |= {name: value(key) for name, key in names.items()} | {"keep_small": bool(value("bucket_no_upscale"))}
        table["bucket_step"] = max(8, table["bucket_step"])  # a latent is no finer
    table |= {name: value(key) or None for key, name in CAPTIONS.items()}
    if table["shuffle_tags"] or table["tag_dropout"]:
        table["keep_tags"] = value("keep_tokens")
    if value("alpha_mask"):
        table["mask"] = "alpha"
    elif job.given["masked_loss"] and value("conditioning_data_dir"):
        table |= {"mask": "files", "mask_dir": value("conditioning_data_dir")}
    table = {name: setting for name, setting in table.items() if setting is not None}
    if (share := value("validation_split")) and not subset.get("is_reg"):
        table["hold_out"] = int(share * job.images(table))
    return table


def previews(path: Path) -> list[Options]:
    if path.suffix == ".toml":
        usual = read_toml(path).get("prompt", {})
        listed = [usual | subset for subset in usual.pop("subset", [])]
    elif path.suffix == ".json":
        listed = read_json(path)
    else:
        listed = [line.strip() for line in read_text(path).splitlines() if line.strip() and line.strip()[0] != "#"]
    tables = [_prompt_line(path, item) if isinstance(item, str) else item for item in listed]
    return [{"steps": 30} | {PREVIEW_NAMES.get(key, key): value for key, value in table.items()} for table in tables]


def _prompt_line(path: Path, line: str) -> Options:
    prompt, *options = line.split(" --")
    table: Options = {"prompt": prompt.strip()}
    for option in options:
        letter, _, text = option.partition(" ")
        if letter.casefold() != "ss":  # the sampler
            try:
                name, kind = PROMPT_OPTIONS[letter.casefold()]
                table[name] = kind(text.strip())
            except (KeyError, ValueError):
                refuse(f"the prompt option --{option}, in {path}")
    return table
