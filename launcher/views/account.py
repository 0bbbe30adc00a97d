"""Gathering all that is known of how a run went, or is going, for `launch report`."""

from __future__ import annotations

import contextlib
from typing import NamedTuple

from ..archive import series as stored_series
from ..archive.record import timestamp
from ..archive.series import Series
from ..diagnosis.kinds import INTERRUPTED
from ..errors import LaunchError
from ..links.visit import Unreachable
from ..node.errands.run_files import run_path
from ..results import Result, from_report
from ..runtime import control_socket
from . import catalogue
from .log import keep_the_series
from .run import Run

_TIMEOUT = 30.0


class Account(NamedTuple):
    """A run's result, or what that would be so far, and its series if there is one."""

    run: Run
    result: Result
    series: Series | None

    @property
    def has_ended(self) -> bool:
        """Whether `result` is the run's own report."""
        return self.run.state in ("succeeded", "failed")

    @property
    def outcome(self) -> str:
        """Say how the run stands, in words that follow its name."""
        if self.has_ended:
            if not self.result.verdict:
                return self.result.how_it_succeeded
            return "was stopped" if self.result.verdict.kind == INTERRUPTED.name else "failed"
        return "is running" if self.run.state == "running" else "did not finish"


def of(run: Run) -> Account:
    """Raises LaunchError for a run that waits in a queue, or whose host is out of reach."""
    if run.state == "queued":
        raise LaunchError(f"job {run.title} is still in {run.scheduler.name}'s queue, so there is nothing to report.")
    series = None
    if run.state in ("running", "unreachable"):
        catalogue.check_that_it_answers(run)
        # The launcher of an earlier release does not know the request, and hangs up.
        with contextlib.suppress(TimeoutError, Unreachable):
            answer = run.contact.ask(control_socket.SoFar(), _TIMEOUT)
            series = stored_series.from_json(answer) if answer else None
        if not (series and series.so_far):
            series = None
            run.refresh()
    series = series or _stored(run)
    if run.has_report and run.state != "running":
        return Account(run, run.result, series)
    return Account(run, from_report(series.so_far) if series and series.so_far else _from_the_record(run), series)


def _stored(run: Run) -> Series | None:
    """Read the series from the run's folder, or from its lead."""
    with contextlib.suppress(OSError), open(run_path(run.run_id, stored_series.FILE), "rb") as file:
        return stored_series.decode(file.read())
    with contextlib.suppress(Unreachable, OSError):
        return stored_series.decode(keep_the_series(run)) if run.record and run.record.lead else None
    return None


def _from_the_record(run: Run) -> Result:
    if not (record := run.record):
        raise LaunchError(run.why_unfinished())
    return Result(
        run.run_id, command=record.command, cwd=record.cwd, name=record.name, commit=record.commit,
        started=timestamp(record.started),
    )  # fmt: skip
