"""`launch logs`, which shows the stored output of a run, and `launch attach`, which follows it to its verdict.

Both read the log that the run's launcher writes (views/log.py), and never affect the job. A batch job that is requeued
has one run for each of its starts, and these are shown one after another.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import sys
import time
from collections.abc import Iterable

from ..console.layout import verdict_text
from ..errors import LaunchError
from ..links.visit import Unreachable
from ..node.wire.errands import LogFiles
from ..views import arrays, catalogue
from ..views.arrays import Array
from ..views.log import Log, has_times, keep_a_copy
from ..views.run import Run
from ..views.run_state import MAY_GO_ON
from .jobs import say

_FIRST_LINE_TIMEOUT = 60.0  # seconds after a run's start in which it is normal to have no log yet


def logs(wanted: str | None, follow: bool, rank: int | None, tail: int | None, with_times: bool) -> int:
    """Print a run's output, or that of all runs of a requeued job. Return 1 if a log, or a part of one, is missing."""
    chosen = catalogue.to_look_at(wanted)
    runs = [*catalogue.earlier_runs(chosen), *chosen.through_requeues()]
    logs_of = {run: Log(run, rank, with_times) for run in runs}
    is_whole = True
    if tail is not None:
        is_whole = _show_tail(logs_of, tail, with_times)
        if not follow:
            return int(not is_whole)
        runs = runs[-1:]
    for run in itertools.chain(runs[:-1], runs[-1].through_requeues() if follow else runs[-1:]):
        with run.contact:
            if tail is None or run not in logs_of:
                keep_a_copy(run)
                is_whole &= _introduce_log(run, with_times)
            if rank is not None and run.state == "succeeded" and rank >= (world := len(run.result.ranks)) > 0:
                raise LaunchError(f"--rank {rank}: run {run.title} had only ranks 0 to {world - 1}.")
            log = logs_of.get(run) or Log(run, rank, with_times)
            _show(log.read())
            if follow:
                _show(log.follow(say))
                keep_a_copy(run)
        if is_cut := log.ends_torn and run.state not in MAY_GO_ON:
            say(f"the log of run {run.title} is cut off here")
        is_whole &= not (is_cut or log.is_damaged)
        if rank is None and run.state not in MAY_GO_ON:
            _conclude(run)
    return int(not is_whole)


def _show_tail(logs_of: dict[Run, Log], count: int, with_times: bool) -> bool:
    """Print the last `count` lines of these runs together. Return False if a run's log is missing."""
    lines: list[bytes] = []
    is_whole = True
    for run, log in reversed(logs_of.items()):
        with run.contact:
            is_whole &= _introduce_log(run, with_times)
            lines[:0] = log.tail(count - len(lines))
        if len(lines) == count:
            break
    _show([b"".join(lines)])
    return is_whole


def attach(wanted: str | None) -> int:
    """Follow a job through its requeues, or all tasks of an array, and return its exit status."""
    run, why = catalogue.choose(wanted)
    array = arrays.meant_by(wanted, run)
    if why and not array:
        say(f"run {run.title}, {why}")
    try:
        return _attach_to_all(array) if array else [_attach_to(each) for each in run.through_requeues()][-1]
    except KeyboardInterrupt:
        print(file=sys.stderr)
        title, word = (array.array_id,) * 2 if array else (run.title, run.run_id)
        say(f"detached, and job {title} goes on. To end it: launch stop {word}")
        return 130


def _attach_to(run: Run) -> int:
    """Follow one run to its end, and return its exit status."""
    with run.contact:
        keep_a_copy(run)
        with contextlib.suppress(Unreachable):  # its report may be on this machine even so
            _introduce_log(run)
        _show(Log(run).follow(say), own_words_apart=True)
        keep_a_copy(run)
    return _conclude(run)


def _attach_to_all(array: Array) -> int:
    """Show the tasks one after another, in the order in which they started. The first to fail gives the status."""
    shown: set[str] = set()
    say(f"job {array.array_id} is an array, and all of its tasks are waited for")
    while True:
        is_over = array.is_over()  # asked before the tasks are listed, so that none starts and ends unseen
        for run in array.tasks():
            if run.run_id not in shown and run.record:
                shown.add(run.run_id)
                say(f"task {run.record.task_id} is run {run.title}")
                _attach_to(run)
        if is_over:
            break
        time.sleep(0.5)
    failure = array.first_failure()
    say(failure.summary if failure else f"all tasks of job {array.array_id} succeeded")
    return failure.status if failure else 0


def _introduce_log(run: Run, with_times: bool = False) -> bool:
    """Say what the user should know before a run's log is shown. Return False if the log is missing.

    It does not count as missing while the run is queued or has only just started.
    """
    if run.state == "unreachable" and not run.contact.has_the_log:
        catalogue.check_that_it_answers(run)
    if run.state == "queued":
        say(f"job {run.title} is in {run.scheduler.name}'s queue")
    files = run.contact.list_log()
    is_too_early = run.state in MAY_GO_ON and time.time() < run.started + _FIRST_LINE_TIMEOUT
    if not (files.sizes or is_too_early or (run.record and run.record.queued)):
        say(f"run {run.title} has no log: {_why_no_log(run, files)}")
        return False
    if with_times and not has_times(files.sizes):
        say(f"the log of run {run.title} has no times: it was written by a release that kept none")
    return True


def _why_no_log(run: Run, files: LogFiles) -> str:
    if files.was_pruned:
        return "it was removed to make room for newer ones"
    if not run.record and run.has_report and not run.result.log:
        return "it was started by a release that kept none"
    where = f"on {run.record.lead.label}" if run.record and run.record.lead else "here"
    return f"it is no longer kept {where}, or could not be written"


def _show(pieces: Iterable[bytes], own_words_apart: bool = False) -> None:
    """Write pieces of a log to stdout. With `own_words_apart`, launch's own lines go to stderr.

    A rank's line starts with its prefix in brackets, and any other is launch's own.
    """
    for lines in pieces:
        # The pattern captures runs of lines that do not start with "[", so those are the parts at odd places.
        parts = re.split(rb"(?m)^((?:(?:[^[\n].*)?\n)+)", lines) if own_words_apart else [lines]
        for place, part in enumerate(parts):
            stream = sys.stderr if place % 2 else sys.stdout
            stream.buffer.write(part)
            stream.buffer.flush()


def _conclude(run: Run) -> int:
    """Print the verdict of a run that has ended, or why it has no report. Return its exit status."""
    if not run.has_report:
        say(run.why_unfinished())
        return 125
    if verdict := run.result.verdict:
        coloured = sys.stderr.isatty() and not os.environ.get("NO_COLOR")
        sys.stderr.write(verdict_text(verdict, run.report_path, coloured))
    return run.result.exit_code
