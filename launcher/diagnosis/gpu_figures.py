"""Reading the figures in torch's out-of-memory error: what was asked for, and who had how much of the GPU.

The allocator writes them at the moment that it gives up: see `malloc` in c10/cuda/CUDACachingAllocator.cpp. Up to torch
2.0 the message had fewer figures, in other words, and those are read too.
"""

from __future__ import annotations

import re
from typing import NamedTuple

_SIZE = r"(\d{1,12}(?:\.\d{1,6})?) (bytes|KiB|MiB|GiB)"
_UNITS = {"bytes": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}


class Figures(NamedTuple):
    """The state of one GPU's memory, in bytes."""

    request: float
    total: float
    free: float
    allocated: float  # to this process's tensors
    cached: float  # held by its allocator, and not in use
    own: float | None  # all that this process has, if the message tells
    allowed: float | None  # by `set_per_process_memory_fraction`
    processes: dict[int, float]  # what the others have, by pid, as far as the message lists them

    @property
    def reserved(self) -> float:
        return self.allocated + self.cached

    @property
    def others(self) -> float:
        """Return what other processes have. Where `own` is unknown, that includes this one's use outside torch."""
        return max(self.total - self.free - (self.reserved if self.own is None else self.own), 0)

    @property
    def outside_torch(self) -> float:
        """Return what this process has apart from torch's allocator, as for CUDA itself and NCCL."""
        return max((self.own or 0) - self.reserved, 0)

    @property
    def room(self) -> float:
        """Return the most that this process's tensors could take, as things stand."""
        return min(self.reserved + self.free, self.allowed or self.total)


def read(message: str) -> Figures | None:
    """Return a message's figures, or None if it lacks some, as the errors of CUDA itself do."""

    def size(*patterns: str) -> float | None:
        found = next(filter(None, (re.search(pattern, message) for pattern in patterns)), None)
        return float(found[1]) * _UNITS[found[2]] if found else None

    total = size(rf"total capaci?ty of {_SIZE}", rf"{_SIZE} total capacity")
    free = size(rf"{_SIZE} (?:is )?free")
    allocated = size(rf"{_SIZE} (?:is allocated by PyTorch|already allocated)")
    if not total or free is None or allocated is None:
        return None
    reserved = size(rf"{_SIZE} reserved in total") or allocated
    cached = size(rf"{_SIZE} (?:is reserved by PyTorch but|cached\))") or max(reserved - allocated, 0)
    listed = re.findall(rf"Process (\d{{1,10}}) has {_SIZE} memory in use", message)
    processes = {int(pid): float(number) * _UNITS[unit] for pid, number, unit in listed}
    own = size(rf"this process has {_SIZE}")
    # In a container the driver lists the host's pids, so torch does not know itself among them. It is taken to be the
    # smallest process that is large enough.
    large_enough = [pid for pid, used in processes.items() if used >= 0.99 * (allocated + cached)]
    if own is None and large_enough:
        own = processes.pop(min(large_enough, key=processes.__getitem__))
    request = size(rf"Tried to allocate {_SIZE}") or 0
    return Figures(request, total, free, allocated, cached, own, size(rf"{_SIZE} allowed"), processes)
