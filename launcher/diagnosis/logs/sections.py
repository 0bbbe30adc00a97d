"""Splitting a saved log into *sections*, each of which holds one run of a job.

People append to one file and schedulers requeue into it, but only the last run is to be explained. `scanner.py` reports
each error and notice here. A boundary is seldom marked, so it is inferred from what follows a failure.
"""

from __future__ import annotations

import re
from typing import NamedTuple

from ...results import Verdict
from ..errors import Error, Gravity
from ..outcome import EndNotice
from ..output import STEPS_TO_SURVIVE, WorkCounter, WorkDone
from . import notices
from .lines import Source
from .notices import ExitNotice

_KEPT_OF_ONE, _KEPT_OF_MANY = 16, 2000  # how many errors: of one rank, and of a stream that ranks share
MOST_RANKS = 1 << 14  # of further ranks, only errors and exits of a new shape are kept
_MOST_SHAPES = 2000
_NEXT_TO_NOTHING, _A_FEW_LINES, _MANY_STEPS = 4, 40, 500


class FoundError(NamedTuple):
    """An error in a log, with the process that printed it and its place among the lines."""

    error: Error
    source: Source
    order: int
    moment: WorkDone  # when it was printed


class LogSection:
    """What a log shows of one run: its errors, its exits, and the notices that ended it. Its size is bounded."""

    def __init__(self, began: WorkDone, announced: bool = False) -> None:
        self.began = self.ended = self.last_notice = began
        self.announced = announced  # it began with a launcher's first words
        self.reopened_at = 0  # where the log's first lines came again
        self.errors: dict[Source, list[FoundError]] = {}
        self.exits: list[ExitNotice] = []
        self.endings: list[tuple[int, EndNotice, WorkDone]] = []
        self.last_fatal: WorkDone | None = None
        self.torn_down_at = 0  # from where a launcher was killing the rest
        self.trouble_line = 0
        self.has_own_launcher = False
        self.ranks: set[int] = set()
        self.world = 0
        self.verdict: Verdict | None = None  # launch's own
        self.succeeded = False
        self.is_over = False  # a launcher has reported a failure after its processes were gone
        self.is_crowded = False  # it has more ranks than are kept
        self._shapes: set[object] = set()

    def add_exit(self, record: ExitNotice) -> None:
        if len(self.exits) < 2 * MOST_RANKS or self._is_new((record.by, record.returncode, record.first)):
            self.exits.append(record)

    def _is_new(self, shape: object) -> bool:
        """Once the section is full, tell whether an error or exit is of a shape that it does not have yet."""
        self.is_crowded = True
        is_new = shape not in self._shapes and len(self._shapes) < _MOST_SHAPES
        self._shapes.update([shape] if is_new else [])
        return is_new

    def add(self, found: FoundError) -> None:
        """Keep an error. If its process has too many, drop the least telling."""
        is_one_too_many = found.source not in self.errors and len(self.errors) >= MOST_RANKS
        if is_one_too_many and not self._is_new(re.sub(r"\d+", "0", str(found.error.chain[-1])[:200])):
            return
        kept = self.errors.setdefault(found.source, [])
        kept.append(found)
        most = _KEPT_OF_MANY if found.source.rank is None else _KEPT_OF_ONE
        if len(kept) > 2 * most:
            # The first that it did not get past may be the cause, and the last that it did may be all there is.
            recent = (each for each in kept[: -most // 2] if found.moment.steps - each.moment.steps < STEPS_TO_SURVIVE)
            gravest = sorted(recent, key=lambda each: -each.error.gravity)[: most // 2]
            kept[: -most // 2] = sorted(gravest, key=lambda each: each.order)

    @property
    def has_ended(self) -> bool:
        return self.is_over or bool(self.endings) or any(each.returncode for each in self.exits[-50:])

    @property
    def has_failed(self) -> bool:
        stopped_there = self.last_fatal and self.ended.steps - self.last_fatal.steps < STEPS_TO_SURVIVE
        return not self.succeeded and bool(self.verdict or self.has_ended or stopped_there)

    def absorb(self, later: LogSection) -> None:
        """Take in the next section, which has turned out to be more of the same run."""
        for found in (found for kept in later.errors.values() for found in kept):
            self.add(found)
        for record in later.exits:
            self.add_exit(record)
        self.is_crowded |= later.is_crowded
        self.endings += later.endings
        self.ranks |= later.ranks
        self.ended, self.world = later.ended, max(self.world, later.world)
        self.torn_down_at = self.torn_down_at or later.torn_down_at
        self.has_own_launcher |= later.has_own_launcher
        self.is_over |= later.is_over
        self.verdict = later.verdict or self.verdict


class SectionFinder:
    """Tracks the current section as a log is read, and counts the failed runs before it.

    It begins a new section wherever a new run may begin. When that is complete, it is joined to the one before if both
    turn out to be one run.
    """

    def __init__(self, work: WorkCounter) -> None:
        self._work = work
        self.current = LogSection(work.now)
        self._previous: LogSection | None = None
        self._rewinds = 0
        self.earlier_failures, self.earlier_failure_line = 0, 0

    def begin(self, announced: bool = False, since: WorkDone | None = None) -> None:
        self._close()
        self.current = LogSection(since or self._work.now, announced)

    def restart(self) -> None:
        """Begin a section that is surely a new run, because a launcher says that it starts its ranks."""
        self.begin(announced=True)
        self._retire()

    def note_start(self) -> None:
        """Note a launcher's first words. Each host prints them, so they mean a new run only after a failure."""
        self.current.ended = self._work.now
        if self.current.has_failed:
            self.begin(announced=True)
            self._work.forget_steps()
        elif self.current.ended.steps == self.current.began.steps and not self.current.last_fatal:
            self.current.announced = True  # its batch script had spoken first

    def note_opening_line(self, order: int) -> None:
        """Note that one of the log's first lines has come again."""
        if self.current.has_ended:
            self.begin()
            self._work.forget_steps()
        self.current.reopened_at = order

    def note_work(self) -> None:
        """Note a training step, which may show that a new run has begun.

        After a scheduler's notice, ranks may also go on for a moment, or flush what they had printed before.
        """
        section = self.current
        steps = self._work.since(section.last_notice).steps
        if steps >= STEPS_TO_SURVIVE and section.has_ended:
            anew = self._work.rewinds > self._rewinds or section.last_notice.steps == section.began.steps
            if section.is_over or anew or steps >= _MANY_STEPS:
                self.begin(since=section.last_notice)

    def add_error(self, found: FoundError) -> None:
        if found.error.gravity == Gravity.FATAL and not notices.is_a_launchers(found.error):
            if self.current.has_ended:
                self.begin()
            self.current.last_fatal = found.moment
        self.current.add(found)

    def add_exit(self, record: ExitNotice) -> None:
        if record.by.first_only and record.by.waits and self.current.is_over:
            self.begin()
        self.current.add_exit(record)
        if record.returncode:
            self.current.is_over |= record.by.waits
            self._note_notice()

    def add_ending(self, order: int, ending: EndNotice) -> None:
        self.current.endings = [*self.current.endings[:999], (order, ending, self._work.now)]
        self._note_notice()

    def _note_notice(self) -> None:
        self.current.last_notice, self._rewinds = self._work.now, self._work.rewinds
        self._work.forget_steps()

    def last(self) -> LogSection:
        self._close()
        assert self._previous
        return self._previous

    def _close(self) -> None:
        self.current.ended = self._work.now
        if self._previous and _is_one_run(self._previous, self.current):
            self._previous.absorb(self.current)
        else:
            self._retire()
            self._previous = self.current

    def _retire(self) -> None:
        if self._previous and self._previous.has_failed:
            self.earlier_failures += 1
            self.earlier_failure_line = self._previous.trouble_line
        self._previous = None


def _is_one_run(first: LogSection, second: LogSection) -> bool:
    """Tell whether two neighbouring sections are the same run.

    Each host has a launcher that reports by itself, so one run may end many times.
    """
    reported = {each.pid for each in first.exits if each.by == notices.TORCHRUN}
    reported -= {each.pid for each in first.exits if each.by == notices.TABLE}
    if any(each.by == notices.TABLE and each.pid in reported for each in second.exits):
        return True
    if first.verdict or second.succeeded:
        return False
    before, after = first.ended.since(first.began), second.ended.since(second.began)
    if not first.has_ended:  # its torchrun would have said so, so this is that of a slower host
        return first.has_own_launcher and not before.steps and any(each.by == notices.TORCHRUN for each in second.exits)
    # An old launcher's first words stay in its buffer until it exits.
    raised = [each.error for kept in second.errors.values() for each in kept if each.error.is_exception]
    if first.endings and raised and all(map(notices.is_an_echo_of_a_stop, raised)) and not after.steps:
        return True
    failed_anew = second.last_fatal or (second.announced and (raised or second.exits))
    here, there = _places(first), _places(second)
    most_lines = _A_FEW_LINES if here and there - here and not second.announced else _NEXT_TO_NOTHING
    if after.lines < most_lines and not (after.steps or failed_anew):
        return True
    if second.announced and before.steps >= STEPS_TO_SURVIVE:  # so every host had started
        return False
    if not _ended(first).isdisjoint(_ended(second, True)):
        return False
    in_other_tasks = all(any(each.by == notices.SRUN for each in section.exits) for section in (first, second))
    if after.steps >= STEPS_TO_SURVIVE:
        return in_other_tasks and not (second.announced or second.reopened_at)
    if in_other_tasks or (here and there and not there <= here):
        return True
    if second.announced:
        return False
    if not (second.last_fatal or second.exits):
        return after.lines < _A_FEW_LINES
    under_srun = any(each.by == notices.SRUN for each in second.exits)
    return under_srun or not (second.reopened_at or (first.is_over and not here & there))


def _ended(section: LogSection, or_failed: bool = False) -> set[tuple[object, ...]]:
    """Name what cannot end twice in one run."""
    names: set[tuple[object, ...]] = set()
    for each in section.exits:
        source = each.source
        if each.by == notices.TABLE:
            names |= {("rank", source.rank), (each.by, source.host)}
        elif each.by == notices.SRUN:
            names.add((each.by, source.task))
        elif each.returncode and (each.by in (notices.DEEPSPEED, notices.MPI) or each.by == notices.SPAWN):
            names.add((each.by, source.host if each.by == notices.DEEPSPEED else "", source.rank))
    if or_failed:
        names |= {("rank", source.rank) for source in section.errors if source.rank is not None}
    return names


def _places(section: LogSection) -> set[str | int]:
    """Name the hosts, or srun's tasks, that have been heard from."""
    sources = [*section.errors, *(each.source for each in section.exits if each.by != notices.SRUN)]
    return {source.host if source.task is None else source.task for source in sources} - {""}
