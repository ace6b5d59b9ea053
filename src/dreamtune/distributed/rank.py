"""Where this process stands among those that train together."""

import os
from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True)
class Rank:
    rank: int = 0
    size: int = 1
    local_rank: int = 0  # on this machine
    local_size: int = 1

    @classmethod
    def launched(cls) -> Self:
        """The rank that torchrun or accelerate launch has put in the environment, or that of a lone process."""
        rank = os.environ.get("RANK", "")
        size = os.environ.get("WORLD_SIZE", "")
        if not (rank.isdigit() and size.isdigit()):
            return cls()
        local_rank = os.environ.get("LOCAL_RANK") or 0
        local_size = os.environ.get("LOCAL_WORLD_SIZE") or 1
        return cls(int(rank), int(size), int(local_rank), int(local_size))

    @property
    def is_main(self) -> bool:
        """Whether this is the one process that reads and writes the run folder. Machines need share no disk."""
        return self.rank == 0
