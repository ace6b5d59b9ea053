"""What processes that train together tell one another. All must make the same calls in the same order."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from itertools import cycle
from typing import Any

import torch
import torch.distributed as dist

from dreamtune.distributed.rank import Rank
from dreamtune.tensors.named import TYPE_NAMES, Tensors

# The others may wait long for the main process to download or save. The heartbeat notices a process that dies.
TIMEOUT = timedelta(days=1)
# By type of device. PyTorch calls AMD's cards cuda too, and their library nccl.
BACKENDS = {"cuda": "nccl", "xpu": "xccl", "npu": "hccl"}
DTYPES_BY_NAME = {name: dtype for dtype, name in TYPE_NAMES.items()}


@dataclass(frozen=True)
class World(Rank):
    """All the processes of a run, as one of them sees them.

    A world of one needs no process group. Only tensors, bytes and JSON travel, never a pickle.
    """

    _groups: dict[str, Any] = field(default_factory=dict, compare=False)  # by type of device

    def group(self, device: torch.device) -> Any:
        """The process group for tensors on this device. Gloo stands in for a backend that PyTorch lacks."""
        if device.type not in self._groups:
            backend = BACKENDS.get(device.type, "gloo")
            if not dist.is_backend_available(backend):
                backend = "gloo"
            self._groups[device.type] = dist.new_group(backend=backend, timeout=TIMEOUT)
        return self._groups[device.type]

    def connect(self, device: torch.device) -> None:
        """Sends a first message. NCCL takes its memory then, which must not wait until the card is full."""
        if self.size > 1:
            self.wait()
            dist.all_reduce(torch.zeros(1, device=device), group=self.group(device))

    def wait(self) -> None:
        """Returns once every process has called it."""
        self.any(False)

    def abort(self) -> None:
        """Frees a thread that waits on a device for a process that has gone. Gloo notices by itself."""
        for group in list(self._groups.values()):
            if dist.get_backend(group) != "gloo":
                group.abort()

    def gather_bytes(self, content: bytes, group: Any = None) -> list[bytes]:
        """Every process's content, by rank. The lengths may differ."""
        if self.size == 1:
            return [content]
        length = torch.tensor([len(content)])
        lengths = [torch.empty_like(length) for _ in range(self.size)]
        dist.all_gather(lengths, length, group)

        longest = max(1, *map(int, lengths))  # torch makes no tensor from an empty buffer
        padded = torch.frombuffer(bytearray(content.ljust(longest)), dtype=torch.uint8)
        received = [torch.empty_like(padded) for _ in range(self.size)]
        dist.all_gather(received, padded, group)
        return [tensor[:end].numpy().tobytes() for tensor, end in zip(received, lengths, strict=True)]

    def gather(self, value: Any, group: Any = None) -> list[Any]:
        """Every process's value, by rank. It travels as JSON, so a tuple comes back as a list."""
        contents = self.gather_bytes(json.dumps(value).encode(), group)
        return [json.loads(content) for content in contents]

    def any(self, *flags: bool) -> list[bool]:
        """For each flag, whether any process has set it. This runs on the host, so no device waits."""
        if self.size == 1:
            return list(flags)
        counts = torch.tensor(flags, dtype=torch.int32)
        dist.all_reduce(counts)
        return [bool(count) for count in counts.tolist()]

    def broadcast(self, tensors: Tensors) -> Iterator[tuple[str, torch.Tensor]]:
        """Yields the main process's tensors with their names, one at a time, so that none need hold them all."""
        descriptions = {name: (TYPE_NAMES[tensor.dtype], tensor.shape) for name, tensor in tensors.items()}
        main_descriptions = self.gather(descriptions)[0]
        for name, (dtype_name, shape) in main_descriptions.items():
            tensor = (
                tensors[name].contiguous() if self.is_main else torch.empty(shape, dtype=DTYPES_BY_NAME[dtype_name])
            )
            if self.size > 1:
                dist.broadcast(tensor.view(-1).view(torch.uint8), 0)
            yield name, tensor

    def share_out(
        self, missing: Sequence[str], make: Callable[[list[str]], Iterator[bytes]]
    ) -> Iterator[tuple[str, bytes]]:
        """Yields the name and content of each item that this process is missing, such as an image's latents.

        Each item that any process is missing is supplied by one process and sent to all. `make` is called once, with
        the names that this process is to supply, and must yield their contents in that order.
        """
        names_by_rank = _assign_suppliers(self.gather(missing))
        contents = make(names_by_rank[self.rank])
        missing_here = set(missing)
        rounds = max(len(names) for names in names_by_rank)
        for index in range(rounds):
            # Every process sends one item a round, or nothing once its share has run out.
            received = self.gather_bytes(next(contents, b""))
            for names, content in zip(names_by_rank, received, strict=True):
                if index < len(names) and names[index] in missing_here:
                    yield names[index], content


def _assign_suppliers(missing_by_rank: Sequence[Sequence[str]]) -> list[list[str]]:
    """For each rank, the names that it is to supply. The ranks take turns, and every process works out the same.

    A rank that lacks an item is passed over if another has it, as reading it is cheaper than computing it.
    """
    size = len(missing_by_rank)
    lacking = [dict.fromkeys(names) for names in missing_by_rank]  # sets that keep their order
    ranks_lacking = Counter(name for names in lacking for name in names)
    names_by_rank: list[list[str]] = [[] for _ in range(size)]
    turns = cycle(range(size))
    for name, count in ranks_lacking.items():
        some_rank_has_it = count < size
        rank = next(turns)
        while some_rank_has_it and name in lacking[rank]:
            rank = next(turns)
        names_by_rank[rank].append(name)
    return names_by_rank


ALONE = World()
