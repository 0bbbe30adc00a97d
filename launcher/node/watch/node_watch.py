"""Summing up the progress of a node's ranks in one attempt, so that the controller's load grows with hosts alone.

It runs in the agent. Its inputs are the samples that a watcher in each torch rank sends, and the ranks' output, which
it searches for `--progress` and `--fail-on`. With each heartbeat it sends one `Pulse`: how long ago any rank made
progress, and how the typical rank and the busiest one spend their time. What their probes have observed goes with it.
"""

from __future__ import annotations

import re
import time
from collections import defaultdict, deque

from ..wire import from_agent, stacks
from ..wire.outbox import Outbox
from ..wire.progress import Profile, RankProgress, Sample, Saving
from ..wire.spec import Spec
from .history import History
from .hunger import HungerMeter
from .joining import JoiningClock
from .lines import LineSplitter
from .observed import Observed
from .workers import WorkerPipe

# Samples are kept for as long as this many steps take, but within these two bounds in seconds.
_WINDOW, _LONGEST_WINDOW, _STEPS_IN_A_WINDOW = 20.0, 600.0, 8
_PROFILE_PERIOD = 1.9  # a pulse carries the ranks' profiles at most once in this many seconds
_SAME_STEP_SECONDS = 1.5  # signs of progress this close together count as one step, reported by several ranks
_MOST_STACKS = 1000
_ALIKE_MARGIN = 0.05  # two ranks are alike if their shares of busy time differ by less


class NodeWatch:
    """Follows all the ranks of this node through one attempt."""

    def __init__(self, outbox: Outbox, spec: Spec, ranks: int) -> None:
        self._outbox, self._loop = outbox, outbox.loop
        self._progress = re.compile(spec.progress) if spec.progress else None
        self._fail_on = re.compile(spec.fail_on) if spec.fail_on else None
        self.reads_output = bool(self._progress or self._fail_on)
        self._joining = JoiningClock(ranks)
        self._observed, self._hunger = Observed(), HungerMeter()
        self._stacks: dict[str, float] = {}  # the seconds of all ranks, since `take_stacks`
        self.histories: dict[int, History] = {}
        self._splitters: dict[tuple[int, int], LineSplitter] = defaultdict(LineSplitter)  # by rank and stream
        self._matched_fail_on: set[int] = set()  # ranks whose match has been reported
        self._progress_lines: dict[int, int] = defaultdict(int)  # by rank, how many lines matched --progress
        self._first_progress_at: float | None = None
        self._last_progress_at = self._gap_began_at = self._profiled_at = 0.0
        self._gaps: deque[float] = deque(maxlen=9)  # seconds between the latest signs of progress
        if spec.preload and spec.watch:
            outbox.send(from_agent.HasTorch())

    @property
    def has_stepped(self) -> bool:
        """Tell whether training has begun. Collectives do not count, since a script also makes them during set-up."""
        if self._progress:
            return self._first_progress_at is not None
        return bool(self.stepping_sample)

    @property
    def stepping_sample(self) -> Sample | None:
        """Return the latest sample of the first rank that takes steps."""
        return next((each.latest for each in self.histories.values() if each.latest and each.latest.steps), None)

    @property
    def seconds_of_progress(self) -> float:
        """Return the time since the first sign of progress, or infinity if none has been seen."""
        return float("inf") if self._first_progress_at is None else self._loop.now - self._first_progress_at

    def take_sample(self, rank: int, sample: Sample) -> None:
        if not self.histories:
            self._outbox.send(from_agent.HasTorch())
        if observations := sample.observations:
            sample.observations = None
            self._observed.add(rank, observations)
            if any(mark.turn == 1 for mark in observations.mark):  # a start that has not resumed has to be told at once
                self._send_observations()
        history = self.histories.get(rank) or self.histories.setdefault(rank, History(rank))
        if sample.steps and not self.stepping_sample:
            self._stacks.clear()  # all that came before was the script's set-up
        stacks.add_to(self._stacks, sample.stacks or {}, _MOST_STACKS)
        sample.stacks = None
        if sample.steps > (history.latest.steps if history.latest else 0):
            self._outbox.note_activity()  # a rank that steps without printing must not trigger --hang-timeout
        if sample.moved and not self._progress:
            self._note_progress()
        self._joining.note(rank, sample, self._loop.now)
        history.add(sample, self._loop.now, self._window())

    def take_worker_glances(self, pipe: WorkerPipe) -> None:
        window = self._window()
        for rank, glance, stack in pipe.read(self._loop.now):
            if history := self.histories.get(rank):
                history.workers.add(glance, window)
                stacks.add_to(self._stacks, {stack: glance.seconds}, _MOST_STACKS)

    def take_stacks(self, is_over: bool) -> dict[str, float]:
        """Return the seconds of training since the last call, by stack.

        Without steps, only the attempt's end tells that these were not its set-up.
        """
        if not (self.stepping_sample or (is_over and self._first_progress_at is not None)):
            return {}
        taken, self._stacks = self._stacks, {}
        return taken

    def take_output(self, rank: int, stream: int, data: bytes) -> None:
        self._search(rank, self._splitters[rank, stream].feed(data))

    def _search(self, rank: int, lines: list[str]) -> None:
        if self._progress and (count := sum(map(bool, map(self._progress.search, lines)))):
            self._progress_lines[rank] += count
            self._note_progress()
        if (
            self._fail_on
            and rank not in self._matched_fail_on
            and (line := next(filter(self._fail_on.search, lines), None))
        ):
            self._matched_fail_on.add(rank)
            self._outbox.send(from_agent.Matched(rank, line))

    def pulse(self, is_held_up: bool = False) -> None:
        """Send the node's `Pulse`, once there has been any progress.

        `is_held_up` says that the ranks wait for a known reason, such as a slow reader of their output. That time must
        not look like a stall, so the time since the last progress starts again from zero.
        """
        for (rank, _), splitter in self._splitters.items():
            self._search(rank, splitter.settle())
        self._send_observations()
        now = self._loop.now
        if self._first_progress_at is None:
            if joining := self._joining.report(now):
                self._outbox.send(joining)
            return
        if is_held_up:
            self._last_progress_at = now
        samples = [history.latest for history in self.histories.values() if history.latest and history.latest.steps]
        pulse = from_agent.Pulse(now - self._first_progress_at, now - self._last_progress_at, self._usual_gap())
        # At a standstill under NCCL, some ranks have enqueued steps that the GPUs will never take.
        standing = [sample for sample in samples if sample.has_open_calls is not None and not sample.is_last]
        pulse.stands_still = bool(standing)
        if counted := (min if standing else max)(standing or samples, key=lambda sample: sample.steps, default=None):
            pulse.steps, pulse.stepping = counted.steps, counted.last_step_at - counted.first_step_at
        if samples:
            pulse.since_first_step = time.monotonic() - min(sample.first_step_at for sample in samples)
        training = [each for each in self.histories.values() if each.latest and (each.latest.steps or not samples)]
        pulse.set_up = min((each.set_up for each in training if each.set_up is not None), default=None)
        if now >= self._profiled_at + _PROFILE_PERIOD:
            self._profiled_at = now
            pulse.typical, pulse.busiest = self._profiles()
            pulse.hunger = self._hunger.read(list(self.histories.values()), now, self._window() / 2)
            pulse.saving = self._saving()
        self._outbox.send(pulse)

    def finish(self) -> None:
        """Send the last pulse, and how far each rank has got."""
        self.pulse()
        if self._progress:
            reaches = [RankProgress(rank, count, "progress line") for rank, count in self._progress_lines.items()]
        else:
            reaches = [history.reach for history in self.histories.values() if history.reach]
        if reaches:
            self._outbox.send(from_agent.Reached(reaches))

    def _send_observations(self) -> None:
        if observations := self._observed.take():
            self._outbox.send(from_agent.Observed(observations))

    def _note_progress(self) -> None:
        now = self._loop.now
        if self._first_progress_at is None:
            self._first_progress_at = self._gap_began_at = now
        elif now > self._gap_began_at + _SAME_STEP_SECONDS:
            self._gaps.append(now - self._gap_began_at)
            self._gap_began_at = now
        self._last_progress_at = now

    def _usual_gap(self) -> float:
        """Return the median of the recent pauses between two signs of progress."""
        return sorted(self._gaps)[(len(self._gaps) - 1) // 2] if self._gaps else 0.0

    def _window(self) -> float:
        """Return for how many seconds to keep samples: longer where steps are slow."""
        rates = (history.rate() for history in self.histories.values())
        step = 1 / (next(filter(None, rates), 0) or 1)
        return min(max(_WINDOW, _STEPS_IN_A_WINDOW * step), _LONGEST_WINDOW)

    def _saving(self) -> Saving | None:
        found = [(each.saves, each.rank, each.latest) for each in self.histories.values() if each.saves and each.latest]
        if not found:
            return None
        most, _, latest = max(found, key=lambda each: each[0].own_seconds)
        writers = sorted(rank for saves, rank, _ in found if saves.own_seconds >= most.own_seconds / 2)
        return Saving(most, writers, latest.framework)

    def _profiles(self) -> tuple[Profile | None, Profile | None]:
        """Return the profile of the median rank, and that of the busiest, which also lists the ranks like it."""
        # A rank has a profile only once its samples span 70% of the window.
        found = (history.profile(self._loop.now, 0.7 * self._window()) for history in self.histories.values())
        profiles = sorted(filter(None, found), key=_busy)
        if not profiles:
            return None, None
        typical, busiest = profiles[(len(profiles) - 1) // 2], profiles[-1]
        alike = [each.ranks[0] for each in reversed(profiles) if _busy(each) >= _busy(busiest) - _ALIKE_MARGIN]
        return typical, Profile(**{**vars(busiest), "ranks": alike})


def _busy(profile: Profile) -> float:
    return sum(profile.busy) / len(profile.busy)
