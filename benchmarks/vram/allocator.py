"""The rules of PyTorch's caching allocator for CUDA, with its default settings. It hands out no real memory."""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

import torch

MIB = 2**20
GRAIN = 512  # bytes; every request is rounded up to a multiple
LARGEST_SMALL_BLOCK = MIB  # larger requests have a pool of their own
SMALL_SEGMENT = 2 * MIB
SHARED_SEGMENT = 20 * MIB
LEAST_WITH_OWN_SEGMENT = 10 * MIB
SEGMENT_GRAIN = 2 * MIB

Pool = tuple[Hashable, bool]  # its owner, which is a stream or a pool of graphs, and whether it holds small blocks


@dataclass(slots=True, eq=False)
class Block:
    """A stretch of a segment. Its neighbours lie in the same segment."""

    address: int
    size: int
    pool: Pool
    in_use: bool = False
    before: "Block | None" = None
    after: "Block | None" = None

    @property
    def is_whole_segment(self) -> bool:
        return not self.before and not self.after


def rounded_up(size: int, grain: int) -> int:
    return (size + grain - 1) // grain * grain


class Allocator:
    def __init__(self, limit: float) -> None:
        self.limit = limit
        self.allocated = 0
        self.reserved = 0
        self.peak_allocated = 0
        self.peak_reserved = 0
        self.pinned: set[Hashable] = set()  # the pools of live graphs, whose segments are never given back
        self.capturing = False
        # Each pool's free blocks as (size, address, block), in order.
        self._free: dict[Pool, list[tuple[int, int, Block]]] = defaultdict(list)
        self._next_address = 0

    def allocate(self, size: int, owner: Hashable) -> Block:
        """Returns the smallest of the owner's free blocks that fits, cut to size if the rest is worth keeping."""
        size = rounded_up(size, GRAIN)
        small = size <= LARGEST_SMALL_BLOCK
        free = self._free[owner, small]
        index = bisect_left(free, (size,))
        if index < len(free):
            _, _, block = free.pop(index)
        else:
            block = self._new_segment(size, (owner, small))
        spare = block.size - size
        if spare > (0 if small else LARGEST_SMALL_BLOCK):
            rest = Block(block.address + size, spare, block.pool, before=block, after=block.after)
            if rest.after:
                rest.after.before = rest
            block.size = size
            block.after = rest
            insort(free, (rest.size, rest.address, rest))
        block.in_use = True
        self.allocated += block.size
        self.peak_allocated = max(self.peak_allocated, self.allocated)
        return block

    def free(self, block: Block) -> None:
        """Keeps the block for its pool, merged with its free neighbours."""
        self.allocated -= block.size
        block.in_use = False
        free = self._free[block.pool]
        if (after := block.after) and not after.in_use:
            del free[bisect_left(free, (after.size, after.address))]
            _merge(block, after)
        if (before := block.before) and not before.in_use:
            del free[bisect_left(free, (before.size, before.address))]
            _merge(before, block)
            block = before
        insort(free, (block.size, block.address, block))

    def empty_cache(self) -> None:
        """Gives back the segments that are wholly free."""
        for (owner, _), free in self._free.items():
            if owner not in self.pinned:
                self.reserved -= sum(size for size, _, block in free if block.is_whole_segment)
                free[:] = [(size, address, block) for size, address, block in free if not block.is_whole_segment]

    def _new_segment(self, request: int, pool: Pool) -> Block:
        if request <= LARGEST_SMALL_BLOCK:
            size = SMALL_SEGMENT
        elif request < LEAST_WITH_OWN_SEGMENT:
            size = SHARED_SEGMENT
        else:
            size = rounded_up(request, SEGMENT_GRAIN)
        if self.reserved + size > self.limit and not self.capturing:
            self.empty_cache()
        if self.reserved + size > self.limit:
            figures = [f"{value / MIB:,.0f} MiB" for value in (size, self.allocated, self.reserved, self.limit)]
            raise torch.OutOfMemoryError("No room for {}, with {} allocated and {} reserved of {}".format(*figures))
        self.reserved += size
        self.peak_reserved = max(self.peak_reserved, self.reserved)
        self._next_address += size
        return Block(self._next_address - size, size, pool)


def _merge(first: Block, second: Block) -> None:
    """Grows the first block over the second, which follows it."""
    first.size += second.size
    first.after = second.after
    if first.after:
        first.after.before = first
