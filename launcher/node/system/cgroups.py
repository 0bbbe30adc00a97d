"""Reading the cgroups that this process is in, of version 1 or 2.

The agent reports their limits and use of memory, so that a death by the OOM killer can be named as one.
"""

from __future__ import annotations

import math
import os
import re

from ..wire.evidence import GroupMemory
from .procs import read_text


def _cgroups(controller: str) -> list[str]:
    """List the folder of this process's cgroup for a controller, then those above it."""
    # Each line is ID:CONTROLLERS:PATH. In version 2, the list of controllers is empty.
    rows = (line.split(":", 2) for line in read_text("/proc/self/cgroup").splitlines())
    groups = {name: path for _, names, path in rows for name in names.split(",")}
    root = f"/sys/fs/cgroup/{controller}" if controller in groups else "/sys/fs/cgroup"
    parts = groups.get(controller, groups.get("", "/")).rstrip("/").split("/")
    return [root + "/".join(parts[:depth]) for depth in range(len(parts), 0, -1)]


def memory_cgroups() -> list[str]:
    """List this process's memory cgroup, then those above it."""
    paths = _cgroups("memory")
    return [path for path in paths if any(os.path.exists(f"{path}/memory.{n}") for n in ("events", "oom_control"))]


def cpu_quota() -> tuple[float, float]:
    """Return how many cores' time this process's job may use, and the CPU seconds that count against that so far."""
    found = [(math.inf, 0.0)]
    for group in _cgroups("cpu"):
        in_version_1 = [read_text(f"{group}/cpu.cfs_{name}_us").strip() for name in ("quota", "period")]
        quota, period = read_text(group + "/cpu.max").split() or in_version_1
        if quota.isdigit():  # without a quota it is "max", or -1
            microseconds = re.findall(r"^usage_usec (\d+)", read_text(group + "/cpu.stat"), re.M)
            used = int(microseconds[0]) / 1e6 if microseconds else int(read_text(group + "/cpuacct.usage") or 0) / 1e9
            found.append((int(quota) / int(period), used))
    return min(found)


def memory_limit(groups: list[str]) -> int:
    """Return the lowest limit of these cgroups in bytes, or 0 if none has one."""
    limits = [read_text(f"{group}/memory.{name}") for group in groups for name in ("max", "limit_in_bytes")]
    # For "no limit", version 2 writes "max", and version 1 a huge number.
    return min((int(text) for text in limits if text.strip().isdigit() and int(text) < 1 << 60), default=0)


def memory_at_most() -> int:
    """Return the limit on the memory of this process's job in bytes, or the machine's memory if that is less."""
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min(memory_limit(memory_cgroups()) or machine, machine)


def memory_room() -> tuple[int, int]:
    """Return the bytes that this process's job may yet use, and the limit that bounds it, or 0 for the machine's."""
    available = re.findall(r"^MemAvailable:\s*(\d+)", read_text("/proc/meminfo"), re.M)
    limits = {group: memory_limit([group]) for group in memory_cgroups()}
    rooms = [(max(limit - _memory_used(group), 0), limit) for group, limit in limits.items() if limit]
    return min([(1024 * int(available[0]), 0), *rooms])


def _memory_used(group: str) -> int:
    """Return the bytes that a cgroup uses, without the page cache, since the kernel frees that first."""
    stat = read_text(group + "/memory.stat")
    names = "total_rss|total_shmem" if "total_rss" in stat else "anon|shmem"  # in version 1, and in version 2
    return sum(map(int, re.findall(rf"^(?:{names}) (\d+)", stat, re.M)))


class KillGroup:
    """A cgroup whose processes the OOM killer takes all at once, ours too. Kubernetes makes one of each container."""

    def __init__(self) -> None:
        groups = memory_cgroups()
        marked = [index for index, group in enumerate(groups) if read_text(group + "/memory.oom.group").strip() == "1"]
        # The outermost cgroup that is killed as a whole, and then those above it, whose limits apply too.
        self._groups = groups[marked[-1] :] if marked else []

    def reading(self) -> GroupMemory | None:
        """Return its memory in use and its limit, or None if this process is in no such cgroup."""
        return GroupMemory(_memory_used(self._groups[0]), memory_limit(self._groups)) if self._groups else None
