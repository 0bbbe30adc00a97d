"""Keeps what a job's ranks have used of time and memory, over all its attempts. It runs in the controller.

The hosts send tallies. From them come the shares and the peak memory in the report, and most of the run's series. All
that is kept here is bounded, however long the job runs.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

from ..archive.series import Point, RankTime
from ..node.rank.phases import COMMUNICATION, COMPUTE, PHASES
from ..node.wire import stacks
from ..node.wire.from_agent import Tally
from ..node.wire.progress import RankTally
from ..results import PeakMemory
from .roster import Node

_POINT_PERIOD = 1.9
MOST_POINTS, _LATEST_POINTS = 1000, 100  # the latest are not thinned
_MOST_STACKS = 1500


class Usage:
    def __init__(self) -> None:
        self.points: list[Point] = []
        self._unsure_earlier: list[str] = []
        self._stacks: dict[str, float] = {}
        self._earlier: dict[int, RankTime] = {}  # by rank, of the attempts that are over
        self._current: dict[int, tuple[str, RankTally]] = {}  # by rank, its host and its latest tally
        self._fullest: PeakMemory | None = None  # the host that has come nearest to its limit
        self._memory = 0  # the most on one host since the last point

    def hear(self, node: Node, tally: Tally) -> None:
        for each in tally.ranks:
            if each.rank in node.ranks:
                self._current[each.rank] = node.label, each
        stacks.add_to(self._stacks, tally.stacks, _MOST_STACKS)
        self._memory = max(self._memory, tally.memory)
        if tally.memory and tally.memory_limit:
            peak = PeakMemory(node.label, tally.memory, tally.memory_limit)
            self._fullest = max(filter(None, (self._fullest, peak)), key=_fullness)

    def is_due_a_point(self, now: float) -> bool:
        return not self.points or now >= self.points[-1].at + _POINT_PERIOD

    def add_a_point(self, now: float, intervals: int, stepping: float) -> None:
        self.points.append(Point(round(now, 2), intervals, round(stepping, 3), self._memory))
        self._memory = 0
        if len(self.points) > MOST_POINTS:
            self.points[:-_LATEST_POINTS] = thinned(self.points[:-_LATEST_POINTS], MOST_POINTS // 2)

    def unsure(self) -> list[str]:
        """Name the phases whose time a GPU may hide."""
        splits = (tally.split for _, tally in self._current.values())
        return sorted({*self._unsure_earlier, *(phase for split in splits if split for phase in split.unsure)})

    def end_the_attempt(self) -> None:
        self._unsure_earlier = self.unsure()
        self._earlier, self._current = {each.rank: each for each in self.ranks()}, {}

    def ranks(self) -> list[RankTime]:
        found = dict(self._earlier)
        for rank, (host, tally) in self._current.items():
            before = found.get(rank) or RankTime(rank, host, {}, 0, 0, 0)
            seconds = summed([before.seconds, tally.split.seconds if tally.split else {}])
            gpu = max((before.gpu_peak, before.gpu_total), (tally.gpu_peak, tally.gpu_total))
            found[rank] = RankTime(rank, host, seconds, max(before.peak, tally.peak), *gpu)
        return [found[rank] for rank in sorted(found)]

    def stacks(self) -> dict[str, float]:
        return {stack: round(seconds, 3) for stack, seconds in stacks.thinned(self._stacks, _MOST_STACKS).items()}

    def mostly_at(self, phase: str) -> str | None:
        """Return the line that has most of a phase's time, if one has."""
        by_line: dict[str | None, float] = defaultdict(float)
        for stack, seconds in self._stacks.items():
            if stack.startswith(f"{phase};"):
                by_line[next((frame for frame in reversed(stack.split(";")) if ":" in frame), None)] += seconds
        half = sum(by_line.values()) / 2
        return next((line for line, seconds in by_line.items() if seconds > half), None)

    def peaks(self, ranks: Sequence[RankTime]) -> tuple[PeakMemory | None, PeakMemory | None]:
        """Return the fullest host, and the fullest GPU of these ranks."""
        gpus = (PeakMemory(each.host, each.gpu_peak, each.gpu_total, each.rank) for each in ranks if each.gpu_total)
        return self._fullest, max(gpus, key=_fullness, default=None)


def _fullness(peak: PeakMemory) -> float:
    return peak.used / peak.limit


def summed(splits: Sequence[dict[str, float]]) -> dict[str, float]:
    """Add up seconds by phase. If one split counts communication as compute, the sum does."""
    known = [each for each in splits if each]
    total = {phase: round(sum(each.get(phase, 0) for each in known), 3) for phase in PHASES if known}
    if any(COMMUNICATION not in each for each in known):
        total[COMPUTE] += total.pop(COMMUNICATION)
    return total


def shares_of(splits: Sequence[dict[str, float]], least_seconds: float = 2.0) -> dict[str, float | None] | None:
    """Return each phase's share of the time in these splits, or None if they are too short to tell."""
    total = summed(splits)
    if not any(sum(each.values()) >= least_seconds for each in splits):
        return None
    return {phase: round(total[phase] / sum(total.values()), 3) if phase in total else None for phase in PHASES}


def thinned(points: Sequence[Point], most: int) -> list[Point]:
    """Keep the first point, and the last in each of at most `most` equal stretches, with the highest memory in that."""
    # With powers of two, the stretches of each thinning are made of whole ones of the last.
    stretch, kept = 2 ** math.ceil(math.log2(max(points[-1].at, 1) / most)), {-1: points[0]}
    for point in points[1:]:
        place = int(point.at / stretch)
        memory = max(point.memory, kept[place].memory if place in kept else 0)
        kept[place] = Point(**{**vars(point), "memory": memory})
    return list(kept.values())
