"""Whether anything that could be a checkpoint has lately been written below a folder. It may block."""

from __future__ import annotations

import contextlib
import os
from collections import deque

from .writes import is_surely_a_log

_MOST_LOOKED_AT = 5000  # the shallowest. A checkpoint that is further away is noticed by its size
_SKIPPED_FOLDERS = ("__pycache__", "wandb")


def any_written_since(folder: str, moment: float) -> bool:
    waiting, count = deque([folder]), 0
    while waiting:
        with contextlib.suppress(OSError), os.scandir(waiting.popleft()) as entries:
            for entry in entries:
                if (count := count + 1) > _MOST_LOOKED_AT:
                    return False
                if entry.name.startswith(".") or entry.name in _SKIPPED_FOLDERS or is_surely_a_log(entry.name):
                    continue
                if entry.is_dir():
                    waiting.append(entry.path)
                elif entry.stat(follow_symlinks=False).st_mtime >= moment:
                    return True
    return False
