"""The finding `slow-rank`, for ranks that are slower than the rest of a running job, or whose GPU is.

Ranks keep in step, so all have the same rate. A slow one shows by being busy while the others wait for it. A `Profile`
gives the share of its time for which a rank was busy, estimated from *glances*: samples of its main thread. No clocks
are compared.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import median_low
from typing import NamedTuple

from ...node.rank.phases import COMPUTE, DATA
from ...node.wire.from_agent import SlowGpu
from ...node.wire.progress import Profile
from ...results import Finding
from .. import kinds
from ..stacks import name_ranks

# How much more of its time a slow rank is busy than the usual one: over the whole period, and in each quarter of it. A
# rank that is 25% slower has an excess of 0.2.
LEAST_EXCESS = 0.09
_LEAST_IN_EACH_QUARTER = 0.04
# Workers that are as slow as the slowest rank's still idle for this share of the time, after a hiccup of that one.
_LEAST_ROOM_OF_WORKERS = 0.25
_MOST_WAITING_FOR_THE_GPU = 0.05
_IN_A_PHASE = {DATA: " at loading data", COMPUTE: " at computing"}
_DATA_ADVICE = "Find out why its batches take longer: look at its shards, its host's disk and its free cores."
_FALSE_ALARMS = 0.001  # the odds that chance alone gives a warning in a healthy job, however large and long


class Slow(NamedTuple):
    ranks: list[int]
    at: str | None
    excess: float  # the share of their time for which these ranks work and the others do not
    may_be_hidden: bool  # by their GPUs' work, so that it costs nothing
    phase: str  # of the line `at`, if that is known


def slow_ranks(typical: Sequence[Profile], busiest: Sequence[Profile], chances: float) -> list[Slow]:
    """Return the ranks that are busier than is usual, by more than chance explains, in every quarter of the period.

    Each host gives the profile of its typical rank and of its busiest. `chances` counts the ranks and the periods
    looked at so far.
    """
    if not typical:
        return []
    usual = sorted(typical, key=_busy)[(len(typical) - 1) // 2]
    # The standard deviations that chance is unlikely to exceed in so many looks, by the Gaussian tail bound.
    sigmas = math.sqrt(2 * math.log(max(chances, 1) / _FALSE_ALARMS))
    # The others cannot go faster than their own workers make batches, however quick the slow rank becomes.
    if (most := 1 - median_low(each.workers_busy for each in typical)) < _LEAST_ROOM_OF_WORKERS:
        return []
    return [
        _slow(each, usual, min(_busy(each) - _busy(usual), most))
        for each in busiest
        if min(_busy(each) - _busy(usual), most)
        >= max(LEAST_EXCESS, sigmas * math.sqrt(_variance(each) + _variance(usual)))
        and all(own - theirs >= _LEAST_IN_EACH_QUARTER for own, theirs in zip(each.busy, usual.busy, strict=False))
    ]


def of_ranks(slow: Slow, host: str, step: int | None) -> Finding:
    who = f"{name_ranks(slow.ranks)} on {host} {'are' if slow.ranks[1:] else 'is'}"
    where = f", mostly at {slow.at}" if slow.at else ""
    loss = f"the others lose about {slow.excess:.0%} of their time to that"
    summary = f"{who} slow{_IN_A_PHASE.get(slow.phase, '')}{where}: {loss}"
    advice = [_DATA_ADVICE] if slow.phase == DATA else kinds.SLOW_RANK.advice
    return Finding(kinds.SLOW_RANK.name, summary, slow.ranks, step, slow.at, [], advice, measured=True)


def of_a_gpu(gpu: SlowGpu, host: str, step: int | None) -> Finding:
    summary = f"rank {gpu.rank} on {host} has a slow GPU (GPU {gpu.device}): {gpu.reason}"
    advice = [f"See nvidia-smi -q -d PERFORMANCE -i {gpu.device} there."]
    return Finding(kinds.SLOW_RANK.name, summary, [gpu.rank], step, advice=advice, measured=True)


def _may_be_hidden(profile: Profile) -> bool:
    """Tell whether a rank's extra work may cost nothing, since its CPU does it while its GPU has enough to do."""
    return (profile.waits_for_its_gpu or 0) > _MOST_WAITING_FOR_THE_GPU


def _busy(profile: Profile) -> float:
    return sum(profile.busy) / max(len(profile.busy), 1)


def _variance(profile: Profile) -> float:
    return abs(_busy(profile) * (1 - _busy(profile))) / max(profile.glances, 1)


def _slow(profile: Profile, usual: Profile, excess: float) -> Slow:
    """Describe a slow rank by the phase, and then the line, in which it spends most time beyond the usual."""
    phases = {**(usual.phase_at or {}), **(profile.phase_at or {})}
    extra = {
        line: profile.busy_at.get(line, 0) - usual.busy_at.get(line, 0) for line in {**profile.busy_at, **usual.busy_at}
    }
    by_phase = {phase: sum(extra[line] for line in extra if phases.get(line) == phase) for phase in phases.values()}
    phase = max(by_phase, key=by_phase.__getitem__, default="")
    at = max((line for line in extra if phases.get(line, "") == phase), key=extra.__getitem__, default=None)
    if phase == DATA and profile.workers_busy > 0.5:  # it waits for its workers
        at = profile.worker_at
    return Slow(sorted(profile.ranks), at, excess, _may_be_hidden(profile), phase)
