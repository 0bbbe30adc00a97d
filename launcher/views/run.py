"""One run, and what state it is in."""

from __future__ import annotations

import contextlib
import datetime
import functools
import json
import os
import socket
import time
from collections.abc import Iterator
from typing import Literal

from ..errors import LaunchError
from ..links.visit import Unreachable
from ..node.errands.run_files import REPORT, run_path
from ..node.system import folder_use
from ..node.wire.records import load
from ..results import Result, from_report
from ..runs import record as records
from ..runs import requeued, store
from ..runs.recorder import HEARTBEAT
from ..runtime.control_socket import JobStatus, Status
from ..schedulers.slurm import follow
from .contact import Contact

State = Literal["queued", "running", "succeeded", "failed", "unfinished", "unreachable"]
MAY_GO_ON = ("queued", "running", "unreachable")
_SILENT_FOR = 12 * HEARTBEAT  # NFS keeps a folder's time for a minute


class Run:
    def __init__(self, run_id: str) -> None:
        self.run_id = run_id
        self.record = records.read(run_id)
        self.contact = Contact(run_id, self.record)
        self.status: JobStatus | None = None
        self.trouble = ""  # why it is unreachable
        self._state: State | None = None
        self._slurm_said: tuple[float, State | None] = (-1e9, None)

    @property
    def name(self) -> str | None:
        return self.record.name if self.record else None

    @property
    def title(self) -> str:
        return f"{self.run_id} ({self.name})" if self.name else self.run_id

    @property
    def how_to_forget(self) -> str:
        return f"If that machine is gone for good: launch stop --forget {self.run_id}"

    @property
    def was_requeued(self) -> bool:
        return bool(self.record and self.record.next_run)

    @property
    def is_unclaimed(self) -> bool:
        """Tell whether it is the next run of a requeued job, and has not begun."""
        return bool(self.record and self.record.queued) and requeued.is_unclaimed(self.run_id)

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

    @functools.cached_property
    def started(self) -> float:
        """Without a record, its end has to do."""
        if self.record:
            return self.record.started
        return os.path.getmtime(self.report_path) if self.has_report else time.time()

    @property
    def report_path(self) -> str:
        return store.report_path(self.run_id)

    @property
    def has_report(self) -> bool:
        return os.path.exists(self.report_path)

    @functools.cached_property
    def result(self) -> Result:
        """Only for a run that has a report."""
        try:
            with open(self.report_path, "rb") as file:
                return from_report(json.load(file))
        except ValueError as error:
            raise LaunchError(f"the report {self.report_path} is damaged ({error}). Use the job's log.") from None

    @property
    def state(self) -> State:
        return self._state or self.refresh()

    def refresh(self) -> State:
        """Life first, then the report: a job that ends between the two must not look as if it had vanished."""
        state: State = "unfinished"
        if not self.has_report and not os.path.exists(run_path(self.run_id, store.OVER)):
            try:
                state = self._sign_of_life()
            except Unreachable as error:
                state, self.trouble = "unreachable", str(error)
        if self.has_report:
            try:
                state = "succeeded" if self.result.ok else "failed"
            except LaunchError:
                state = "unfinished"
        self._state = state
        return state

    def _sign_of_life(self) -> State:
        if not self.record or self.record.queued:
            self.record = records.read(self.run_id)
            self.contact = Contact(self.run_id, self.record)
        record, held = self.record, folder_use.is_held(run_path(self.run_id))
        if self._ask_for_status(only_here=True):
            return "running"
        if not record:
            return "unfinished"
        if record.lead:
            return self._ask_the_lead(held)
        if held:
            return "running"
        if record.queued:
            state = self._ask_slurm(record.slurm_id) or "queued"
            return "queued" if state == "running" and self.is_unclaimed else state
        if held is False and record.machine == socket.gethostname():
            return "unfinished"
        if record.slurm_job and self._ask_slurm(record.slurm_id) in ("queued", "unfinished"):
            return "unfinished"
        return "running" if self._shows_a_heartbeat() else "unfinished"

    def _shows_a_heartbeat(self) -> bool:
        try:
            return time.time() - os.path.getmtime(run_path(self.run_id)) < _SILENT_FOR
        except OSError:
            return False

    def _ask_for_status(self, only_here: bool) -> bool:
        try:
            answer = self.contact.ask(Status(), 2, only_here)
            self.status = load(JobStatus, answer) if answer else None
        except TimeoutError:
            self.status = JobStatus("suspended")
        return self.status is not None

    def _ask_the_lead(self, being_handed_over: bool | None) -> State:
        if self._ask_for_status(only_here=False):
            return "running"
        seen = self.contact.look_at_the_lead()
        if seen.report:
            self._keep_report(seen.report)
        elif seen.alive or being_handed_over:
            return "running"
        else:
            self.note_that_it_is_over(b"" if seen.has_a_record else store.UNRECORDED)
        return "unfinished"

    def _keep_report(self, text: str) -> None:
        """The rented machine may be gone tomorrow."""
        store.write_private(self.run_id, REPORT, text.encode())
        with contextlib.suppress(LaunchError, ValueError):
            ended = datetime.datetime.fromisoformat(self.result.ended or "").timestamp()
            os.utime(self.report_path, (ended, ended))

    def _ask_slurm(self, job_id: str) -> State | None:
        """Return None while it does not answer. The whole site shares it, so an answer lasts a while."""
        asked_at, state = self._slurm_said
        if time.monotonic() > asked_at + 5:
            fields = follow.describe(job_id)
            said = "COMPLETED" if fields is None else fields.get("JobState")
            waits = said in ("PENDING", "CONFIGURING", "REQUEUE_HOLD")
            state = None if not said else "unfinished" if said in follow.OVER else "queued" if waits else "running"
            self._slurm_said = time.monotonic(), state
            if state == "unfinished":
                self.note_that_it_is_over()
        return state

    def note_that_it_is_over(self, how: bytes = b"") -> None:
        """Then nobody has to be asked again."""
        with contextlib.suppress(OSError):
            store.write_private(self.run_id, store.OVER, how)

    @property
    def is_unrecorded(self) -> bool:
        """Tell whether its lead's host was found to have nothing of it, or was given up."""
        with contextlib.suppress(OSError), open(run_path(self.run_id, store.OVER), "rb") as file:
            return file.read() == store.UNRECORDED
        return False
