"""Formats the result of `launch check`, as a table or as JSON.

For each host it has the facts that the host reported, such as its GPUs and versions, and the findings about it:
problems, which fail the check, and warnings. `measured` is the result of --deep, which deep_findings.py formats.
"""

from __future__ import annotations

import json
from collections.abc import Sequence

from ..console.tables import table
from ..control.roster import Node
from ..diagnosis import fitness, kinds
from ..diagnosis.fitness import Measurements
from ..diagnosis.hosts import HostWarning, Problem, check
from ..node.wire.facts import Facts
from ..text.ranges import fold
from ..text.words import show_size
from . import deep_findings

Findings = dict[str, list[Problem | HostWarning]]  # by host
_FACTS_LEFT_OUT_OF_JSON = ("script", "command", "lead_python", "gpu_fault", "gpu_doubt", "gpus_are_counted", "health")


def collect(nodes: Sequence[Node], min_shm: int | None, measured: Measurements | None) -> Findings:
    """Gather each host's problems and warnings, from its facts, the deep check, its health check and its connection."""
    findings: Findings = {node.label: [] for node in nodes}
    for host, finding in check({node.label: node.facts for node in nodes if node.facts}, min_shm):
        findings[host].append(finding)
    if measured:
        for host, warning in fitness.warnings(measured):
            findings[host].append(warning)
        for pair, problem in fitness.broken_links(measured).items():
            for host in pair:
                findings[host].append(problem)
    for node in nodes:
        for each in node.ailments:  # what the host's health check found
            failure = Problem(kinds.CHECK_FAILED, each.cause, each.fix)
            findings[node.label].append(failure if each.is_sure else HostWarning(each.cause, each.fix))
        if node.problem:
            other_findings = [each for each in findings[node.label] if each.cause != node.problem.cause]
            findings[node.label] = [*other_findings, node.problem]
    return findings


def as_json(nodes: Sequence[Node], findings: Findings, ok: bool, measured: Measurements | None) -> str:
    hosts = []
    for node in nodes:
        facts = vars(node.facts) if node.facts else {}
        shown = {name: value for name, value in facts.items() if name not in _FACTS_LEFT_OUT_OF_JSON}
        listed = [
            {"level": "error" if isinstance(each, Problem) else "warning", "cause": each.cause, "fix": each.fix}
            for each in findings[node.label]
        ]
        hosts.append({"host": node.label, "ok": not node.problem, **shown, "findings": listed})
    deep = {"deep": deep_findings.as_data(measured)} if measured else {}
    return json.dumps({"version": 1, "ok": ok, "hosts": hosts, **deep}, indent=1, default=vars) + "\n"


def as_table(nodes: Sequence[Node], findings: Findings, measured: Measurements | None) -> str:
    """Return a table in which hosts with the same state and facts share a row, and below it the deep check's table."""
    groups: dict[tuple[object, ...], list[str]] = {}
    for node in nodes:
        state = "FAILED" if node.problem else "warning" if findings[node.label] else "ok"
        cells = _cells(node.facts) if node.facts else ("-",) * 6
        groups.setdefault((state, *cells), []).append(node.label)
    heading = ("hosts", "state", "ranks", "GPUs", "/dev/shm free", "python", "torch", "deepspeed")
    text = table([heading, *((fold(names), *cells) for cells, names in groups.items())])
    return f"{text}\n{deep_findings.as_table(measured)}" if measured and measured.hosts else text


def _cells(facts: Facts) -> tuple[object, ...]:
    shm = f"{show_size(facts.shm.free)} of {show_size(facts.shm.size)}" if facts.shm else "-"
    versions = facts.versions
    return facts.ranks, facts.gpus, shm, versions.python or "-", versions.torch or "-", versions.deepspeed or "-"
