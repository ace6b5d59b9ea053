"""Full-size models without their gigabytes: weights are never read, written or computed with."""

import json
import pickle
import shutil
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import transformers
from accelerate import init_empty_weights
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

import dreamtune.evaluation.scoring
import dreamtune.run.execution
import dreamtune.run.generating
from benchmarks import standins
from benchmarks.vram.card import Card, Trace
from dreamtune import files
from dreamtune.hub import pretrained
from dreamtune.models.sd.published import TOKENIZER
from dreamtune.models.sd.rows import SDXL
from dreamtune.models.sd.sd import StableDiffusion
from dreamtune.models.source import Source
from dreamtune.models.sources import loading
from dreamtune.models.sources.parts import FolderPart
from dreamtune.run.written import Stamp
from dreamtune.runtime.graphs import shapes
from dreamtune.tensors import named as tensor_files
from dreamtune.tensors.named import CHECKSUM, TYPE_NAMES, Tensors
from dreamtune.training.breakdown import Health
from dreamtune.training.step import Step

NO_CHECKSUM = "0" * 8


def write_model(kind: str, folder: Path) -> Path:
    """Returns a pipeline folder with the published configurations, beside the files of a tiny model's weights."""
    standins.build(kind, folder, tiny=True)
    for part, config in standins.configs(kind).items():
        if part in SDXL.networks:
            (folder / part / "config.json").write_text(json.dumps(config))
            _skeleton(part, json.dumps(config))  # imports its library, which cannot be done on the simulated card
    return folder


def write_judges(folder: Path) -> dict[str, str]:
    """Returns `evaluate`'s options for models of the size of its own, DINOv2-S and CLIP ViT-B/32."""
    dino = transformers.Dinov2Config(hidden_size=384, num_attention_heads=6, patch_size=14, image_size=518)
    judges = {"dino_model": dino, "clip_model": transformers.CLIPConfig()}
    for option, config in judges.items():
        shutil.copytree(TOKENIZER, folder / option)
        config.save_pretrained(folder / option)
        transformers.CLIPImageProcessorPil().save_pretrained(folder / option)
        (folder / option / "model.safetensors").touch()
    return {option: str(folder / option) for option in judges}


@contextmanager
def weightless(card: Card, traces: dict[Hashable, Trace]) -> Iterator[None]:
    """Within this, networks load and save without their values, and passes run through `card.run_pass`.

    `traces` may be shared by runs that differ only in their free memory.
    """
    accumulate = Step.accumulate
    predict = StableDiffusion.predict

    def traced_accumulate(step: Step, batch: Tensors) -> None:
        model = step._loss.args[0]
        key = model.plan.recomputed, model.plan.offload, model.plan.bf16_weights, shapes(batch)
        card.run_pass(key, partial(accumulate, step, batch), traces)

    def traced_predict(model: StableDiffusion, noisy: Tensor, timesteps: Tensor, conditioning: Tensors) -> Tensor:
        if card.in_pass:
            return predict(model, noisy, timesteps, conditioning)
        model.network("unet")  # loading is no part of a pass
        key = "unet" in model.before_pass, model.plan.offload, noisy.shape, conditioning["text"].shape
        card.run_pass(key, partial(predict, model, noisy, timesteps, conditioning), traces)
        return torch.empty_like(noisy, dtype=torch.float32)

    with ExitStack() as stack:
        for change in (
            *_everywhere(loading.load_network, _load_network),
            *_everywhere(tensor_files.save_tensors, _save_header),
            *_everywhere(tensor_files.checksum, _checksum),
            patch.object(FolderPart, "parameter_count", _parameter_count),
            *_everywhere(pretrained.load_weights, _load_judge),
            patch.object(Tensor, "isfinite", _isfinite),
            *_everywhere(loading.stored_weights, _stored_weights),
            patch("dreamtune.models.sd.probe.probe", return_value=None),  # it runs on the CPU
            *_everywhere(files.file_digest, str),
            patch.object(Stamp, "of", _unread_stamp),
            patch("dreamtune.api.train.check_disk_space"),
            patch.object(Health, "check_learnt"),
            patch.object(Step, "accumulate", traced_accumulate),
            patch.object(StableDiffusion, "predict", traced_predict),
        ):
            stack.enter_context(change)
        yield


def _everywhere(function: Callable[..., Any], substitute: Callable[..., Any]) -> list[Any]:
    """Returns a patch for each of dreamtune's modules that has imported the function."""
    modules = [module for name, module in sys.modules.items() if name.startswith(dreamtune.__name__)]
    name = function.__name__
    return [patch.object(module, name, substitute) for module in modules if vars(module).get(name) is function]


@cache
def _skeleton(part: str, config: str) -> tuple[bytes, int]:
    """Returns the network, pickled as that is the quickest to copy, and its number of parameters."""
    with _disable_current_modes():
        network = loading.skeleton(SDXL.networks[part], json.loads(config)).eval().requires_grad_(False)
        return pickle.dumps(network), sum(weight.numel() for weight in network.parameters())


def _parameter_count(part: FolderPart) -> int:
    return _skeleton(part.name, json.dumps(part.config))[1] if part.name in SDXL.networks else 0


def _load_network(source: Source, name: str, dtype: torch.dtype) -> Any:
    with _disable_current_modes():
        return _with_empty_weights(pickle.loads(_skeleton(name, json.dumps(source.config(name)))[0]), dtype)


def _stored_weights(source: Source, name: str, dtype: torch.dtype) -> Tensors:
    return _load_network(source, name, dtype).state_dict()


def _load_judge(kind: Any, folder: Path) -> Any:
    with _disable_current_modes():
        with init_empty_weights():
            network = kind.from_config(transformers.AutoConfig.from_pretrained(folder))
        return _with_empty_weights(network.eval(), torch.float32)


def _with_empty_weights(network: Any, dtype: torch.dtype) -> Any:
    """Gives the network uninitialised weights. Their pages are never touched, so they take no memory."""
    for module in network.modules():
        for name, weight in module.named_parameters(recurse=False):
            module._parameters[name] = torch.nn.Parameter(torch.empty(weight.shape, dtype=dtype), requires_grad=False)
    return network


def _unread_stamp(file: Path) -> Stamp:
    status = file.stat()
    return Stamp(status.st_size, status.st_mtime_ns, str(file))


def _isfinite(tensor: Tensor) -> Tensor:
    """Calls every host tensor finite, as it holds whatever was in that memory before."""
    return torch.isfinite(tensor) if tensor.is_meta else torch.tensor(True)


def _checksum(tensors: Tensors) -> str:
    for tensor in tensors.values():
        tensor.contiguous()  # the copy that the card would make on the way to the host
    return NO_CHECKSUM


def _save_header(tensors: Tensors, path: Path, metadata: Mapping[str, str] | None = None, **_: object) -> None:
    """Writes a sparse file, in which every value is zero."""
    header: dict[str, Any] = {"__metadata__": {**(metadata or {}), CHECKSUM: _checksum(tensors)}}
    end = 0
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].itemsize):
        span = [end, end + tensor.nbytes]
        header[name] = {"dtype": TYPE_NAMES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": span}
        end = span[1]
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
