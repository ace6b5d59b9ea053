"""Full fine-tuning in half precision: the network computes with rounded copies of fp32 weights."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor, nn


class MasterWeights:
    """The fp32 weights that learn. They may lie in system memory, together with all that the optimizer keeps."""

    def __init__(self, working: Mapping[str, nn.Parameter], exact: Mapping[str, Tensor], device: torch.device) -> None:
        """`working` are the copies that the network computes with, and `exact` their values before rounding."""
        self._working = list(working.values())
        self.weights: dict[str, nn.Parameter] = {}
        for name, copy in working.items():
            master = nn.Parameter(torch.empty_like(copy, dtype=torch.float32, device=device).copy_(exact[name]))
            master.grad = torch.zeros_like(master)
            copy.register_post_accumulate_grad_hook(partial(_move_gradient, master))
            self.weights[name] = master

    @torch.no_grad()
    def refresh(self) -> None:
        """Rounds the weights into the copies that the network computes with."""
        masters = list(self.weights.values())
        if masters[0].device == self._working[0].device:
            torch._foreach_copy_(list(self._working), list(masters))
        else:
            for copy, master in zip(self._working, masters, strict=True):
                copy.copy_(master.to(copy.dtype))  # rounded first, which halves the traffic


def _move_gradient(master: nn.Parameter, copy: Tensor) -> None:
    """Adds a copy's gradient to the fp32 one as soon as it is ready, so the half-precision ones never all exist."""
    if master.grad is not None and copy.grad is not None:
        master.grad += copy.grad.to(master.device)
    copy.grad = None
