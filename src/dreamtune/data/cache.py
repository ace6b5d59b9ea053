"""Encodings and quantised weights on disk: one memory-mapped file an entry, named by everything that shaped it."""

import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from types import TracebackType
from typing import Self

from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from dreamtune.errors import DreamtuneError
from dreamtune.files import cache_root, naming, remove_drafts, replacing
from dreamtune.tensors.named import CHECKSUM, checksum, save_tensors

ENCODINGS = "encoded-v1"


class Cache:
    """Tensors by key, which several runs may share. What an open cache has claimed is leased, and never evicted."""

    def __init__(self, limit_bytes: float, folder: str = ENCODINGS) -> None:
        self.root = cache_root() / folder
        self.limit_bytes = limit_bytes
        self._leases = self.root / "leases"
        self._leases.mkdir(parents=True, exist_ok=True)
        self._guard = FileLock(self.root / "guard.lock")
        self._lease = self._leases / f"{uuid.uuid4().hex}.keys"
        self._alive = FileLock(self._lease.with_suffix(".lock"))

    def __enter__(self) -> Self:
        self._alive.acquire()
        self._lease.touch()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self._alive.release()
        self.trim()

    def claim(self, keys: Iterable[str]) -> set[str]:
        """Leases the keys, and returns those that have yet to be encoded."""
        keys = set(keys)
        with naming(self.root), self._guard, self._lease.open("a", encoding="ascii") as lease:
            lease.writelines(f"{key}\n" for key in keys)
        return {key for key in keys if not self._touch(key)}

    def put(self, key: str, tensors: Mapping[str, Tensor]) -> None:
        # Not synced: an entry that a power cut damages is noticed by `claim` and encoded again.
        with replacing(self._path(key), self.root, durable=False, shared=True) as draft:
            save_tensors(tensors, draft, verify=False)

    def get(self, key: str) -> dict[str, Tensor]:
        return load_file(self._path(key))

    def make_room(self, task: str, needed: int) -> None:
        """Evicts entries until the drive has this many bytes free. Refuses the task if that is not enough."""
        lacking = needed - shutil.disk_usage(self.root).free
        if lacking <= 0:
            return
        self._evict(lambda _: lacking)
        if (free := shutil.disk_usage(self.root).free) < needed:
            raise DreamtuneError(
                f"{task} needs {needed / 1e9:.1f} GB in {self.root}, and {free / 1e9:.1f} GB is free. "
                "Make room, or set DREAMTUNE_CACHE to a folder on another drive."
            )

    def trim(self) -> None:
        self._evict(lambda total: total - self.limit_bytes)

    def _evict(self, excess_of: Callable[[int], float]) -> None:
        """Evicts the entries that have gone unused longest. `excess_of` says how many bytes of the total must go."""
        with self._guard:
            leased = self._leased()
            entries = [(path.stat(), path) for path in self.root.glob("??/*.safetensors")]
            excess = excess_of(sum(status.st_size for status, _ in entries))
            for status, path in sorted(entries, key=lambda entry: entry[0].st_mtime):
                if excess > 0 and path.stem not in leased:
                    with suppress(PermissionError):  # on Windows, while something still has it mapped
                        path.unlink()
                        excess -= status.st_size
            remove_drafts(self.root)

    def _leased(self) -> set[str]:
        """Returns the keys that living runs have claimed, and removes the leases of the others."""
        keys: set[str] = set()
        for lease in self._leases.glob("*.keys"):
            lock = lease.with_suffix(".lock")
            try:
                with FileLock(lock, timeout=0):  # free: its run has ended, or was killed
                    lease.unlink()
                lock.unlink(missing_ok=True)
            except Timeout:
                keys.update(lease.read_text(encoding="ascii").split())
        return keys

    def _touch(self, key: str) -> bool:
        """Marks the entry as used, and returns whether it is there and undamaged."""
        try:
            with safe_open(self._path(key), "pt") as file:
                stored = (file.metadata() or {}).get(CHECKSUM)
        except (FileNotFoundError, SafetensorError):
            return False
        with suppress(PermissionError):
            os.utime(self._path(key))
        return stored == checksum(self.get(key))

    def _path(self, key: str) -> Path:
        return self.root / key[:2] / f"{key}.safetensors"
