"""Full-size models without their gigabytes: weights are never read, written or computed with."""

import json
import pickle
import re
import shutil
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import cache, partial, partialmethod
from itertools import product
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import transformers
from accelerate import init_empty_weights
from safetensors.torch import save_file
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

import dreamtune.evaluation.scoring
import dreamtune.run.execution
import dreamtune.run.generating
from benchmarks import flow_standins, standins
from benchmarks.vram.card import Card, Trace
from dreamtune import files
from dreamtune.hub import pretrained
from dreamtune.memory.generation import Generation
from dreamtune.memory.planner import Planner
from dreamtune.models import frozen_weights
from dreamtune.models.flow.model import FlowModel
from dreamtune.models.flow.outline import Outline
from dreamtune.models.memory_plan import MemoryPlan, Storage
from dreamtune.models.model import Model
from dreamtune.models.sd.published import TOKENIZER
from dreamtune.models.sd.rows import SDXL
from dreamtune.models.sd.sd import StableDiffusion
from dreamtune.models.source import Source
from dreamtune.models.sources import loading
from dreamtune.models.sources.locate import locate
from dreamtune.run.written import Stamp
from dreamtune.runtime.frozen import formats
from dreamtune.runtime.frozen.check import Gradient, Verdict
from dreamtune.runtime.frozen.harm import measuring
from dreamtune.runtime.frozen.layer import FrozenLinear
from dreamtune.runtime.frozen.ring import room_for
from dreamtune.runtime.graphs import shapes
from dreamtune.runtime.shadows import Shadow
from dreamtune.tensors import named as tensor_files
from dreamtune.tensors.lazy import LazyTensors
from dreamtune.tensors.named import CHECKSUM, TYPE_NAMES, Tensors
from dreamtune.training.breakdown import Health
from dreamtune.training.step import Step

NO_CHECKSUM = "0" * 8
TRAINING_ADAPTER_RANK = 32


def write_model(kind: str, folder: Path) -> Path:
    """Returns a pipeline folder with the published configurations, and files in the place of the weights."""
    if kind in flow_standins.KINDS:
        flow_standins.write_standin(kind, folder, weights=False)
        return folder
    standins.build(kind, folder, tiny=True)
    for part, config in standins.configs(kind).items():
        if part in SDXL.networks:
            (folder / part / "config.json").write_text(json.dumps(config))
            # This imports its library, which cannot be done on the simulated card.
            _skeleton(SDXL.networks[part], json.dumps(config))
    return folder


def write_training_adapter(model: Path, file: Path) -> Path:
    """Returns a LoRA of zeros on the linear layers of the model's blocks, of the published adapters' rank."""
    source = locate(str(model))
    network = loading.skeleton(source.family.networks[source.denoiser], source.config(source.denoiser))
    tensors = {}
    for path, (outputs, inputs) in frozen_weights.linear_shapes(network).items():
        if source.family.in_layer_set("transformer", path):
            name = f"{source.denoiser}.{path}"
            tensors[f"{name}.lora_A.weight"] = torch.zeros(TRAINING_ADAPTER_RANK, inputs, dtype=torch.bfloat16)
            tensors[f"{name}.lora_B.weight"] = torch.zeros(outputs, TRAINING_ADAPTER_RANK, dtype=torch.bfloat16)
    save_file(tensors, file)
    return file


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
def weightless(card: Card, traces: dict[Hashable, Trace] | None) -> Iterator[None]:
    """Within this, networks load and save without their values, and passes run through `card.run_pass`.

    `traces` may be shared by runs that differ only in their free memory. Without them, every pass really runs.
    """
    accumulate = Step.accumulate
    encode = FlowModel.encode_instruction

    def traced_accumulate(step: Step, batch: Tensors) -> None:
        model = step._loss.args[0]
        key = _shaping(model.plan), shapes(batch)
        card.run_pass(key, partial(accumulate, step, batch), traces)

    def traced_predict(model: Model, predict: Any, noisy: Tensor, timesteps: Tensor, conditioning: Tensors) -> Tensor:
        if card.in_pass or traces is None or isinstance(noisy, Shadow) or model.plan.storage.from_files:
            return predict(model, noisy, timesteps, conditioning)
        model.network(model.source.denoiser)  # loading is no part of a pass
        adapted = model.source.denoiser in model.before_pass
        key = adapted, _formats(model.plan.storage), model.plan.offload, noisy.shape, shapes(conditioning)
        card.run_pass(key, partial(predict, model, noisy, timesteps, conditioning), traces)
        return torch.empty_like(noisy, dtype=torch.float32)

    def encode_instruction(*arguments: Any) -> Any:
        """A vision tower reads its grids and masks."""
        with patch.object(card, "integers_stay_on_host", True):
            return encode(*arguments)

    with ExitStack() as stack:
        for change in (
            patch.object(FlowModel, "encode_instruction", encode_instruction),
            *_everywhere(loading.load_network, _load_network),
            *_everywhere(tensor_files.save_tensors, _save_header),
            *_everywhere(tensor_files.checksum, _checksum),
            weightless_sources(),
            *_everywhere(pretrained.load_weights, _load_judge),
            patch.object(Tensor, "isfinite", _isfinite),
            *_everywhere(loading.stored_weights, _stored_weights),
            patch("dreamtune.models.sd.probe.probe", return_value=None),  # it runs on the CPU
            *_everywhere(files.file_digest, str),
            patch.object(Stamp, "of", _unread_stamp),
            patch("dreamtune.api.train.check_disk_space"),
            patch.object(Health, "check_learnt"),
            patch.object(frozen_weights, "Cache", _NoCache),
            patch("dreamtune.training.quantising.check", _check),
            patch.object(Step, "accumulate", traced_accumulate),
            *(
                patch.object(kind, "predict", partialmethod(traced_predict, kind.predict))
                for kind in (StableDiffusion, FlowModel)
            ),
            *_everywhere(loading.open_network, _open_network),
            # Skeletons and shadows are made of meta tensors too, but take none of the card's memory.
            *_everywhere(loading.skeleton, _off_the_card(loading.skeleton)),
            *_everywhere(formats.outline, _off_the_card(formats.outline)),
            *(
                patch.object(kind, name, _off_the_card(getattr(kind, name)))
                for kind, name in (*product((Planner, Generation), ("__init__", "choose")), (Planner, "leaner"))
            ),
            patch.object(Outline, "__init__", _off_the_card(Outline.__init__)),
        ):
            stack.enter_context(change)
        yield


def _formats(storage: Storage) -> Hashable:
    """Returns what a pass's allocations depend on. A streamed layer allocates what a resident one does."""
    return storage.is_plain, replace(storage, resident=0, ring=0, spare=0)


def _shaping(plan: MemoryPlan) -> Hashable:
    """Returns the plan without what no training pass depends on."""
    same = MemoryPlan()
    unseen = ("storage", "text_storage", "graphs", "eager_beside_graphs", "previews", "images_at_once")
    unseen += ("decode_in_strips", "peak", "training_peak", "host", "streamed")
    return _formats(plan.storage), replace(plan, **{name: getattr(same, name) for name in unseen})


class _NoCache(nullcontext[Any]):
    """Has no quantised weight, and keeps none."""

    def __init__(self, *_: object) -> None:
        super().__init__(self)

    def claim(self, keys: list[str]) -> list[str]:
        return keys

    def make_room(self, *_: object) -> None: ...

    def put(self, *_: object) -> None: ...


def _check(
    layers: Mapping[str, FrozenLinear], name: str, gradients: Sequence[Gradient], extra_bytes: float, _: object
) -> Verdict:
    """Takes the self-check's memory in one pass, and gives the verdict that needs the most.

    Only the last layer of each kind is measured, as the most is held there. The others run as in one of the tries.
    """
    ladder = list(formats.FORMATS.values())[list(formats.FORMATS).index(name) : -1]
    last_of_each_kind = {re.sub(r"\.\d+\.", ".", path, count=1): layer for path, layer in layers.items()}
    with measuring(last_of_each_kind, ladder):
        gradients[0]()
    exceptions = {}
    for path, layer in reversed(list(layers.items())):
        shape = torch.Size((layer.out_features, layer.in_features))
        packed = _off_the_card(formats.outline)(ladder[0], shape, layer.weight.dtype)
        growth = shape.numel() * layer.weight.itemsize - room_for(packed)
        if growth <= extra_bytes:
            extra_bytes -= growth
            exceptions[path] = formats.EXACT.name
    return Verdict(exceptions, 1.0, len(layers))


def weightless_sources() -> Any:
    """Within this, a source counts the parameters of its configurations, and not those in its files."""
    return patch.object(Source, "parameter_count", _parameter_count)


def _everywhere(function: Callable[..., Any], substitute: Callable[..., Any]) -> list[Any]:
    """Returns a patch for each of dreamtune's modules that has imported the function."""
    modules = [module for name, module in sys.modules.items() if name.startswith(dreamtune.__name__)]
    name = function.__name__
    return [patch.object(module, name, substitute) for module in modules if vars(module).get(name) is function]


@cache
def _skeleton(network_class: str, config: str) -> tuple[bytes, int]:
    """Returns the network, pickled as that is the quickest to copy, and its number of parameters."""
    with _disable_current_modes():
        network = loading.skeleton(network_class, json.loads(config)).eval().requires_grad_(False)
        return pickle.dumps(network), sum(weight.numel() for weight in network.parameters())


def _parameter_count(source: Source, part: str) -> int:
    if part not in source.networks:
        return 0
    return _skeleton(source.family.networks[part], json.dumps(source.config(part)))[1]


def _load_network(source: Source, part: str, dtype: torch.dtype, trim: loading.Trim | None = None) -> Any:
    with _disable_current_modes():
        network = pickle.loads(_skeleton(source.family.networks[part], json.dumps(source.config(part)))[0])
        if trim:
            trim(network)
        return _with_empty_weights(network, dtype)


def _open_network(
    source: Source, part: str, dtype: torch.dtype, trim: loading.Trim | None = None
) -> tuple[Any, Tensors]:
    """Each weight that is read is a new tensor, and so counts against system memory for as long as it is kept."""
    network = _load_network(source, part, dtype, trim)
    with _disable_current_modes():
        tensors = network.state_dict()

    def read(name: str) -> Tensor:
        like = tensors[name]
        return torch.empty(like.shape, dtype=dtype) if like.is_floating_point() else like

    return network, LazyTensors(tensors, read)


def _off_the_card(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any, **named: Any) -> Any:
        with _disable_current_modes():
            return function(*arguments, **named)

    return call


def _stored_weights(source: Source, name: str, dtype: torch.dtype) -> Tensors:
    return _load_network(source, name, dtype).state_dict()


def _load_judge(kind: Any, folder: Path) -> Any:
    with _disable_current_modes():
        with init_empty_weights():
            network = kind.from_config(transformers.AutoConfig.from_pretrained(folder))
        return _with_empty_weights(network.eval(), torch.float32)


def _with_empty_weights(network: Any, dtype: torch.dtype) -> Any:
    """Gives the network uninitialised weights. Their pages are never touched, so they take no memory."""
    empty = {weight: torch.empty(weight.shape, dtype=dtype) for weight in network.parameters()}
    empty = {weight: torch.nn.Parameter(values, requires_grad=False) for weight, values in empty.items()}
    for module in network.modules():
        for name, weight in module.named_parameters(recurse=False):
            module._parameters[name] = empty[weight]
        for name, buffer in module.named_buffers(recurse=False):
            if buffer.is_meta:
                module._buffers[name] = torch.empty(buffer.shape, dtype=dtype)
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
