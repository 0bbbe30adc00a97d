"""Judging the measurements of the deep check, which tests each device and link under load.

`control/stages/deep_check.py` collects them. This module says which hosts and links are broken, which stops a job, and
which are slow, which is a warning. Slow means far slower than most of the others in the same job.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from ..node.wire.trials import Trial
from ..text.ranges import fold
from ..text.words import show_flops, show_speed
from . import kinds
from .hosts import HostWarning, Problem

Pair = tuple[str, str]  # a host with itself stands for the links between its GPUs
# A GPU is slow below the first share of the usual rate. CPUs and networks are shared and vary more, so they are slow
# only below the second.
_SLOW_GPU_SHARE, _SLOW_SHARE = 0.75, 0.5
_DEVICE_FIX = "Leave the host out with --exclude, and have it checked."
_LINK_FIX = "Check the routes, firewalls and cables between them, and NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME."
_SLOW_DEVICE_FIX = "Every step waits for it. Look for heat, a power limit or another job there."
_SLOW_LINK_FIX = "Every all-reduce waits for it. Check the cables, the ports' speeds and other traffic."
_TCP_FIX = "Check that libibverbs is installed, and NCCL_IB_DISABLE, NCCL_IB_HCA and NCCL_NET."


@dataclass
class Measurements:
    """All that the deep check has measured. Each `Trial` is the best of the tries for one device or link."""

    hosts: list[str]
    with_infiniband: set[str]
    devices: dict[str, list[Trial]] = field(default_factory=dict)
    links: dict[Pair, Trial] = field(default_factory=dict)
    obstacles: dict[str, str] = field(default_factory=dict)  # by host, why some test could not run there
    reduced: set[str] = field(default_factory=set)  # the hosts that tried an all-reduce with another
    on_tcp: set[str] = field(default_factory=set)  # the hosts on which NCCL used TCP to reach another

    def between_hosts(self) -> dict[str, dict[str, Trial]]:
        found: dict[str, dict[str, Trial]] = {host: {} for host in self.hosts}
        for (one, other), trial in self.links.items():
            if one != other:
                found[one][other] = found[other][one] = trial
        return found


def device_name(place: int, trial: Trial) -> str:
    return f"the GPU of local rank {place}" if trial.on_a_gpu else "its CPU"


def broken_hosts(measured: Measurements) -> dict[str, Problem]:
    """Find the hosts that cannot be used. A host is to blame for its links only if none of them works."""
    found = {}
    for host, links in measured.between_hosts().items():
        errors = [trial.error for trial in links.values() if trial.error]
        # Where no all-reduce ran, only the failed connections are on record, so every other host counts as tried.
        tried = len(links) if host in measured.reduced else len(measured.hosts) - 1
        if len(errors) == tried > 1:
            found[host] = Problem(kinds.CHECK_FAILED, f"its links to {fold(links)} are broken: {errors[0]}", _LINK_FIX)
        if (within := measured.links.get((host, host))) and within.error:
            found[host] = Problem(kinds.CHECK_FAILED, f"its GPUs cannot all-reduce: {within.error}", _DEVICE_FIX)
        for place, trial in enumerate(measured.devices.get(host, ())):
            if trial.error:
                cause = f"{device_name(place, trial)} failed: {trial.error}"
                found[host] = Problem(kinds.CHECK_FAILED, cause, _DEVICE_FIX)
    return found


def broken_links(measured: Measurements) -> dict[Pair, Problem]:
    """Find the links that failed, apart from those that a broken host explains."""
    explained = broken_hosts(measured).keys()
    return {
        pair: Problem(kinds.CHECK_FAILED, f"the link between {' and '.join(pair)} is broken: {trial.error}", _LINK_FIX)
        for pair, trial in measured.links.items()
        if trial.error and explained.isdisjoint(pair)
    }


def slow_devices(measured: Measurements) -> Iterator[tuple[str, HostWarning]]:
    every = [trial for trials in measured.devices.values() for trial in trials if trial.rate]
    for on_a_gpu, share in ((True, _SLOW_GPU_SHARE), (False, _SLOW_SHARE)):
        usual = _usual([trial.rate for trial in every if trial.on_a_gpu == on_a_gpu] or [0])
        for host, trials in measured.devices.items():
            for place, trial in enumerate(trials):
                if trial.on_a_gpu == on_a_gpu and 0 < trial.rate < share * usual:
                    speeds = f"{show_flops(trial.rate)}, against {show_flops(usual)} for most"
                    yield host, HostWarning(f"{device_name(place, trial)} is slow: {speeds}", _SLOW_DEVICE_FIX)


def slow_links(measured: Measurements) -> dict[Pair, tuple[str, HostWarning]]:
    """Find the slow links, each with the host to name for it. A host whose best link is slow is named once.

    The usual speed is the median of the hosts' best links. That of all links would not do, since one slow host of four
    already slows half of them.
    """
    working = {pair: trial.rate for pair, trial in measured.links.items() if trial.rate and pair[0] != pair[1]}
    best = {host: pair for pair in sorted(working, key=working.__getitem__) for host in pair}  # the fastest is kept
    usual = _usual([working[pair] for pair in best.values()] or [0])
    slow_hosts = {host for host, pair in best.items() if working[pair] < _SLOW_SHARE * usual}
    tested = Counter(host for pair in working for host in pair)
    found = {}
    for pair, rate in working.items():
        speeds = f"{show_speed(rate)}, against {show_speed(usual)} for most"
        blamed = [host for host in pair if host in slow_hosts and tested[host] > 1]
        if rate < _SLOW_SHARE * usual and not blamed:
            cause = f"the link between {' and '.join(pair)} is slow: {speeds}"
            found[pair] = pair[0], HostWarning(cause, _SLOW_LINK_FIX)
        for host in (host for host in blamed if best[host] == pair):
            found[pair] = host, HostWarning(f"its network is slow: at best {speeds}", _SLOW_LINK_FIX)
    return found | _slow_within(measured)


def _slow_within(measured: Measurements) -> dict[Pair, tuple[str, HostWarning]]:
    """Find the hosts whose GPUs all-reduce slowly among themselves, against hosts with as many GPUs."""
    by_size: dict[int, dict[str, float]] = defaultdict(dict)
    for (host, other), trial in measured.links.items():
        if host == other and trial.rate:
            by_size[len(measured.devices[host])][host] = trial.rate
    found = {}
    for rates in by_size.values():
        usual = _usual(rates.values())
        for host in (host for host, rate in rates.items() if rate < _SLOW_SHARE * usual):
            cause = f"its GPUs all-reduce slowly: {show_speed(rates[host])}, against {show_speed(usual)} for most"
            found[host, host] = host, HostWarning(cause, "Check nvidia-smi nvlink -s and nvidia-smi topo -m.")
    return found


def warnings(measured: Measurements) -> list[tuple[str, HostWarning]]:
    found = [*slow_devices(measured), *slow_links(measured).values()]
    for host in measured.hosts:
        if host in measured.on_tcp and host in measured.with_infiniband:
            found.append((host, HostWarning("NCCL has fallen back to TCP, although InfiniBand is up", _TCP_FIX)))
        if obstacle := measured.obstacles.get(host):
            fix = "It needs the ranks' torch (--python, --setup), and free GPUs."
            found.append((host, HostWarning(f"the deep check could not test all of it: {obstacle}", fix)))
    return found


def _usual(rates: Iterable[float]) -> float:
    """Return the median, and of two in the middle the higher: a slow one must not set the standard."""
    ordered = sorted(rates)
    return ordered[len(ordered) // 2]
