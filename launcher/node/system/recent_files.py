"""Whether anything that could be a checkpoint has lately been written below a folder. It may block."""

from __future__ import annotations

import contextlib
import os
import re
from collections import deque

_MOST_LOOKED_AT = 5000  # the shallowest. A checkpoint that is further away is noticed by its size
_NO_CHECKPOINT = r"^\.|^(__pycache__|wandb)$|tfevents|\.(log|out|err)$"


def any_written_since(folder: str, moment: float) -> bool:
    waiting, count = deque([folder]), 0
    while waiting:
        with contextlib.suppress(OSError), os.scandir(waiting.popleft()) as entries:
            for entry in entries:
                if (count := count + 1) > _MOST_LOOKED_AT:
                    return False
                if re.search(_NO_CHECKPOINT, entry.name):
                    continue
                if entry.is_dir():
                    waiting.append(entry.path)
                elif entry.stat(follow_symlinks=False).st_mtime >= moment:
                    return True
    return False
