"""Telling a job that is too large for its GPU from one whose GPU is taken by something else.

torch raises the same out-of-memory error for both, but they need different advice. `diagnose.py` asks here.
"""

from __future__ import annotations

import re

from . import kinds
from .errors import Raised

TAKEN = kinds.CUDA_OOM.variant(
    "the GPU is out of memory, though this rank had taken little of it",
    "Look with nvidia-smi for another process on that GPU, and check that each rank picks its GPU by LOCAL_RANK.",
)
# torch's functions that a rank calls before it has allocated anything.
_AT_THE_START = ("set_device", "_lazy_init", "mem_get_info", "init_process_group", "_new_process_group_helper")
_SIZE = r"([\d.]{1,12}) (bytes|KiB|MiB|GiB)"
_UNITS = {"bytes": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}


def is_taken(raised: Raised) -> bool:
    """Tell whether something else has taken the GPU's memory.

    That is so if the rank ran out as it began, or if the figures in the message leave over half of the GPU to others.
    """
    if raised.frames and raised.frames[-1].function in _AT_THE_START:
        return True
    total = _size(raised, rf"total capaci?ty of {_SIZE}", rf"{_SIZE} total capacity")
    free = _size(raised, rf"{_SIZE} (?:is )?free")
    held = _size(raised, rf"{_SIZE} (?:is allocated by PyTorch|reserved in total)")
    cached = _size(raised, rf"{_SIZE} is reserved by PyTorch but") or 0
    return total is not None and free is not None and held is not None and free + held + cached < total / 2


def _size(raised: Raised, *patterns: str) -> float | None:
    found = next(filter(None, (re.search(pattern, raised.message) for pattern in patterns)), None)
    return float(found[1]) * _UNITS[found[2]] if found and re.fullmatch(r"\d+\.?\d*", found[1]) else None
