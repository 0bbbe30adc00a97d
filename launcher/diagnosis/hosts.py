"""Trouble with whole hosts, as opposed to single ranks.

`check` judges the facts that each node's agent reports before a job starts. A `Problem` makes a host unusable, and a
`HostWarning` does not. `verdict` turns the problems of one or more hosts into the job's verdict.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

from ..node.system.wording import first_few
from ..node.wire.facts import GPU_FIX, Facts
from ..results import Verdict
from ..text.ranges import fold
from ..text.words import plural, show_size
from . import kinds
from .kinds import Kind

_SMALL_SHM = 1 << 30
_SCRIPT = "the script's content"
_SHM_FIX = "docker: --shm-size=8g. Kubernetes: a memory emptyDir at /dev/shm. Or remove old files from it."


class Problem(NamedTuple):
    """Why a host cannot be used."""

    kind: Kind
    cause: str
    own_fix: str = ""  # advice in place of the kind's
    sudden: bool = False  # its link closed, and nothing said why

    @property
    def fix(self) -> str:
        return self.own_fix or self.kind.fix


def closed_link(error: str, otherwise: str = "its link closed", fix: str = "") -> Problem:
    return Problem(kinds.HOST_LOST, error or otherwise, fix, sudden=not error)


class HostWarning(NamedTuple):
    """What is amiss on a host that is still used."""

    cause: str
    fix: str


Finding = TypeVar("Finding", Problem, HostWarning)


def check(facts: Mapping[str, Facts], min_shm: int | None, script: str = "") -> list[tuple[str, Problem | HostWarning]]:
    """Judge each host's facts, and compare the hosts. Refuse only what cannot work, and warn about the rest."""
    found = [(host, problem) for host, each in facts.items() for problem in _check_one(each, min_shm)]
    versions = {host: each.versions for host, each in facts.items() if each.versions.python}  # where they were read
    traits = {
        _SCRIPT: {host: each.script for host, each in facts.items()},
        "python": {host: each.python for host, each in versions.items()},
        "torch": {host: each.torch or "missing" for host, each in versions.items()},
        "deepspeed": {host: each.deepspeed or "missing" for host, each in versions.items()},
        "the script's argument list": {host: each.command for host, each in facts.items()},
    }
    for trait, by_host in traits.items():
        counts = Counter(filter(None, by_host.values()))
        usual = counts.most_common(1)[0][0] if counts else ""
        usual_hosts = fold(host for host, value in by_host.items() if value == usual) if len(counts) > 1 else ""
        for host, value in by_host.items():
            if value and value != usual:
                # The traits with a space in their name are about the script, and their values are not shown.
                odd = f"{trait} differs from" if " " in trait else f"{trait} is {value}, against {usual} on"
                which = f" ({script})" if script and trait == _SCRIPT else ""
                found.append(
                    (host, HostWarning(f"{odd} {usual_hosts}{which}", "Make the hosts alike, unless that is meant."))
                )
    if with_gpus := fold(host for host, each in facts.items() if each.gpus):
        counted = {host: each for host, each in facts.items() if each.gpus_are_counted}
        without_gpus = (host for host, each in counted.items() if not (each.gpus or each.gpu_fault or each.gpu_doubt))
        found += ((host, HostWarning(f"it shows no GPU, unlike {with_gpus}", GPU_FIX)) for host in without_gpus)
    machines: dict[str, str] = {}
    for host, each in facts.items():
        if (twin := machines.setdefault(each.machine, host)) != host and each.gpus:
            found.append((host, HostWarning(f"it is the same machine as {twin}, with the same GPUs", "List it once.")))
    return found


def _check_one(facts: Facts, min_shm: int | None) -> Iterator[Problem | HostWarning]:
    shm, disk = facts.shm, facts.disk
    shm_finding = functools.partial(Problem, kinds.CHECK_FAILED) if min_shm else HostWarning
    if not shm or not shm.writable:
        yield shm_finding(f"/dev/shm is {'not writable' if shm else 'missing'}", "Mount a writable tmpfs there.")
    elif shm.free < (_SMALL_SHM if min_shm is None else min_shm):
        need = (
            f"less than --min-shm {show_size(min_shm)}" if min_shm else "so DataLoader workers or NCCL may get SIGBUS"
        )
        free = show_size(shm.free >> 20 << 20)  # rounded down to MiB, so that similar hosts share one line
        yield shm_finding(f"/dev/shm has {free} of {show_size(shm.size)} free, {need}", _SHM_FIX)
    if facts.gpu_fault:
        yield HostWarning(facts.gpu_fault, GPU_FIX)
    if facts.gpu_doubt:
        yield HostWarning(facts.gpu_doubt, "If the job is meant to use none, set CUDA_VISIBLE_DEVICES to nothing.")
    if facts.ranks > facts.gpus > 0:
        cause = f"{facts.ranks} ranks but only {plural(facts.gpus, 'GPU')}"
        yield HostWarning(cause, "NCCL needs a GPU for each rank: lower --nproc-per-node or the slots.")
    if facts.busy_gpus:
        yield busy_gpus(facts.busy_gpus)
    if disk and (low := low_disk(disk.path, disk.free)):
        yield low
    if facts.open_files < 4096:
        cause = f"the limit on open files is {facts.open_files}, which DataLoader workers can exhaust"
        yield HostWarning(cause, "Raise the hard limit (`ulimit -Hn`), in limits.conf or docker's --ulimit nofile.")
    if facts.infiniband and facts.locked_memory is not None and facts.locked_memory < 1 << 30:
        cause = f"the limit on locked memory is {show_size(facts.locked_memory)}, too low for InfiniBand"
        yield HostWarning(cause, "Make `ulimit -l` unlimited, in limits.conf or with docker's --ulimit memlock=-1.")


def busy_gpus(holders: Sequence[str]) -> HostWarning:
    cause = f"GPUs are already in use: {first_few(list(holders), 3)}"
    return HostWarning(cause, "Stop those processes, or pick other GPUs with --include.")


def low_disk(path: str, free: int) -> HostWarning | None:
    if free >= 1 << 30:
        return None
    return HostWarning(f"the disk under {path} has only {show_size(free >> 20 << 20)} free", "Free some space.")


def folded(found: Iterable[tuple[str, Finding]]) -> list[tuple[str, Finding]]:
    """Join the hosts that have equal findings, under one name such as `node[1-31]`."""
    groups: dict[Finding, list[str]] = {}
    for host, problem in found:
        groups.setdefault(problem, []).append(host)
    return [(fold(hosts), problem) for problem, hosts in groups.items()]


def verdict(found: list[tuple[str, Problem]], stage: str, ranks: Iterable[int] = ()) -> Verdict:
    """Return the verdict for hosts that cannot be used. `ranks` are those that ran on them."""
    seen = {problem.kind for _, problem in found}
    if away := next((problem for _, problem in found if problem.kind == kinds.LAUNCHER_AWAY), None):
        return away.kind.verdict(away.cause, stage)  # no host is to blame
    kind = next((each for each in kinds.ALL.values() if each.host_is_absent and each in seen), found[0][1].kind)
    hosts = list(dict.fromkeys(host for host, _ in found))
    groups, ranks = folded(found), sorted(ranks)
    what = kind.wording if kind.is_about_hosts else kinds.CHECK_FAILED.wording
    if len(seen) > 1:
        what = "cannot be used"
    elif kind == kinds.HOST_OOM:
        what = "likely ran out of memory"
    elif len(hosts) > 1 and kind.plural_wording:
        what = kind.plural_wording
    summary = f"{fold(hosts)} {what}"
    return Verdict(
        kind=kind.name,
        summary=summary if groups[1:] else f"{summary}: {groups[0][1].cause}",
        stage="connect" if kind == kinds.HOST_UNREACHABLE else stage,
        host=hosts[0],
        rank=ranks[0] if ranks else None,
        hosts=hosts,
        ranks=ranks,
        measured=kind != kinds.HOST_OOM,
        evidence=[f"{names}: {problem.cause}" for names, problem in groups] if groups[1:] else [],
        advice=[
            f"{fold(host for host, problem in found if problem.fix == fix)}: {line}" if groups[1:] else line
            for fix in dict.fromkeys(problem.fix for _, problem in found)
            for line in fix.splitlines()
        ],
        exit_code=kind.exit_status,
    )
