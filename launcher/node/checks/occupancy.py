"""The part of the health check that asks what else uses the job's GPUs: other processes, and memory that is not freed.

It runs in the agent. The job's own processes may have started by the time that nvidia-smi answers, and must not be
taken for strangers.
"""

from __future__ import annotations

import glob
import os
import re
import time
from typing import Iterator, NamedTuple

from ..system import procs, programs
from ..system.threads import map_side_by_side
from ..wire.facts import Ailment
from .gpus import Gpus

_FIX = "Find what holds it: fuser -v /dev/nvidia*"
# The seconds to wait for dead ranks' GPU memory to be freed, how much more than before the job may then be in use,
# and how much an idle GPU may always have in use.
_FREE_MEMORY_TIMEOUT, _LEFTOVER_MIB, _IDLE_MIB = 30.0, 512, 1024
# Grace's GPUs, such as the GH200, whose memory Linux manages as a NUMA node. memory.used then includes the page cache,
# and stays high after a process has ended: see nvmlDeviceGetMemoryInfo_v2 in nvml.h.
_IS_A_NUMA_NODE = r"\bG[BH]\d"


class _Use(NamedTuple):
    """What fills one GPU, in MiB."""

    used: int
    total: int
    holders: dict[int, str]  # each process's share by its pid. nvidia-smi may give "[N/A]"


class Occupancy:
    """Looks at who uses these devices. Its methods may block."""

    def __init__(self, gpus: Gpus, devices: list[str]) -> None:
        self._gpus, self._devices = gpus, devices
        self._idle_memory: dict[str, int] = {}  # by device, the MiB in use before the job
        self.stops = 0  # the agent counts here how often it has ended the job's processes

    def before_the_job(self) -> tuple[list[str], list[Ailment]]:
        """Describe the processes of others on these GPUs, and report memory that is in use by no process."""
        stops, uses = self.stops, self._read()
        with programs.helpers() as helpers:
            ours = procs.offspring(helpers)
        has_begun = stops != self.stops or any(map(_has_a_gpu_open, ours))
        busy, ailments = [], []
        for device, use in uses.items():
            strangers = {pid: share for pid, share in use.holders.items() if pid not in ours}
            if has_begun:
                # In a container nvidia-smi gives the host's pids, so only one that is older than the agent is not ours.
                born = procs.started_at(os.getpid())
                strangers = {pid: share for pid, share in strangers.items() if 0 < procs.started_at(pid) < born}
            busy += [f"GPU {device} by pid {pid} ({share} MiB)" for pid, share in strangers.items()]
            if not has_begun and strangers == use.holders:
                self._idle_memory[device] = use.used
                if use.used > max(_IDLE_MIB, use.total // 10) and not use.holders:
                    cause = f"GPU {device} has {use.used} MiB in use, by no process that shows"
                    ailments.append(Ailment(cause, _FIX, is_sure=False))
        return busy, ailments

    def after_an_attempt(self) -> list[Ailment]:
        """Report memory that is still in use. This waits, since the driver takes a while to free a dead rank's."""
        deadline = time.monotonic() + _FREE_MEMORY_TIMEOUT
        while (held := list(self._newly_held())) and time.monotonic() < deadline:
            time.sleep(0.5)
        return held

    def _newly_held(self) -> Iterator[Ailment]:
        for device, use in self._read().items() if self._idle_memory else ():
            if use.used > self._idle_memory.get(device, use.used) + _LEFTOVER_MIB:
                yield Ailment(f"GPU {device} still has {use.used} MiB in use, with the ranks gone", _FIX)

    def _read(self) -> dict[str, _Use]:
        gpus, found = self._gpus, {}
        queries = "--query-gpu=uuid,name,memory.used,memory.total", "--query-compute-apps=gpu_uuid,pid,used_memory"
        memory, processes = map_side_by_side(gpus.smi.table, queries)
        gpus.first_listing()
        rows = gpus.by_device(memory, self._devices)
        for device in self._devices:
            name, used, total = rows.get(device, ("", "", ""))
            holders = {
                int(pid): share for uuid, pid, share in processes.rows if pid.isdigit() and gpus.is_named(device, uuid)
            }
            if (used + total).isdigit() and not re.search(_IS_A_NUMA_NODE, name):
                found[device] = _Use(int(used), int(total), holders)
            else:
                found[device] = _Use(sum(int(share) for share in holders.values() if share.isdigit()), 0, holders)
        return found


def _has_a_gpu_open(pid: int) -> bool:
    return any(procs.read_link(fd).startswith(("/dev/nvidia", "/dev/dxg")) for fd in glob.glob(f"/proc/{pid}/fd/*"))
