"""Choosing the CPUs that each of a node's ranks may use, for a job that asks to bind its ranks.

The agent reads the machine's topology from sysfs. Memory needs no binding of its own, since Linux allocates it beside
the CPU that first touches it: see "local allocation" in set_mempolicy(2).
"""

from __future__ import annotations

import glob
import os

from ..system.private_dir import NodeError
from ..system.procs import read_text

SYSFS = "/sys/devices/system"


def cpu_list(text: str) -> list[int]:
    """Parse the kernel's notation for a set of CPUs, as in `0-3,8`."""
    spans = [part.partition("-") for part in text.strip().split(",") if part]
    return [cpu for low, _, high in spans for cpu in range(int(low), int(high or low) + 1)]


def plan(mode: str, ranks: int, gpu_nodes: list[int], cores: list[int], allowed: set[int]) -> list[list[int]]:
    """Return the CPUs of each rank, out of those `allowed`.

    The mode "cores" divides `cores`, or else the physical cores, among the ranks. In the others a rank gets the NUMA
    node of its GPU (from `gpu_nodes`), or that node's "socket", or an "exclusive" share of its cores, or one
    "core-complex" of it, which shares an L3 cache. Without GPUs, ranks are spread evenly over the NUMA nodes.
    """
    if mode == "cores":
        if not allowed.issuperset(cores):
            raise NodeError(f"CPU {min(set(cores) - allowed)} is not available", "Correct --bind_core_list.")
        physical = [[cpu] for cpu in cores] or [core[:1] for core in _groups(allowed, "topology/thread_siblings_list")]
        return [_share(physical, rank, ranks) for rank in range(ranks)]
    listed = {int(path.rpartition("node")[2]): path for path in glob.glob(SYSFS + "/node/node[0-9]*")}
    nodes = {node: allowed.intersection(cpu_list(read_text(path + "/cpulist"))) for node, path in listed.items()}
    nodes = {node: cpus for node, cpus in sorted(nodes.items()) if cpus} or {0: allowed}
    # The NUMA node of each rank.
    numa_nodes = (
        gpu_nodes[:ranks] if len(gpu_nodes) >= ranks else [[*nodes][r * len(nodes) // ranks] for r in range(ranks)]
    )
    result = []
    for rank, numa_node in enumerate(numa_nodes):
        cpus, index_on_node = nodes.get(numa_node, allowed), numa_nodes[:rank].count(numa_node)
        if mode == "socket":
            sockets = _groups(allowed, "topology/physical_package_id")
            cpus = {cpu for socket in sockets if cpus.intersection(socket) for cpu in socket}
        elif mode == "exclusive":
            cpus = set(
                _share(_groups(cpus, "topology/thread_siblings_list"), index_on_node, numa_nodes.count(numa_node))
            )
        elif mode == "core-complex":
            caches = _groups(cpus, "cache/index3/shared_cpu_list")
            cpus = set(caches[index_on_node % len(caches)])
        result.append(sorted(cpus))
    return result


def _groups(cpus: set[int], attribute: str) -> list[list[int]]:
    """Group the CPUs that have the same value of a sysfs attribute, such as the threads of one core."""
    groups: dict[str, list[int]] = {}
    for cpu in sorted(cpus):
        # Where sysfs has no such attribute, each CPU counts as a core of its own, and all share one socket or cache.
        fallback = str(cpu) if "siblings" in attribute else ""
        groups.setdefault(read_text(os.path.join(SYSFS, f"cpu/cpu{cpu}", attribute)) or fallback, []).append(cpu)
    return list(groups.values())


def _share(cores: list[list[int]], index: int, count: int) -> list[int]:
    """Divide the cores into `count` equal parts, and return the CPUs of one."""
    each = len(cores) // count
    if not each:
        raise NodeError(f"{count} ranks cannot share {len(cores)} cores", "Start fewer ranks, or do not bind them.")
    return [cpu for core in cores[index * each : (index + 1) * each] for cpu in core]
