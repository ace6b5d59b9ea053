"""bitsandbytes' AdamW without its wait after every tensor, and a variant of it for weights that are kept in bf16."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from bitsandbytes import optim
from torch import Tensor, nn

from dreamtune.training.joining import Run, joined, neighbours

BLOCK = 256  # the library's: this many values share one scale
MOST_JOINED = 2**22  # values in one launch. On a CPU the library makes several fp32 copies of them.
MOMENTS = ("state1", "state2", "absmax1", "absmax2")


class Launch(NamedTuple):
    place: int  # of the first member in its group
    weight: nn.Parameter  # all members as one
    members: list[nn.Parameter]


class AdamW8bit(optim.AdamW8bit):  # type: ignore[misc]
    """The library's kernels and its state for each weight, with one launch for each run of neighbours.

    Its own `step` synchronizes the card after every tensor, which only its paged optimizers need.
    Every weight must have a gradient from the start. A group may be emptied, and then stops learning.
    """

    def __init__(self, groups: list[dict[str, Any]], **options: Any) -> None:
        super().__init__(groups, **options)
        self._device = self.param_groups[0]["params"][0].device
        self._launches = [self._prepare(group, number) for number, group in enumerate(self.param_groups)]

    @torch.no_grad()
    def step(self) -> None:
        with _on_default_stream(self._device):
            for number, group in enumerate(self.param_groups):
                for place, weight, members in self._launches[number] if group["params"] else ():
                    # The members' counts are the ones that a checkpoint holds and restores.
                    self.state[weight]["step"] = self.state[members[0]]["step"]
                    self.update_step(group, weight, number, place)
                    for member in members:
                        self.state[member]["step"] = self.state[weight]["step"]

    def _prepare(self, group: dict[str, Any], number: int) -> list[Launch]:
        """Makes a group's state, and returns the launches that update it."""
        for place, weight in enumerate(group["params"]):
            self.init_state(group, weight, number, place)
        launches = []
        for run in neighbours(dict(enumerate(group["params"])), self._may_extend):
            members = list(run.values())
            launches.append(Launch(min(run), self._join(members) if len(members) > 1 else members[0], members))
        return launches

    def _may_extend(self, run: Run[int], weight: Tensor) -> bool:
        """Small weights have fp32 moments. The others' blocks must stay whole, or the rounding would change."""
        first = next(iter(run.values()))
        length = weight.storage_offset() - first.storage_offset()
        kind = self.state[first]["state1"].dtype
        if self.state[weight]["state1"].dtype != kind or length + weight.numel() > MOST_JOINED:
            return False
        return kind == torch.float32 or length % BLOCK == 0

    def _join(self, members: list[nn.Parameter]) -> nn.Parameter:
        """The members as one weight. Their moments become views of its moments."""
        whole = joined(members)
        states = [self.state[member] for member in members]
        self.state[whole] = dict(states[0])
        for key in states[0].keys() & MOMENTS:
            parts = [state[key].flatten() for state in states]
            self.state[whole][key] = torch.cat(parts)
            for state, view in zip(states, self.state[whole][key].split(list(map(len, parts))), strict=True):
                state[key] = view.view_as(state[key])
        return whole


@contextmanager
def _on_default_stream(device: torch.device) -> Iterator[None]:
    """The library's CUDA kernels go to the default stream, whichever is current. The host waits for neither."""
    if device.type != "cuda":
        yield
        return
    current = torch.cuda.current_stream(device)
    default = torch.cuda.default_stream(device)
    default.wait_stream(current)
    with torch.cuda.stream(default):
        yield
    current.wait_stream(default)


class RoundingAdamW8bit(AdamW8bit):
    """Updates each weight in fp32 and rounds it back at random. Rounding to nearest would lose small updates."""

    @torch.no_grad()
    def update_step(self, group: Any, weight: Tensor, group_index: int, index: int) -> None:
        narrow, gradient = weight.data, weight.grad
        assert gradient is not None
        wide = torch.nn.Parameter(narrow.to(torch.float32, memory_format=torch.contiguous_format))
        wide.grad = gradient.to(torch.float32, memory_format=torch.contiguous_format)
        self.state[wide] = self.state[weight]
        super().update_step(group, wide, group_index, index)
        seed = self.state.pop(wide)["step"] * 10_007 + group_index * 5_003 + index
        narrow.copy_(round_at_random(wide.data, torch.Generator(wide.device).manual_seed(seed)))


def round_at_random(values: Tensor, generator: torch.Generator) -> Tensor:
    """To one of the two nearest bf16 numbers, so that the mean is the value itself. bf16 is the top half of fp32."""
    noise = torch.randint(1 << 16, values.shape, generator=generator, dtype=torch.int32, device=values.device)
    return noise.add_(values.view(torch.int32)).bitwise_and_(-1 << 16).view(torch.float32).bfloat16()
