"""Reading the memory cgroups that this process is in, of version 1 or 2.

The agent reports their limits and use, so that a death by the OOM killer can be named as one.
"""

from __future__ import annotations

import os
import re

from ..wire.evidence import GroupMemory
from .procs import read_text


def memory_cgroups() -> list[str]:
    """List this process's memory cgroup, then those above it."""
    # Each line is ID:CONTROLLERS:PATH. In version 2, the list of controllers is empty.
    groups = dict(line.split(":", 2)[1:] for line in read_text("/proc/self/cgroup").splitlines())
    root = "/sys/fs/cgroup/memory" if "memory" in groups else "/sys/fs/cgroup"
    parts = groups.get("memory", groups.get("", "/")).rstrip("/").split("/")
    paths = (root + "/".join(parts[:depth]) for depth in range(len(parts), 0, -1))
    return [path for path in paths if any(os.path.exists(f"{path}/memory.{n}") for n in ("events", "oom_control"))]


def memory_limit(groups: list[str]) -> int:
    """Return the lowest limit of these cgroups in bytes, or 0 if none has one."""
    limits = [read_text(f"{group}/memory.{name}") for group in groups for name in ("max", "limit_in_bytes")]
    # For "no limit", version 2 writes "max", and version 1 a huge number.
    return min((int(text) for text in limits if text.strip().isdigit() and int(text) < 1 << 60), default=0)


class KillGroup:
    """A cgroup whose processes the OOM killer takes all at once, ours too. Kubernetes makes one of each container."""

    def __init__(self) -> None:
        groups = memory_cgroups()
        marked = [index for index, group in enumerate(groups) if read_text(group + "/memory.oom.group").strip() == "1"]
        # The outermost cgroup that is killed as a whole, and then those above it, whose limits apply too.
        self._groups = groups[marked[-1] :] if marked else []

    def reading(self) -> GroupMemory | None:
        """Return its memory in use and its limit, or None if this process is in no such cgroup.

        The page cache does not count, since the kernel frees that first.
        """
        if not self._groups:
            return None
        sizes = re.findall(r"^(?:anon|shmem) (\d+)", read_text(self._groups[0] + "/memory.stat"), re.M)
        return GroupMemory(sum(map(int, sizes)), memory_limit(self._groups))
