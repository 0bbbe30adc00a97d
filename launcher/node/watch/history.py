"""One rank's recent samples, as the agent keeps them, and the figures that follow from them.

A watcher inside the rank *glances* at its main thread many times a second, and sends a `Sample` twice a second: the
count of steps, and at which lines the glances found the rank busy, rather than waiting for other ranks. From those come
its rate of steps, the split of its time, and the `Profile` by which the controller finds a slow rank.
"""

from __future__ import annotations

import time
from collections import deque
from typing import Counter

from ..rank.phases import COMMUNICATION
from ..wire.progress import Profile, RankProgress, Sample, Saves, Split
from .totals import Totals
from .workers import Workers, Workload

QUARTERS = 4
_MOST_LINES = 12  # lines of code that a profile lists
_RATE_WINDOW = 10.0  # seconds over which the rate of steps is measured
_MOST_IN_BURSTS = 0.25  # of the glances, for the rest to say how busy a rank is
_BURST_SHARE = 0.05  # a line with this share of a quarter's glances is large enough for `_drop_bursts` to test


class History:
    """The samples of one rank within a sliding window of time."""

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.latest: Sample | None = None
        self.reach: RankProgress | None = None  # how far the rank has got
        self.totals = Totals()  # since its first step, or without any, since its first progress
        self.set_up: float | None = None  # the seconds from its script's start until then, without its imports
        self.saves: Saves | None = None
        self.gpu_memory = 0, 0  # the most bytes that it has reserved on its GPU, and those that the GPU has
        self.workers = Workers()
        self._samples: deque[tuple[float, Sample]] = deque()  # each with its time of arrival
        self._steps: deque[tuple[float, int]] = deque()  # when the count last rose, and to what

    def add(self, sample: Sample, now: float, window: float) -> None:
        if self.latest and self.latest.sees_waiting != sample.sees_waiting:
            self._samples.clear()
        if sample.steps and not self._steps:
            self._samples.clear()
            self.totals, self.set_up = Totals(), sample.first_step_at - sample.set_up_since
        elif sample.moved and self.set_up is None:
            self.set_up = time.monotonic() - sample.set_up_since
        self.latest, self.saves = sample, sample.saves or self.saves
        self.gpu_memory = max(self.gpu_memory, (sample.gpu_peak, sample.gpu_total))
        self.totals.add(sample)
        self._note_how_far(sample)
        if self._samples or sample.moved:
            self._samples.append((now, sample))
        while self._samples and self._samples[0][0] < now - window:
            self._samples.popleft()
        if sample.steps and not self._steps:
            self._steps.append((sample.first_step_at, 1))
        if sample.steps and sample.steps > self._steps[-1][1]:
            self._steps.append((sample.last_step_at, sample.steps))
        while len(self._steps) > 2 and self._steps[1][0] < sample.last_step_at - _RATE_WINDOW:
            self._steps.popleft()

    def _note_how_far(self, sample: Sample) -> None:
        """Update how far the rank has got, and by how much that may be too low.

        A rank that is killed sends no last sample, and may have got a second's work further.
        """
        count, before = sample.steps or sample.collectives, self.reach.count if self.reach else 0
        if sample.steps:
            before = before if self.reach and self.reach.unit == "step" else 0
        # A count that falls means that the rank destroyed its process groups, and is ignored.
        if count and count >= before:
            steps_per_second = round((sample.steps - 1) / (sample.last_step_at - sample.first_step_at or 1))
            doubt = 0 if sample.is_last or count == before else max(2 * (count - before), steps_per_second)
            self.reach = RankProgress(
                self.rank, count, "step" if sample.steps else "collective", doubt, sample.resumed_at
            )

    def rate(self) -> float | None:
        """Return the steps per second, if known. The rate falls once a step is overdue."""
        if len(self._steps) < 2:
            return None
        (began, before), (ended, after) = self._steps[0], self._steps[-1]
        step_seconds = (ended - began) / (after - before)
        # A step is overdue after twice the usual time and one more second.
        overdue = time.monotonic() - ended - 2 * step_seconds - 1
        return (
            0.0
            if overdue > _RATE_WINDOW + 3 * step_seconds
            else (after - before) / (ended - began + max(overdue, 0) or 1)
        )

    def waiting(self) -> float | None:
        """Return the share of its time that the rank waits for others, if that can be seen."""
        if self.latest and self.latest.has_open_calls is not None and not self.latest.moved:
            return float(self.latest.has_open_calls)  # under NCCL it is seen only during a standstill
        glances = sum(sample.glances for _, sample in self._samples)
        if not (self.latest and self.latest.sees_waiting and self.latest.has_peers and glances):
            return None
        return 1 - sum(sum(sample.busy_at.values()) for _, sample in self._samples) / glances

    @property
    def since(self) -> float:
        """Return when the oldest sample in the window came, or 0 if there is none."""
        return self._samples[0][0] if self._samples else 0

    def recent_split(self) -> Split | None:
        return Totals(sample for _, sample in self._samples).split()

    def workload(self, now: float) -> Workload | None:
        """Sum up its workers over the window, up to its latest progress. After the last step they have no work."""
        return self.workers.workload(self.since, next((at for at, each in reversed(self._samples) if each.moved), now))

    def quarters(self, now: float, shortest: float) -> list[list[Sample]] | None:
        """Return the samples of each quarter of the window.

        Return None unless the rank has made progress in every quarter, and the samples span at least `shortest`
        seconds. Otherwise a rank that evaluates would look slow.
        """
        if not (self.latest and self._samples and now - self.since >= shortest) or self.latest.is_last:
            return None
        quarters: list[list[Sample]] = [[] for _ in range(QUARTERS)]
        moved, steps = [False] * QUARTERS, 0
        for at, sample in self._samples:
            quarter = min(int((at - self.since) / (now - self.since) * QUARTERS), QUARTERS - 1)
            quarters[quarter].append(sample)
            # A rank that takes steps must have taken one in this quarter. For any other, a collective counts.
            moved[quarter] |= 0 < steps < sample.steps if self.latest.steps else sample.moved
            steps = sample.steps
        return quarters if all(moved) and all(any(sample.glances for sample in each) for each in quarters) else None

    def profile(self, now: float, shortest: float) -> Profile | None:
        """Return how busy a rank that has peers was in each of the `quarters`, and at which lines."""
        if not (self.latest and self.latest.has_peers and (samples := self.quarters(now, shortest))):
            return None
        glances = [sum(sample.glances for sample in each) for each in samples]
        quarters = [Counter[str]() for _ in samples]
        spent: Counter[tuple[str, str]] = Counter()  # milliseconds, by line and phase
        for counts, each in zip(quarters, samples):
            for sample in each:
                counts.update(sample.busy_at)
                for phase, by_line in (sample.spent or {}).items():
                    spent.update({(line, phase): int(1000 * seconds) for line, seconds in by_line.items()})
        phases = dict(key for key, _ in reversed(spent.most_common()) if key[1] != COMMUNICATION)  # each line's largest
        with_bursts = sum(sum(counts.values()) for counts in quarters)
        _drop_bursts(quarters, glances)
        lines = sum(quarters, Counter[str]())
        # A pause can keep even a step's main work out of one quarter. Without that work, the rank would seem to wait.
        if with_bursts - sum(lines.values()) > _MOST_IN_BURSTS * sum(glances):
            return None
        shares = {line: round(count / sum(glances), 3) for line, count in lines.most_common(_MOST_LINES)}
        busy = [round(sum(counts.values()) / total, 3) for counts, total in zip(quarters, glances)]
        waits = sum(sample.waits_for_its_gpu for _, sample in self._samples) / sum(glances)
        profile = Profile([self.rank], sum(glances), busy, shares, round(waits, 3) if self.latest.on_a_gpu else None)
        profile.phase_at = {line: phases[line] for line in shares if line in phases}
        if workload := self.workload(now):
            profile.workers_busy, profile.worker_at = round(workload.busy, 3), workload.at
        return profile


def _drop_bursts(quarters: list[Counter[str]], glances: list[int]) -> None:
    """Remove each line that takes much of one quarter and none of another, since it is not part of every step."""
    large = {
        line for counts, total in zip(quarters, glances) for line in counts if counts[line] >= _BURST_SHARE * total
    }
    for line in large:
        if not all(counts[line] for counts in quarters):
            for counts in quarters:
                del counts[line]
