"""What `launch check` shows."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ..console.layout import table
from ..control.roster import Node
from ..diagnosis.hosts import HostWarning, check
from ..results import Result
from ..text.ranges import fold
from ..text.words import show_size


def collect(nodes: Iterable[Node], result: Result, min_shm: int | None) -> dict[str, Any]:
    nodes = list(nodes)
    found = check({node.label: node.facts for node in nodes if node.facts}, min_shm)
    found += [(node.label, node.problem) for node in nodes if node.problem and (node.label, node.problem) not in found]
    hosts: dict[str, dict[str, Any]] = {}
    for node in nodes:
        facts = {name: value for name, value in (node.facts or {}).items() if name not in ("script", "command")}
        hosts[node.label] = {"host": node.label, "ok": not node.problem, **facts, "findings": []}
    for host, problem in found:
        level = "warning" if isinstance(problem, HostWarning) else "error"
        hosts[host]["findings"].append({"level": level, "cause": problem.cause, "fix": problem.fix})
    return {"version": 1, "ok": result.ok, "hosts": list(hosts.values())}


def as_table(found: dict[str, Any]) -> str:
    groups: dict[tuple[object, ...], list[str]] = {}
    for host in found["hosts"]:
        state = "FAILED" if not host["ok"] else "warning" if host["findings"] else "ok"
        cells: list[object] = ["-"] * 6
        if "ranks" in host:
            shm = f"{show_size(host['shm']['free'])} of {show_size(host['shm']['size'])}" if host["shm"] else "-"
            cells = [host["ranks"], host["gpus"], shm, *(version or "-" for version in host["versions"].values())]
        groups.setdefault((state, *cells), []).append(host["host"])
    heading = ("hosts", "state", "ranks", "GPUs", "/dev/shm free", "python", "torch", "deepspeed")
    return table([heading, *((fold(names), *cells) for cells, names in groups.items())])
