"""`launch logs` and `launch attach`."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable

from ..console.layout import verdict_text
from ..errors import LaunchError
from ..views import catalogue
from ..views.log import Log, keep_a_copy
from ..views.run import MAY_GO_ON, Run
from .jobs import say


def logs(wanted: str | None, follow: bool, rank: int | None, tail: int | None) -> None:
    first = catalogue.to_look_at(wanted)
    for run in first.through_requeues() if follow else [first]:
        _show_log(run, follow, rank, tail if run is first else None)


def _show_log(run: Run, follow: bool, rank: int | None, tail: int | None) -> None:
    with run.contact:
        _begin(run)
        if rank is not None and run.state == "succeeded" and rank >= (world := len(run.result.ranks)):
            raise LaunchError(f"--rank {rank}: run {run.title} had only ranks 0 to {world - 1}.")
        log = Log(run, rank)
        _show(log.read() if tail is None else [log.tail(tail)])
        if follow:
            _show(log.follow(say))
            keep_a_copy(run)
    if rank is None and (follow or tail is None) and run.state not in MAY_GO_ON:
        _conclude(run)


def attach(wanted: str | None) -> int:
    for run in catalogue.to_look_at(wanted).through_requeues():
        try:
            with run.contact:
                _begin(run)
                _show(Log(run).follow(say), own_words_apart=True)
                keep_a_copy(run)
        except KeyboardInterrupt:
            print(file=sys.stderr)
            say(f"detached, and job {run.title} goes on. To end it: launch stop {run.run_id}")
            return 130
        status = _conclude(run)
    return status


def _begin(run: Run) -> None:
    if run.state == "unreachable" and not run.contact.has_the_log:
        catalogue.check_that_it_answers(run)
    if run.state == "queued":
        say(f"job {run.title} is in Slurm's queue")
    elif not run.record:
        say(f"run {run.title} has no log: it was started by a release that kept none")
    keep_a_copy(run)


def _show(pieces: Iterable[bytes], own_words_apart: bool = False) -> None:
    """A rank's line starts with its prefix, and any other is launch's own."""
    for lines in pieces:
        parts = re.split(rb"(?m)^((?:(?:[^[\n].*)?\n)+)", lines) if own_words_apart else [lines]
        for place, part in enumerate(parts):
            stream = sys.stderr if place % 2 else sys.stdout
            stream.buffer.write(part)
            stream.buffer.flush()


def _conclude(run: Run) -> int:
    if not run.has_report:
        say(why_unfinished(run))
        return 125
    if verdict := run.result.verdict:
        coloured = sys.stderr.isatty() and not os.environ.get("NO_COLOR")
        sys.stderr.write(verdict_text(verdict, run.report_path, coloured))
    return run.result.exit_code


def why_unfinished(run: Run) -> str:
    record = run.record
    if record and run.is_unclaimed:
        return f"Slurm job {record.slurm_id} was requeued, but ended before its next run. It may have been cancelled."
    if record and record.queued:
        return f"Slurm job {record.slurm_job} ended before launch had started the run. See that job's log, and sacct."
    who = f"its lead on {record.lead.label}" if record and record.lead else "its launcher"
    return f"run {run.title} has no verdict: {who} was killed, or that machine went down. Its ranks ended with it."
