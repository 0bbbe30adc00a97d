"""Measuring how many of the cores that a job may use on this machine are idle."""

from __future__ import annotations

import os
import re
import time
from typing import NamedTuple

from . import cgroups
from .procs import read_text


class Cores(NamedTuple):
    usable: float
    free: float


class _Counters(NamedTuple):
    at: float
    idle: float  # seconds, summed over the cores that this process may run on
    used: float  # CPU seconds of the cgroup that has the quota


class CoreMeter:
    """Compares the kernel's counters with those of its last call."""

    def __init__(self) -> None:
        self._before: _Counters | None = None

    def read(self, longest: float) -> Cores | None:
        """Return None unless the last call was within `longest` seconds."""
        allowed, (quota, used) = os.sched_getaffinity(0), cgroups.cpu_quota()
        # A core's fourth and fifth numbers are its ticks without work and waiting for a disk: see proc_stat(5).
        rows = re.findall(r"^cpu(\d+)(?: \d+){3} (\d+) (\d+)", read_text("/proc/stat"), re.M)
        ticks = sum(int(idle) + int(waiting) for core, idle, waiting in rows if int(core) in allowed)
        now = _Counters(time.monotonic(), ticks / os.sysconf("SC_CLK_TCK"), used)
        before, self._before = self._before, now
        if not (before and 0 < (seconds := now.at - before.at) <= longest):
            return None
        free = min((now.idle - before.idle) / seconds, quota - (now.used - before.used) / seconds)
        return Cores(min(len(allowed), quota), max(free, 0))
