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
from dreamtune.runtime.abilities import abilities
from dreamtune.tensors.named import TYPE_NAMES, Tensors

# The others may wait long for the leader to download or save. A process that dies is noticed by other means.
PATIENCE = timedelta(days=1)
TYPES = {name: dtype for dtype, name in TYPE_NAMES.items()}


@dataclass(frozen=True)
class World(Rank):
    """A team of one needs no process group. Only tensors, bytes and JSON travel, never a pickle."""

    _groups: dict[str, Any] = field(default_factory=dict, compare=False)

    def group(self, device: torch.device) -> Any:
        """For tensors on this device."""
        if device.type not in self._groups:
            library = abilities(device).collectives
            backend = library if dist.is_backend_available(library) else "gloo"
            self._groups[device.type] = dist.new_group(backend=backend, timeout=PATIENCE)
        return self._groups[device.type]

    def connect(self, device: torch.device) -> None:
        """NCCL connects and takes its memory at the first message, which must not wait until the card is full."""
        if self.size > 1:
            self.wait()
            dist.all_reduce(torch.zeros(1, device=device), group=self.group(device))

    def wait(self) -> None:
        self.any(False)

    def abort(self) -> None:
        """Frees a thread that waits on a device for a process that has gone. Gloo notices by itself."""
        for group in list(self._groups.values()):
            if dist.get_backend(group) != "gloo":
                group.abort()

    def gather_bytes(self, content: bytes, group: Any = None) -> list[bytes]:
        if self.size == 1:
            return [content]
        sizes = [torch.tensor([len(content)]) for _ in range(self.size)]
        dist.all_gather(sizes, sizes[0].clone(), group)
        longest = max(1, *map(int, sizes))
        padded = torch.frombuffer(bytearray(content.ljust(longest)), dtype=torch.uint8)
        received = [torch.empty_like(padded) for _ in sizes]
        dist.all_gather(received, padded, group)
        return [tensor[:size].numpy().tobytes() for tensor, size in zip(received, sizes, strict=True)]

    def gather(self, value: Any, group: Any = None) -> list[Any]:
        return [json.loads(content) for content in self.gather_bytes(json.dumps(value).encode(), group)]

    def any(self, *flags: bool) -> list[bool]:
        """Each flag, raised if any process raised it. It is on the host, so no device waits."""
        if self.size == 1:
            return list(flags)
        counts = torch.tensor(flags, dtype=torch.int32)
        dist.all_reduce(counts)
        return [bool(count) for count in counts.tolist()]

    def broadcast(self, tensors: Tensors) -> Iterator[tuple[str, torch.Tensor]]:
        """The leader's tensors, one at a time, so that the others need keep only what they use."""
        described = self.gather({name: (TYPE_NAMES[x.dtype], x.shape) for name, x in tensors.items()})[0]
        for name, (kind, shape) in described.items():
            tensor = tensors[name].contiguous() if self.is_main else torch.empty(shape, dtype=TYPES[kind])
            if self.size > 1:
                dist.broadcast(tensor.view(-1).view(torch.uint8), 0)
            yield name, tensor

    def share_out(
        self, missing: Sequence[str], make: Callable[[list[str]], Iterator[bytes]]
    ) -> Iterator[tuple[str, bytes]]:
        """Yields each missing thing with its name. One process makes it for all: one that has it, if there is one."""
        lacks = [dict.fromkeys(names) for names in self.gather(missing)]
        shares: list[list[str]] = [[] for _ in lacks]
        turns = cycle(range(self.size))
        for name, askers in Counter(name for names in lacks for name in names).items():
            maker = next(rank for rank in turns if askers == self.size or name not in lacks[rank])
            shares[maker].append(name)
        made = make(shares[self.rank])
        for turn in range(max(map(len, shares))):
            for names, content in zip(shares, self.gather_bytes(next(made, b"")), strict=True):
                if turn < len(names) and names[turn] in lacks[self.rank]:
                    yield names[turn], content


ALONE = World()
