"""Summing up how a node's ranks wait for their data, for the controller's rule in diagnosis/findings/hunger.py.

Ranks keep in step, so where all loaders are too slow, often only the slowest rank is seen to wait for its own. The rest
wait for that rank. So it also matters how busy each rank's workers are.
"""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple, Sequence

from ..rank.phases import DATA
from ..system.cores import CoreMeter
from ..wire.progress import Hunger, Loading, Sample
from .history import History
from .totals import Totals
from .workers import Workload

_LEAST_WAIT, _LEAST_BUSY = 0.05, 0.3  # a node sends nothing unless a rank waits, or its workers are busy, this much
_RARELY_WAITS_FOR_ITS_GPU = 0.05


class _Rank(NamedTuple):
    number: int
    samples: list[Sample]
    waits: list[float]  # the share of each quarter that it lost to data
    workload: Workload | None
    is_measured: bool

    @property
    def wait(self) -> float:
        return sum(self.waits) / len(self.waits)

    @property
    def workers_busy(self) -> float:
        return self.workload.busy if self.workload else 0


class HungerMeter:
    def __init__(self) -> None:
        self._cores = CoreMeter()

    def read(self, histories: Sequence[History], now: float, shortest: float) -> Hunger | None:
        """Sum up the ranks that have trained steadily for at least `shortest` seconds."""
        ranks = [rank for history in histories if (rank := _rank(history, now, shortest))]
        if not any(each.wait >= _LEAST_WAIT or each.workers_busy >= _LEAST_BUSY for each in ranks):
            return None
        if not (cores := self._cores.read(longest=shortest)):
            return None
        seconds = now - min(history.since for history in histories if history.since)
        return Hunger(
            [each.number for each in ranks], [round(each.wait, 3) for each in ranks],
            [round(each.workers_busy, 3) for each in ranks], [max(each) for each in zip(*(r.waits for r in ranks))],
            seconds, _loading(max(ranks, key=lambda each: each.wait), seconds), *cores,
        )  # fmt: skip


def _rank(history: History, now: float, shortest: float) -> _Rank | None:
    if not (quarters := history.quarters(now, shortest)):
        return None
    samples = [sample for quarter in quarters for sample in quarter]
    lost_share = Totals(samples).lost_share_of_data
    if lost_share is None:  # but a rank that is never ahead of its GPU loses all that it waits
        waits_for_its_gpu = sum(each.waits_for_its_gpu for each in samples) / sum(each.glances for each in samples)
        lost_share = 1 if waits_for_its_gpu < _RARELY_WAITS_FOR_ITS_GPU else None
    waits = [round(_share_of_data(quarter) * (1 if lost_share is None else lost_share), 3) for quarter in quarters]
    return _Rank(history.rank, samples, waits, history.workload(now), lost_share is not None)


def _share_of_data(samples: list[Sample]) -> float:
    spent = [(phase, sum(lines.values())) for each in samples for phase, lines in (each.spent or {}).items()]
    return sum(seconds for phase, seconds in spent if phase == DATA) / (sum(seconds for _, seconds in spent) or 1)


def _loading(rank: _Rank, seconds: float) -> Loading:
    by_line: dict[str, float] = defaultdict(float)
    for sample in rank.samples:
        for line, each in (sample.spent or {}).get(DATA, {}).items():
            by_line[line] += each
    at = max(by_line, key=by_line.__getitem__, default="")
    loading = Loading(at, rank.samples[-1].framework, rank.is_measured, None)
    fetches = [sample.fetching for sample in rank.samples if sample.fetching]
    fetch_seconds = sum(each.seconds for each in fetches)
    with_workers, passes = [each for each in fetches if each.workers], sum(each.passes for each in fetches)
    is_in_fetches = fetch_seconds > sum(by_line.values()) / 2
    # Starting and ending workers takes time outside the fetches.
    if not (rank.workload or is_in_fetches or (with_workers and passes >= 2)):
        return loading
    if longest := max(fetches if is_in_fetches else with_workers, key=lambda each: each.seconds, default=None):
        loading.workers, loading.loader_at = longest.workers, longest.at
        loading.cpu_share = sum(each.cpu_seconds for each in fetches) / (fetch_seconds or 1)
        loading.pass_seconds = seconds / passes if passes >= 2 and longest.workers else None
    if rank.workload and loading.workers != 0:
        loading.working, _, loading.cpu_share, loading.worker_at = rank.workload
        loading.workers = loading.workers or loading.working
    return loading
