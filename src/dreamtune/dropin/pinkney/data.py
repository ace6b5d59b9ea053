"""The datasets and transforms that Justin Pinkney's YAML files name, as concepts."""

from dreamtune.dropin.flags import refuse
from dreamtune.dropin.pinkney.config import Config
from dreamtune.dropin.translation import Options
from dreamtune.errors import DreamtuneError

TRAIN = "data.params.train"
SIMPLE, TRANSFORMS = "ldm.data.simple.", "torchvision.transforms."
FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic", 4: "box", 5: "hamming"}  # Pillow's numbers
CROPS = {"RandomCrop": "random", "CenterCrop": "center"}


def data_options(config: Config) -> Options:
    if config.peek(f"{TRAIN}.target") is None:
        raise DreamtuneError(f"The configuration has no {TRAIN}.target. Give its YAML file with --base.")
    target = config.expect(f"{TRAIN}.target", *(SIMPLE + name for name in DATASETS))
    options: Options = DATASETS[target.removeprefix(SIMPLE)](config)
    return options | _transforms(config)


def _hugging_face(config: Config) -> Options:
    names = {"name": "data", "image_column": "image_column", "text_column": "caption_column", "split": "dataset_split"}
    return {option: value for key, option in names.items() if (value := config.get(f"{TRAIN}.params.{key}", None, str))}


def _folder(config: Config) -> Options:
    return _images(config, config.get(f"{TRAIN}.params.root_dir", "", str), config.get(f"{TRAIN}.params.caption_file"))


def _folders(config: Config) -> Options:
    paths, tables = config.get(f"{TRAIN}.params.paths", []), config.get(f"{TRAIN}.params.caption_files")
    repeats = paths if isinstance(paths, dict) else dict.fromkeys(paths, 1)
    if tables and len(tables) != len(repeats):
        raise DreamtuneError(f"{TRAIN}.params needs as many caption_files as paths.")
    pairs = zip(repeats, tables or [None] * len(repeats), strict=True)
    return {"concepts": [_images(config, path, table) | {"repeats": repeats[path]} for path, table in pairs]}


def _images(config: Config, root: str, table: str | None) -> Options:
    kinds, caption = config.get(f"{TRAIN}.params.ext", "jpg"), config.get(f"{TRAIN}.params.default_caption", "", str)
    if table:
        return {"data": root, "metadata": table} | ({"prompt": caption} if caption else {})
    return {"data": root, "extension": kinds, "prompt": caption, "ignore_captions": True}


def _transforms(config: Config) -> Options:
    options: Options = {"crop": "center", "interpolation": "bilinear"}
    sizes, listed = set(), f"{TRAIN}.params.image_transforms"
    for index in range(len(config.peek(listed) or [])):
        known = (TRANSFORMS + name for name in ("Resize", "RandomHorizontalFlip", *CROPS))
        name = config.expect(f"{listed}.{index}.target", *known).removeprefix(TRANSFORMS)
        params = f"{listed}.{index}.params"
        if name == "RandomHorizontalFlip":
            options["flip"] = bool(config.expect(f"{params}.p", 0.5, 0))
            continue
        size = config.get(f"{params}.size")
        sizes |= set(size) if isinstance(size, list) else {size}
        if name == "Resize":
            options["interpolation"] = FILTERS[config.expect(f"{params}.interpolation", 2, *FILTERS)]
        else:
            options["crop"] = CROPS[name]
    if len(sizes) > 1:
        refuse(f"image_transforms of several sizes ({', '.join(map(str, sizes))})")
    return options | {"resolution": next(iter(sizes), None)}


DATASETS = {"hf_dataset": _hugging_face, "FolderData": _folder, "make_multi_folder_data": _folders}
