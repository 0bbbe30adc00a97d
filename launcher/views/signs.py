"""Looking for the signs that a run leaves: its files, its lock, its socket, its lead, and its place in a queue.

`run_state.py` says what each sign is, and decides from them. What is learnt by a login or from a scheduler is stored
in the run's folder once it is final, so that nobody has to be asked again.
"""

from __future__ import annotations

import contextlib
import datetime
import functools
import json
import math
import os
import socket
import time
from typing import Literal

from .. import schedulers
from ..archive import record as records
from ..archive import requeued, store
from ..archive.record import RunRecord
from ..archive.recorder import HEARTBEAT
from ..errors import LaunchError
from ..links.visit import Unreachable
from ..node.errands.run_files import REPORT, run_path
from ..node.system import folder_use
from ..node.wire.records import load
from ..results import Result, from_report
from ..runtime.control_socket import JobStatus, Status
from ..schedulers.base import QueuedJob
from .contact import Contact
from .run_state import RunState

_HEARTBEAT_TIMEOUT = 12 * HEARTBEAT  # generous, since NFS may show a folder's old time for a minute
_BETWEEN_QUESTIONS = 5.0  # the least seconds between two questions to a scheduler, which the whole site shares


def _place_of(jobs: list[QueuedJob]) -> Literal["waiting", "running", "over"]:
    """Sum up a job, or the tasks of an array. It is over if all are, or if the scheduler has forgotten them."""
    states = {each.state for each in jobs} - {"over"}
    return "running" if states - {"waiting"} else "waiting" if states else "over"


class RunSigns:
    """The `Signs` of `run_state.py`, for a real run."""

    def __init__(self, run_id: str) -> None:
        self._run_id = run_id
        self.latest_record = records.read(run_id)
        self.contact = Contact(run_id, self.latest_record)
        self.status: JobStatus | None = None  # its launcher's last answer
        self.trouble = ""  # why its lead could not be reached
        self._place: Literal["waiting", "running", "over"] | None = None
        self._asked_at = -math.inf

    @functools.cached_property
    def result(self) -> Result:
        """The result in the run's report. Use it only if there is a report."""
        path = store.report_path(self._run_id)
        try:
            with open(path, "rb") as file:
                return from_report(json.load(file))
        except ValueError as error:
            raise LaunchError(f"the report {path} is damaged ({error}). Use the job's log.") from None

    def ending_in_the_report(self) -> RunState | None:
        if not os.path.exists(store.report_path(self._run_id)):
            return None
        try:
            return "succeeded" if self.result.ok else "failed"
        except LaunchError:
            return "unfinished"

    def is_noted_as_over(self) -> bool:
        return os.path.exists(run_path(self._run_id, store.OVER))

    def note_that_it_is_over(self, how: bytes = b"") -> None:
        with contextlib.suppress(OSError):
            store.write_private(self._run_id, store.OVER, how)

    def record(self) -> RunRecord | None:
        """Return the run's record. That of a queued run is read anew, since the run replaces it when it begins."""
        if not self.latest_record or self.latest_record.queued:
            self.latest_record = records.read(self._run_id)
            self.contact = Contact(self._run_id, self.latest_record)
        return self.latest_record

    def answers_here(self) -> bool:
        return self._ask_for_status(only_here=True)

    def _ask_for_status(self, only_here: bool) -> bool:
        try:
            answer = self.contact.ask(Status(), 2, only_here)
            self.status = load(JobStatus, answer) if answer else None
        except TimeoutError:
            self.status = JobStatus("suspended")
        return self.status is not None

    def holds_its_folder(self) -> bool | None:
        return folder_use.is_held(run_path(self._run_id))

    def lead_is_alive(self) -> bool | None:
        is_being_handed_over = self.holds_its_folder()
        try:
            if self._ask_for_status(only_here=False):
                return True
            seen = self.contact.look_at_the_lead()
        except Unreachable as error:
            self.trouble = str(error)
            return None
        if seen.report:
            self._keep_report(seen.report)
        elif seen.alive or is_being_handed_over:
            return True
        else:
            self.note_that_it_is_over(b"" if seen.has_a_record else store.UNRECORDED)
        return False

    def _keep_report(self, text: str) -> None:
        """Store a copy of the lead's report, dated to the run's end. The lead may be rented, and gone tomorrow."""
        store.write_private(self._run_id, REPORT, text.encode())
        with contextlib.suppress(LaunchError, ValueError):
            ended = datetime.datetime.fromisoformat(self.result.ended or "").timestamp()
            os.utime(store.report_path(self._run_id), (ended, ended))

    def place_in_the_queue(self) -> Literal["waiting", "running", "over"] | None:
        record = self.latest_record
        if record and record.job_id and time.monotonic() > self._asked_at + _BETWEEN_QUESTIONS:
            found = schedulers.named(record.scheduler, os.environ).find(record.own_job_id)
            self._place, self._asked_at = None if found is None else _place_of(found), time.monotonic()
            if self._place == "over":
                self.note_that_it_is_over()
        return self._place

    def awaits_its_next_start(self) -> bool:
        return bool(self.latest_record and self.latest_record.queued) and requeued.is_unclaimed(self._run_id)

    def was_started_here(self) -> bool:
        return bool(self.latest_record and self.latest_record.machine == socket.gethostname())

    def has_a_heartbeat(self) -> bool:
        try:
            return time.time() - os.path.getmtime(run_path(self._run_id)) < _HEARTBEAT_TIMEOUT
        except OSError:
            return False
