"""Choosing which of the errors, exits and notices in a log's last run bear on its verdict.

A log has many errors that the job got past, and a stop from outside causes further ones. An error counts only if little
work followed it and it came before any such stop. `records.py` takes the selection from here.
"""

from __future__ import annotations

import signal
from collections.abc import Sequence
from typing import NamedTuple

from ...text.words import signal_name
from .. import kinds, rules
from ..diagnose import blame_of
from ..errors import Error, Gravity
from ..outcome import EndNotice
from ..output import STEPS_TO_SURVIVE, WorkDone
from ..signals import signal_of
from . import notices
from .lines import Source
from .notices import ExitNotice
from .sections import LogSection

# The statuses of a process that was told to stop. The last three are a shell's, for SIGTERM, SIGINT and SIGHUP.
_STOP_STATUSES = (-signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP, -signal.SIGUSR1, 143, 130, 129)
# How many other lines after an error show that the job went on: after a line, a traceback, and an uncaught one.
_AFTER_A_LINE, _AFTER_A_TRACEBACK, _AFTER_A_FATAL_ONE = 10, 40, 400


class PrintedError(NamedTuple):
    """An error in a log, with what the job did after it.

    `presumed` says that it is only a guess that this error ended its process.
    """

    error: Error
    source: Source
    order: int
    after: WorkDone  # the work that followed it
    was_done: bool  # the job had said that it had finished
    presumed: bool = False

    @property
    def was_got_past(self) -> bool:
        """Tell whether enough work followed the error to show that the job survived it."""
        if self.after.steps >= STEPS_TO_SURVIVE:
            return True
        if self.error.gravity == Gravity.FATAL:
            return self.after.lines > _AFTER_A_FATAL_ONE and self.error.is_exception and not self.error.hooked
        if self.error.gravity == Gravity.HINT:
            return False
        return self.after.lines > (_AFTER_A_TRACEBACK if self.error.is_exception else _AFTER_A_LINE)


class Selection(NamedTuple):
    """What counts of one run. `hints` are libraries' notes, such as NCCL's warnings, that may explain an error."""

    errors: list[PrintedError]
    exits: list[ExitNotice]  # failures, and ranks that left with status 0
    ending: EndNotice | None
    hints: list[str]
    earlier_runs: int  # how many failed runs came before it, with nothing but their errors to set them apart


def select(sections: Sequence[LogSection]) -> Selection:
    """Make the selection for one run. There is a section for each of its files."""
    printed: list[PrintedError] = []
    exits: list[ExitNotice] = []
    endings: list[EndNotice] = []
    earlier_runs = 0
    for index, section in enumerate(sections):
        own_printed, own_exits, own_endings = _until_the_stop(section)
        rerun_at = _rerun_at(own_printed, section)
        earlier_runs += bool(rerun_at)
        # The file's index goes into the high bits of `order`, so that each file sorts after the one before.
        printed += [each._replace(order=each.order + (index << 40)) for each in own_printed if each.order >= rerun_at]
        exits += [each._replace(order=each.order + (index << 40)) for each in own_exits]
        endings += own_endings
    failures = [each for each in exits if each.returncode and each.returncode not in _STOP_STATUSES]
    ending = _ending(endings, exits)
    hints = [
        each.error.chain[0].message for each in printed if each.error.mark == Gravity.HINT and not each.was_got_past
    ]
    finished = any(section.ended.is_done for section in sections) and len(sections) > 1
    errors = _errors_that_count(printed, failures, ending, finished)
    return Selection(errors, [*failures, *(each for each in exits if not each.returncode)], ending, hints, earlier_runs)


def _until_the_stop(section: LogSection) -> tuple[list[PrintedError], list[ExitNotice], list[EndNotice]]:
    """Return a section's errors, exits and notices, without what a stop from outside has caused."""
    kept = sorted((found for each in section.errors.values() for found in each), key=lambda found: found.order)
    printed = [
        PrintedError(each.error, each.source, each.order, section.ended.since(each.moment), each.moment.is_done)
        for each in kept
        if each.error.mark != Gravity.IGNORED and not notices.is_a_launchers(each.error)
    ]
    # A batch script that ends cancels its helpers' steps. So such a notice is no stop if the job was done by then.
    stops = [
        (order, ending)
        for order, ending, when in section.endings
        if not (when.is_done and ending.kind.harmless_once_done)
    ]
    requeued_at = max((order for order, ending in stops if ending.kind == kinds.REQUEUED), default=0)
    if requeued_at and any(each.order > requeued_at and _is_a_fresh_failure(each.error) for each in printed):
        stops = [(order, ending) for order, ending in stops if order > requeued_at]
    interrupted = [each for each in printed if each.error.chain[-1].is_a("KeyboardInterrupt")]
    stops += [(each.order, notices.stopped_by(signal.SIGINT, "KeyboardInterrupt")) for each in interrupted[:1]]
    stop_at = min((order for order, ending in stops if not ending.kind.reported_late), default=0)
    exits = _without_the_killed(section)
    if stop_at and not any(each.returncode not in (0, *_STOP_STATUSES) and each.order < stop_at for each in exits):
        printed = [each for each in printed if each.order < stop_at]
        exits = [each for each in exits if each.order < stop_at]
    return [each for each in printed if each not in interrupted], exits, [ending for _, ending in stops]


def _is_a_fresh_failure(error: Error) -> bool:
    return error.is_exception and blame_of(error) == rules.OWN and not notices.is_an_echo_of_a_stop(error)


def _without_the_killed(section: LogSection) -> list[ExitNotice]:
    """Leave out the ranks that their launcher killed.

    Once one rank fails, a launcher ends the others with SIGTERM and then SIGKILL.
    """
    crashed = any(signal_of(each.returncode) in (signal.SIGSEGV, signal.SIGBUS) for each in section.exits)

    def was_killed(record: ExitNotice) -> bool:
        during_teardown = 0 < section.torn_down_at < record.order
        return signal_of(record.returncode) == signal.SIGKILL and not record.first and (during_teardown or crashed)

    return [each for each in section.exits if not was_killed(each)]


def _rerun_at(printed: list[PrintedError], section: LogSection) -> int:
    """Return the place where the job was started again although no launcher says so, or 0.

    A process dies only once, so a second uncaught error from the same source shows a new run.
    """
    deaths = [each for each in printed if each.error.gravity == Gravity.FATAL and not each.was_got_past]
    deaths = [each for each in deaths if each.error.was_uncaught or ": error: " in each.error.chain[0].message]
    deaths = [each for each in deaths if blame_of(each.error) == rules.OWN]
    is_one_process = not (
        section.has_own_launcher or section.world > 1 or any(each.by != notices.WRAPPER for each in section.exits)
    )
    since = deaths[-1].order if deaths and is_one_process and not deaths[-1].error.mixed else section.reopened_at
    before, after = ([each for each in deaths if (each.order >= since) == later] for later in (False, True))
    if before and after and before[-1].source == after[0].source and before[-1].error.frames != after[0].error.frames:
        return before[-1].order + 1
    return 0


def _ending(endings: list[EndNotice], exits: list[ExitNotice]) -> EndNotice | None:
    """Pick the notice that best says why the job was ended. A scheduler says why; a launcher only names a signal."""
    if endings:
        best = min(endings, key=lambda each: each.kind.vagueness)
        return next((each for each in endings if each.kind == best.kind and each.host), best)
    for record in exits:
        if record.returncode in _STOP_STATUSES:
            number = abs(record.returncode) % 128
            wording = f"{kinds.INTERRUPTED.wording} by {signal_name(number)}, and who sent it is not established"
            return EndNotice(kinds.INTERRUPTED.variant(wording), record.line, number)
    return None


def _errors_that_count(
    printed: list[PrintedError], failures: list[ExitNotice], ending: EndNotice | None, finished: bool
) -> list[PrintedError]:
    """Pick the errors that may have ended the run: the fatal ones, and lesser ones where those explain nothing."""
    not_survived = [each for each in printed if not each.was_got_past]
    if not failures:
        not_survived = [each for each in not_survived if each.error.was_uncaught or not each.was_done]
    fatal = [each for each in not_survived if each.error.gravity == Gravity.FATAL]
    if ending and not failures:
        # After an exception the job may have hung, or gone on without a word. Only the prefix of torch's excepthook
        # proves that a rank failed, so an exception without it is at most presumed to be the cause.
        doubts = [each for each in fatal if each.error.is_exception and not each.error.hooked]
        fatal = [each for each in fatal if each not in doubts or each.after.lines <= _AFTER_A_TRACEBACK]
        fatal = [each._replace(presumed=each in doubts) for each in fatal]
    blames = {blame_of(each.error) for each in fatal if not each.error.is_bare_abort}
    crashed = any(signal_of(each.returncode) not in (None, signal.SIGABRT) for each in failures[:1])
    if rules.OWN in blames or crashed or (ending and not (fatal or failures)):
        return fatal
    if fatal or failures:
        return sorted([*fatal, *_lesser_causes(not_survived, printed, fatal, failures)], key=lambda each: each.order)
    # The log just stops, with no fatal error, failed exit or notice. An error near its end may be the reason.
    not_survived = [each for each in not_survived if not (each.after.done or finished)]
    last = [each for each in not_survived if each.error.gravity == Gravity.LOGGED]
    excused = [each for each in not_survived if each.error.gravity == Gravity.EXCUSED and _is_at_the_end(each)]
    exceptions = [each for each in last if each.error.is_exception and each.after.lines <= _AFTER_A_LINE]
    from_a_shell = [each for each in last if ": line " in each.error.chain[0].message and not each.after.lines]
    chosen = _last_and_its_copies(exceptions) or from_a_shell[-1:] or excused[-1:]
    ends_there = chosen == exceptions and any(each.error.frames and _is_at_the_end(each) for each in chosen)
    return [each._replace(presumed=not ends_there) for each in chosen]


def _is_at_the_end(printed: PrintedError) -> bool:
    return not printed.after.steps and printed.after.lines <= _AFTER_A_LINE // 2


def _lesser_causes(
    not_survived: list[PrintedError], printed: list[PrintedError], fatal: list[PrintedError], failures: list[ExitNotice]
) -> list[PrintedError]:
    """Find a cause among the errors that are not fatal, where no fatal one is a rank's own fault."""
    blames = {each: blame_of(each.error) for each in fatal}
    victims = [each.order for each in fatal if blames[each] in rules.VICTIMS]
    # A cause must come before the first victim's error, and before a launcher's report that its ranks are gone.
    deadline = min([*victims, *(each.order for each in failures if each.by.waits)], default=1 << 62)
    lesser = [each for each in not_survived if each.error.gravity < Gravity.FATAL and each.order < deadline]
    logged = [each for each in lesser if each.error.is_exception and each.error.gravity == Gravity.LOGGED]
    own = [each for each in logged if blame_of(each.error) == rules.OWN]
    if own:
        sure = not victims and len({each.error.chain[0].short_name for each in own}) == 1 and own[-1].after.lines < 10
        return [each._replace(presumed=not sure) for each in _last_and_its_copies(own)]
    failed_ranks = {each.source.rank for each in failures if each.returncode > 0} - {None}
    uncaught_yet_survived = [each for each in printed if each.was_got_past and each.error.was_uncaught]
    if by_its_rank := [
        each for each in uncaught_yet_survived if each.source.rank in failed_ranks - {one.source.rank for one in fatal}
    ]:
        return by_its_rank[-1:]
    hinted = [each for each in lesser if each.error.mark == Gravity.HINT and _says_why(each.error)]
    in_threads = [each for each in lesser if each.error.gravity == Gravity.IN_A_THREAD]
    guesses = hinted[:1] if victims else []
    if not fatal:
        lines = [each for each in lesser if not each.error.is_exception and each.error.gravity == Gravity.LOGGED]
        lines_with_a_reason = [each for each in lines if _says_why(each.error)]
        excused = [each for each in lesser if each.error.gravity == Gravity.EXCUSED]
        guesses = (
            logged
            or hinted[:1]
            or in_threads[:1]
            or lines_with_a_reason[-1:]
            or uncaught_yet_survived[-1:]
            or excused[-1:]
            or lines[-1:]
        )
    return [each._replace(presumed=True) for each in guesses]


def _says_why(error: Error) -> bool:
    match = rules.match(error.chain[-1])
    return bool(match and match.rule.blame not in rules.VICTIMS)


def _last_and_its_copies(candidates: list[PrintedError]) -> list[PrintedError]:
    """Take the last that has a traceback, and the same error of other ranks."""
    whole = [each for each in candidates if each.error.chain[-1].frames] or candidates
    return [each for each in whole if each.error.chain[0].short_name == whole[-1].error.chain[0].short_name]
