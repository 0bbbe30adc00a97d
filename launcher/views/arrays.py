"""An array of batch jobs, taken as a whole: which of its tasks have run, whether it is over, and what failed first.

A task is a run from the moment that launch starts in it. Of the tasks that wait, or that ended before then, only the
scheduler knows.
"""

from __future__ import annotations

import math
import os
import time
from typing import NamedTuple

from ..archive import store
from ..schedulers.base import QueuedJob, Scheduler
from . import catalogue
from .run import Run
from .run_state import MAY_GO_ON


class TaskFailure(NamedTuple):
    ended: float
    status: int
    summary: str
    run: Run | None = None  # None if the task never became one


class Array:
    """One array, from the runs of its tasks and from what its scheduler says of them."""

    def __init__(self, scheduler: Scheduler, array_id: str) -> None:
        self.scheduler, self.array_id = scheduler, array_id
        self._runs: dict[str, Run] = {}
        # The tasks seen to be over. The scheduler forgets each some minutes after its end.
        self._queued: dict[str, QueuedJob] = {}
        self._is_over: bool | None = None  # by the scheduler's last answer, or None if it gave none
        self._first_asked_at, self._ask_at = time.monotonic(), -math.inf

    def tasks(self) -> list[Run]:
        """List the runs of its tasks, oldest first. Of a task that was requeued, that is the latest to have begun."""
        return [self._runs.setdefault(run.run_id, run) for run in reversed(catalogue.tasks_of(self.array_id))]

    def is_over(self) -> bool:
        if (now := time.monotonic()) >= self._ask_at:
            # The whole site shares the scheduler, so the interval between two questions grows from 1 s to 15 s.
            self._ask_at = now + min(1 + (now - self._first_asked_at) / 60, 15)
            found = self.scheduler.find(self.array_id)
            self._queued |= {each.job_id: each for each in found or () if each.state == "over"}
            self._is_over = None if found is None else all(each.state == "over" for each in found)
        if self._is_over is not None:
            return self._is_over
        tasks = self.tasks()  # the scheduler does not answer from this machine, so the tasks' runs have to tell
        has_all = bool(tasks) and not self.count_missing(tasks)
        return has_all and not any(run.refresh() in MAY_GO_ON or run.was_requeued for run in tasks)

    def count_missing(self, tasks: list[Run]) -> int:
        """Return how many of its tasks have no run."""
        return max([len(tasks), *(run.record.array_size or 0 for run in tasks if run.record)]) - len(tasks)

    def first_failure(self) -> TaskFailure | None:
        """Of an array that is over, return the task that failed earliest."""
        tasks, failures = self.tasks(), []
        by_id = {run.record.own_job_id: run for run in tasks if run.record}
        for task_id, run in by_id.items():
            if run.refresh() != "succeeded":
                status = run.result.exit_code if run.state == "failed" else 125
                failures.append(TaskFailure(ended_at(run), status, f"task {task_id} was the first to fail", run))
        for each in self._queued.values():
            if each.job_id not in by_id and each.status:
                summary = (
                    f"task {each.job_id} ended before launch had started its run. If it was not cancelled, see its log"
                )
                failures.append(TaskFailure(each.ended, each.status, summary))
        if not failures and (self.count_missing(tasks) or not tasks):
            return TaskFailure(0, 125, f"not all tasks of job {self.array_id} have left a record here. See their logs")
        return min(failures, key=lambda failure: failure.ended, default=None)


def ended_at(run: Run) -> float:
    return os.path.getmtime(run.report_path) if run.has_report else store.last_written(run.run_id)


def meant_by(wanted: str | None, run: Run) -> Array | None:
    """Return the array that a command means, if `wanted` has led it to this run and does not name one task."""
    record = run.record
    if not (record and record.job_id):
        return None
    if record.array_id:
        return Array(run.scheduler, record.array_id) if wanted in (None, record.name, record.array_id) else None
    is_an_array = record.queued and any(each.is_a_task for each in run.scheduler.find(record.job_id) or ())
    return Array(run.scheduler, record.job_id) if is_an_array else None
