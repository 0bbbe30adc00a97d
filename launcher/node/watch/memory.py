"""The probe behind `memory-growth`: it follows the memory of a node's ranks, and of the processes that they start.

It runs in the agent, and reads /proc in a thread. Only anonymous and shared memory count, since the kernel frees the
page cache by itself. Growth counts if the *floor*, the least in each quarter of a period, rises from each quarter to
the next and does not level off, as warm-up does.
"""

from __future__ import annotations

import re
from collections import deque
from typing import Callable, NamedTuple, Sequence

from ..system import cgroups, procs
from ..system.threads import or_none
from ..wire import from_agent
from ..wire.observations import Growth
from ..wire.outbox import Outbox
from ..wire.progress import Sample

_SHORTEST_PERIOD, _LONGEST_PERIOD, _MOST_READINGS = 0.9, 10.0, 512  # so that up to 85 minutes are looked at
_QUARTERS, _LEAST_READINGS, _LEAST_BYTES = 4, 6, 64 << 20
# Growth is pressing if the limit is this many times as far ahead as it has lasted. The longer it has, the surer it is.
_HORIZON, _EARLY_HORIZON, _EARLY_SECONDS = 30, 3, 20.0
_STANDSTILL_SECONDS = 60.0  # for which a host that is short of memory may stand still before its OOM killer acts
_STEADY = 0.7  # a rate that falls below this share of what it was is levelling off
_LEAST_SHARE = 0.1  # of the fastest growth, for a rank to be named


class Reading(NamedTuple):
    """The node's memory at one moment, in bytes."""

    at: float
    steps: int
    used: dict[tuple[int, bool], int]  # by rank, and by whether it is that of the rank's workers
    room: int
    limit: int


def growth_in(readings: Sequence[Reading], first_epoch_left: float = float("inf"), since: float = 0) -> Growth | None:
    """Return the growth that lasts up to the latest reading, if there is any. Pressing growth first, then the longest.

    `first_epoch_left` is the seconds until the first epoch ends, if that is known. A cache grows until then.
    Readings from before the time `since` only show how high the memory has been.
    """
    counts, series = [sum(each.at >= since for each in readings)], _series(readings)
    while counts[-1] * 2 // 3 >= _LEAST_READINGS:
        counts.append(counts[-1] * 2 // 3)
    periods = (_growth_over(readings, series, count, first_epoch_left) for count in counts if count >= _LEAST_READINGS)
    return max(filter(None, periods), key=lambda growth: (growth.is_pressing, growth.seconds), default=None)


def _growth_over(
    readings: Sequence[Reading], series: dict[tuple[int, bool], list[int]], count: int, first_epoch_left: float
) -> Growth | None:
    """Return the growth over the last `count` readings, if there is any."""
    before, first, last = readings[max(len(readings) - 2 * count, 0)], readings[-count], readings[-1]
    rates = {key: each for key, sizes in series.items() if (each := _rate(readings, sizes, count))}
    rate, seconds = sum(rates.values()), last.at - first.at
    if rate * seconds < _LEAST_BYTES or last.steps == first.steps:
        return None
    rise_before = sum(first.used.get(key, 0) - before.used.get(key, 0) for key in rates)
    is_settled = seconds >= _EARLY_SECONDS and _STEADY * rise_before <= rate * (first.at - before.at)
    is_pressing = last.room / rate < min(seconds * (_HORIZON if is_settled else _EARLY_HORIZON), first_epoch_left)
    in_workers = sum(each for (_, is_workers), each in rates.items() if is_workers) > rate / 2
    rates = {key: each for key, each in rates.items() if key[1] == in_workers}
    named = [key for key, each in rates.items() if each >= _LEAST_SHARE * max(rates.values())]
    ranks, size = sorted(rank for rank, _ in named), max(last.used[key] for key in named)
    return Growth(ranks, in_workers, rate, seconds, last.steps - first.steps, size, last.room, last.limit, is_pressing)


def _series(readings: Sequence[Reading]) -> dict[tuple[int, bool], list[int]]:
    return {key: [each.used.get(key, 0) for each in readings] for key in readings[-1].used}


def _rate(readings: Sequence[Reading], sizes: list[int], count: int) -> float:
    """Return the bytes a second by which the last `count` sizes rise, or 0 unless they do so steadily."""
    edges = [len(sizes) - count + count * quarter // _QUARTERS for quarter in range(_QUARTERS + 1)]
    floors = [(readings[start].at, min(sizes[start:end])) for start, end in zip(edges, edges[1:])]
    rates = [(size - before) / (at - since) for (since, before), (at, size) in zip(floors, floors[1:])]
    mean = (floors[-1][1] - floors[0][1]) / (floors[-1][0] - floors[0][0])
    is_steady = min(rates) > 0.4 * mean > 0 and rates[-1] > _STEADY * rates[0]
    # What has been as high before, and has come down again, is a buffer that fills and empties.
    is_higher = max(sizes[edges[-2] :]) - max(sizes[: edges[-2]]) > (floors[-1][1] - floors[0][1]) / 8
    return mean if is_steady and is_higher else 0.0


class MemoryWatch:
    """Watches one attempt's ranks. `pids` returns the process ids of those that run, by rank."""

    def __init__(self, outbox: Outbox, pids: Callable[[], dict[int, int]]) -> None:
        self._outbox, self._loop, self._pids = outbox, outbox.loop, pids
        self._readings: deque[Reading] = deque(maxlen=_MOST_READINGS)
        self._growth: Growth | None = None  # the latest that was seen
        self._due_at = self._grew_at = self._since = 0.0
        self._ranks = 0
        self._told: Growth | None = None  # what the user has been warned of, while it lasts
        self._is_reading = self._has_ended = self._was_in_the_first_epoch = False

    def tick(self, sample: Sample) -> None:
        """Take a reading if one is due. Call this regularly once there are steps, with a rank's latest sample."""
        pids, now = self._pids(), self._loop.now
        self._ranks = max(self._ranks, len(pids))
        # Once a rank has gone, what the others do says nothing of why.
        if now >= self._due_at and not self._is_reading and len(pids) == self._ranks:
            self._is_reading = True
            read = or_none(lambda: Reading(now, sample.steps, _used_by(pids), *cgroups.memory_room()))
            self._loop.background(read, lambda reading: self._judge(reading, sample))

    def _judge(self, reading: Reading | None, sample: Sample) -> None:
        self._is_reading, share = False, sample.first_epoch
        if not reading or self._has_ended or len(self._pids()) < self._ranks:
            return
        stepping = sample.last_step_at - sample.first_step_at
        self._due_at = reading.at + min(max(stepping / 60, _SHORTEST_PERIOD), _LONGEST_PERIOD)
        if self._was_in_the_first_epoch and not share:
            self._since = reading.at  # what has grown so far may be a cache, which is full by now
        self._was_in_the_first_epoch = bool(share)
        self._readings.append(reading)
        first_epoch_left = 1.2 * stepping * (1 - share) / share if share else float("inf")
        growth = growth_in(list(self._readings), first_epoch_left, self._since)
        if growth or reading.at > self._grew_at + _STANDSTILL_SECONDS:
            self._growth, self._grew_at = growth, reading.at
        if growth and growth.is_pressing and not self._told:
            self._told = growth
            self._outbox.send(from_agent.Grows(growth))
        elif self._told and self._has_levelled_off(self._told):
            self._told = self._growth = None
            self._outbox.send(from_agent.Grows(None))

    def _has_levelled_off(self, told: Growth) -> bool:
        """Tell whether steps have gone on without growth, for half as long as that had lasted, and at no new height."""
        last = self._readings[-1]
        lately = [each for each in self._readings if each.at >= last.at - told.seconds / 2 - _SHORTEST_PERIOD]
        sizes = [sum(each.used.get((rank, told.in_workers), 0) for rank in told.ranks) for each in lately]
        is_flat = max(sizes) - sizes[0] < 0.1 * told.rate * (last.at - lately[0].at)
        return is_flat and last.steps - lately[0].steps >= told.steps / 3

    def finish(self) -> None:
        """Send the latest growth, however slight, since the attempt may have run out of memory."""
        self._has_ended = True
        if self._growth:
            self._outbox.send(from_agent.Grows(Growth(**{**vars(self._growth), "is_pressing": False})))


def _used_by(pids: dict[int, int]) -> dict[tuple[int, bool], int]:
    used, family = {}, procs.children_by_parent()
    for rank, pid in pids.items():
        used[rank, False] = _size(pid, "Anon|Shmem")
        # A worker's batches are in memory that it shares with the rank, so they are counted there.
        used[rank, True] = sum(_size(each, "Anon") for each in procs.descendants_in(family, pid))
    return used


def _size(pid: int, sorts: str) -> int:
    return 1024 * sum(map(int, re.findall(rf"^Rss(?:{sorts}):\s*(\d+)", procs.read_text(f"/proc/{pid}/status"), re.M)))
