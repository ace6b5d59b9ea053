"""A GGUF file, read as the weights that it stands for."""

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from dreamtune.errors import DreamtuneError
from dreamtune.tensors.lazy import LazyTensors
from dreamtune.tensors.unmapped import Extent
from dreamtune.tensors.weight_files import WeightFile

if TYPE_CHECKING:
    from torch import Tensor

ORIGINAL_SHAPE = "comfy.gguf.orig_shape."  # ComfyUI's converter notes this of a tensor that it reshaped


class GgufFile(WeightFile):
    """Its tensors are decoded to fp32, and listed as bf16, which is enough for them."""

    @cached_property
    def metadata(self) -> dict[str, str]:
        """The header's entries that are no lists, such as "general.architecture"."""
        return {key: str(field.contents()) for key, field in self._reader.fields.items() if len(field.types) == 1}

    def tensors(self, prefix: str | tuple[str, ...] = "") -> Mapping[str, "Tensor"]:
        return LazyTensors([name for name in self.shapes if name.startswith(prefix)], self._decoded)

    @cached_property
    def _reader(self) -> Any:
        from gguf import GGUFReader

        with self._noticing_damage(IndexError, KeyError):
            return GGUFReader(self.path)  # it maps the file for reading only, which takes no page file on Windows

    @cached_property
    def _stored(self) -> dict[str, Any]:
        return {tensor.name: tensor for tensor in self._reader.tensors}

    @cached_property
    def _contents(self) -> Mapping[str, Extent]:
        contents = {}
        for name, tensor in self._stored.items():
            original = self._reader.get_field(ORIGINAL_SHAPE + name)
            shape = original.contents() if original else tensor.shape[::-1]
            contents[name] = Extent("bfloat16", tuple(map(int, shape)), tensor.data_offset)
        return contents

    def _decoded(self, name: str) -> "Tensor":
        import torch
        from gguf import dequantize

        stored = self._stored[name]
        try:
            values = dequantize(stored.data, stored.tensor_type)
        except NotImplementedError as error:
            raise DreamtuneError(
                f"{self.path} is quantised as {stored.tensor_type.name}, which dreamtune cannot decode. "
                "Give a copy in Q8_0 or bf16."
            ) from error
        return torch.tensor(values).view(self.shapes[name])
