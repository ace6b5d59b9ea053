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
        """As torchrun and accelerate launch announce it. Without a launcher, a process is alone."""
        told = [os.environ.get(name, "") for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")]
        if not (told[0].isdigit() and told[1].isdigit()):
            return cls()
        return cls(int(told[0]), int(told[1]), int(told[2] or 0), int(told[3] or 1))

    @property
    def is_main(self) -> bool:
        """The leader alone reads and writes the run folder, so machines need share no disk."""
        return self.rank == 0
