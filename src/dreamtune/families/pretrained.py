"""Helper models from transformers, such as those that score and caption pictures."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch

from dreamtune.errors import DreamtuneError, first_line
from dreamtune.families.repository import Repository, find
from dreamtune.files import may_be_hub_id, user_path
from dreamtune.runtime.libraries import import_quietly, quiet

T = TypeVar("T")

SMALL_FILES = (".json", ".txt", ".model", ".jinja")


def load_pretrained(name: str, load: Callable[[Path], T]) -> T:
    """Calls `load` with the model's folder. As with a base model, a whole copy in the cache needs no network."""
    if not user_path(name).is_dir() and not may_be_hub_id(name):
        raise DreamtuneError(f"There is no model {name}. Give a folder or a Hub id.")
    import_quietly("bitsandbytes")

    def read(repository: Repository) -> T:
        files = sorted(file for file in repository.files if "/" not in file)
        weights = [file for file in files if file.endswith(".safetensors")]
        weights = weights or [file for file in files if file.startswith("pytorch_model")]
        if not weights or "config.json" not in files:
            raise DreamtuneError(f"{name} is not a transformers model: it needs a config.json and weights.")
        # The weights come last, so that a copy which has them has the rest.
        paths = [repository.fetch(file) for file in [*(x for x in files if x.endswith(SMALL_FILES)), *weights]]
        try:
            with quiet():
                return load(paths[0].parent)
        except Exception as error:  # each architecture has failures of its own
            raise DreamtuneError(f"{name} cannot be loaded: {first_line(error)}") from error

    return find(name, read)


def load_weights(kind: Any, folder: Path, dtype: torch.dtype = torch.float32) -> Any:
    network, report = kind.from_pretrained(folder, dtype=dtype, output_loading_info=True, trust_remote_code=False)
    # transformers would fill these with random numbers. ViTs are published without the pooler, which goes unused.
    if missing := [name for name in report["missing_keys"] if "pooler." not in name]:
        raise DreamtuneError(f"it lacks {len(missing)} tensors, such as {min(missing)}.")
    return network.eval().requires_grad_(False)


def load_image_processor(folder: Path) -> Any:
    from transformers import AutoImageProcessor

    # Pillow's resizing even where torchvision is installed, so that results do not depend on that.
    return AutoImageProcessor.from_pretrained(folder, backend="pil", trust_remote_code=False)


def load_tokenizer(folder: Path) -> Any:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):  # what transformers makes of missing files
        raise DreamtuneError("it has no vocabulary.")
    return tokenizer
