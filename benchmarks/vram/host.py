"""Counts the tensors in system memory, beside a simulated card. Their pages are never touched, so they take none."""

import weakref
from typing import Any

from torch import Tensor

LEAST_COUNTED = 2**16  # bytes


class Host:
    def __init__(self) -> None:
        self.live = 0
        self.peak = 0
        self._sizes: dict[weakref.ref[Any], int] = {}

    def hold(self, outputs: Any) -> None:
        """Counts an operator's new tensors for as long as their storages live."""
        for tensor in outputs if isinstance(outputs, list | tuple) else [outputs]:
            if isinstance(tensor, Tensor) and tensor.is_cpu and tensor.nbytes >= LEAST_COUNTED:
                storage = tensor.untyped_storage()
                if weakref.ref(storage) not in self._sizes:
                    self._sizes[weakref.ref(storage, self._let_go)] = storage.nbytes()
                    self.live += storage.nbytes()
        self.peak = max(self.peak, self.live)

    def _let_go(self, storage: weakref.ref[Any]) -> None:
        self.live -= self._sizes.pop(storage)
