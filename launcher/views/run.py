"""One run, as commands such as `launch ps` and `logs` see it from another terminal."""

from __future__ import annotations

import contextlib
import functools
import os
import time
from collections.abc import Iterator

from .. import schedulers
from ..archive import record as records
from ..archive import store
from ..archive.record import RunRecord
from ..node.errands.run_files import run_path
from ..results import Result
from ..runtime.control_socket import JobStatus
from ..schedulers.base import Scheduler
from .contact import Contact
from .run_state import RunState, state_of
from .signs import RunSigns


class Run:
    """A past or present run, with its record, its state and its result.

    Creating one reads only the run's record. Finding out its state may take a login, or a call to a scheduler.
    """

    def __init__(self, run_id: str) -> None:
        self.run_id = run_id
        self._signs = RunSigns(run_id)
        self._state: RunState | None = None

    @property
    def state(self) -> RunState:
        """The run's state at the last `refresh`. The first use calls `refresh` itself."""
        return self._state or self.refresh()

    def refresh(self) -> RunState:
        self._state = state_of(self._signs)
        return self._state

    @property
    def record(self) -> RunRecord | None:
        return self._signs.latest_record

    @property
    def contact(self) -> Contact:
        return self._signs.contact

    @property
    def status(self) -> JobStatus | None:
        """What its launcher said at the last `refresh`, if that was asked."""
        return self._signs.status

    @property
    def trouble(self) -> str:
        """Why it is unreachable."""
        return self._signs.trouble

    @property
    def scheduler(self) -> Scheduler:
        return schedulers.named(self.record.scheduler if self.record else None, os.environ)

    @property
    def name(self) -> str | None:
        return self.record.name if self.record else None

    @property
    def title(self) -> str:
        return f"{self.run_id} ({self.name})" if self.name else self.run_id

    @functools.cached_property
    def started(self) -> float:
        """When the run began. Without a record, the time of its report stands in, or else the present."""
        if self.record:
            return self.record.started
        return os.path.getmtime(self.report_path) if self.has_report else time.time()

    @property
    def report_path(self) -> str:
        return store.report_path(self.run_id)

    @property
    def has_report(self) -> bool:
        return os.path.exists(self.report_path)

    @property
    def result(self) -> Result:
        """The result in the run's report. Use it only if there is a report."""
        return self._signs.result

    @property
    def was_requeued(self) -> bool:
        return bool(self.record and self.record.next_run)

    @property
    def is_unclaimed(self) -> bool:
        """Whether it is the next run of a requeued job, and has not begun."""
        return self._signs.awaits_its_next_start()

    def through_requeues(self) -> Iterator[Run]:
        """Yield this run and those that follow it. Each is looked for only when it is asked for."""
        run: Run | None = self
        while run:
            yield run
            run = run.next_run()

    def next_run(self) -> Run | None:
        """Return the run that follows one which has ended in a requeue."""
        record = records.read(self.run_id) if self.has_report else None
        following = Run(record.next_run) if record and record.next_run else None
        return following if following and following.record else None

    @property
    def how_to_forget(self) -> str:
        return f"If that machine is gone for good: launch stop --forget {self.run_id}"

    def forget(self) -> None:
        """Count it as ended from now on, though its host cannot say so."""
        self._signs.note_that_it_is_over(store.UNRECORDED)

    def why_unfinished(self) -> str:
        """Say why a run that has ended has no report."""
        record = self.record
        if not record:
            return f"how run {self.title} ended is not known: its record is missing or damaged, and it has no report."
        job = f"{record.scheduler} job {record.own_job_id}"
        if self.is_unclaimed:
            return f"{job} was requeued, but ended before its next run. It may have been cancelled."
        if record.queued:
            return f"{job} ended before launch had started the run. If it was not cancelled, see its log."
        if record.lead and self._is_unrecorded():
            lead = record.lead.label
            return f"how run {self.title} ended is not known: {lead}, which led it, has no record of it to give."
        who = f"its lead on {record.lead.label}" if record.lead else "its launcher"
        then = "Its ranks were then stopped."
        return f"run {self.title} has no verdict: {who} was killed, or that machine went down. {then}"

    def _is_unrecorded(self) -> bool:
        """Tell whether the lead's host was found to have no record of the run, or the user has given that host up."""
        with contextlib.suppress(OSError), open(run_path(self.run_id, store.OVER), "rb") as file:
            return file.read() == store.UNRECORDED
        return False
