"""Searching a folder for any recently written file that could be a checkpoint.

The agent does so when the controller asks whether an attempt has saved anything. It walks the disk, so it may block.
"""

from __future__ import annotations

import contextlib
import os
from collections import deque

from .writes import is_surely_a_log

# Entries are looked at from the top down. A checkpoint that lies deeper is noticed in another way, by the count of
# bytes written.
_MOST_LOOKED_AT = 5000
_SKIPPED_FOLDERS = ("__pycache__", "wandb")


def any_written_since(folder: str, moment: float) -> bool:
    """Tell whether a file below a folder, other than a log or a hidden one, was modified at or after `moment`."""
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
