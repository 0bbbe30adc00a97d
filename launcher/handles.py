"""`launcher.submit()` and `launcher.runs()`: the library's view of jobs that do not depend on the calling program.

Both give a `RunHandle`, which does what `launch ps`, `logs`, `attach` and `stop` do. Nothing here stops a job unless
it is asked to: not the end of the program, and not KeyboardInterrupt.
"""

from __future__ import annotations

import dataclasses
import math
import os
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, overload

from .archive import store
from .diagnosis import kinds
from .errors import JobFailed
from .freeze import submitting
from .options import Path, SubmitOptions
from .results import Result
from .schedulers.slurm import batch, keywords
from .views import arrays, catalogue, stopping
from .views.arrays import Array
from .views.log import Log
from .views.run import Run
from .views.run_state import MAY_GO_ON, RunState

if TYPE_CHECKING:
    from typing_extensions import Unpack

_BETWEEN_LOOKS = 0.2


class RunHandle:
    """A job that waits, runs or has ended. It follows the job through its requeues.

    The handle of an array that was just submitted stands for all of its tasks.
    """

    def __init__(self, run: Run, check: bool, array: Array | None = None, dry_run: Result | None = None) -> None:
        self._run, self._check, self._array, self._dry_run = run, check, array, dry_run

    def __repr__(self) -> str:
        return f"<RunHandle {self._run.title}>"

    @property
    def run_id(self) -> str:
        return self._run.run_id

    @property
    def name(self) -> str | None:
        return self._run.name

    @property
    def job_id(self) -> str | None:
        """The id that its scheduler has for it."""
        return self._array.array_id if self._array else (self._run.record and self._run.record.own_job_id) or None

    @property
    def state(self) -> RunState:
        """As `launch ps -a --json` gives it. It is looked up anew each time."""
        if self._dry_run:
            return "succeeded"
        if self._array and not self._array.is_over():
            return "running" if self._array.tasks() else "queued"
        if self._array:
            return "failed" if self._array.first_failure() else "succeeded"
        while True:
            with self._run.contact:
                state = self._run.refresh()
            if state in MAY_GO_ON or not (following := self._run.next_run()):
                return state
            self._run = following

    def _has_ended(self) -> bool:
        """An array's `state` would read the records of all runs, which `wait` should not do at every look."""
        return self._array.is_over() if self._array else self.state not in MAY_GO_ON

    @property
    def report(self) -> Result | None:
        """How it has ended, or None until then. For an array, that is the task which failed first, if one did."""
        if not self._has_ended():
            return None
        if self._dry_run:
            return self._dry_run
        if not self._array:
            return _result_of(self._run)
        if not (failure := self._array.first_failure()):
            return _result_of(self._array.tasks()[-1])
        if not (failure.run and failure.run.record):
            return _unfinished(self.run_id, failure.summary, failure.status)
        result = _result_of(failure.run)
        assert result.verdict
        summary = f"in task {failure.run.record.task_id}, {result.verdict.summary}"
        return dataclasses.replace(result, verdict=dataclasses.replace(result.verdict, summary=summary))

    @property
    def log(self) -> str:
        """All of its output so far, with each rank's prefix. An array's tasks come one after another."""
        pieces: list[bytes] = []
        for latest in self._array.tasks() if self._array else [self._run]:
            if self._array and latest.record:
                pieces.append(f"launch: task {latest.record.task_id} is run {latest.title}\n".encode())
            for run in (*catalogue.earlier_runs(latest), *latest.through_requeues()):
                with run.contact:
                    pieces += Log(run).read()
        return b"".join(pieces).decode(errors="replace")

    @overload
    def wait(self, timeout: None = None) -> Result: ...
    @overload
    def wait(self, timeout: float) -> Result | None: ...
    def wait(self, timeout: float | None = None) -> Result | None:
        """Return the report, or None if the job has not ended by then. Raises JobFailed unless `check` is off."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while not (result := self.report):
            if (left := deadline - time.monotonic()) <= 0:
                return None
            time.sleep(min(left, _BETWEEN_LOOKS))
        if self._check and not result.ok:
            raise JobFailed(result)
        return result

    def stop(self) -> None:
        """Do as `launch stop` does, and return once the job is gone. `wait` then returns its result."""
        if self._has_ended():
            return
        self._check = False  # a stop that was asked for is no failure to raise
        for run in stopping.cancel_waiting_tasks(self._array) if self._array else [self._run]:
            stopping.stop(run)
        self.wait()


def _result_of(run: Run) -> Result:
    if not run.has_report:
        return _unfinished(run.run_id, run.why_unfinished())
    return dataclasses.replace(run.result, report=run.report_path)


def _unfinished(run_id: str, summary: str, status: int = 125) -> Result:
    verdict = dataclasses.replace(kinds.UNFINISHED.verdict(summary, None), measured=False, exit_code=status)
    return Result(run_id, status, verdict=verdict)


def submit(
    target: Path | None, args: Sequence[Any] = (), *, check: bool = True, **options: Unpack[SubmitOptions]
) -> RunHandle:
    """Submit a script to Slurm as `launch sbatch` does, and return at once.

    The options are those of `run` and of `launch sbatch`, with underscores.
    """
    job, composed = keywords.compose(target, args, options)
    if job.dry_run:
        print(os.fsencode(composed.script).decode(errors="backslashreplace"), end="")
        run_id = store.new_run_id()
        return RunHandle(Run(run_id), check, dry_run=Result(run_id))
    batch.check_files(job)
    run = Run(submitting.submit(composed, job).run_id)
    handle = RunHandle(run, check, arrays.meant_by(None, run))
    if options.get("wait"):
        handle.wait()
    return handle


def runs(name: str | None = None, *, check: bool = True) -> list[RunHandle]:
    """List your runs, newest first: all of them, or those with this name, id or job id.

    A job that was requeued is listed once, and each task of an array by itself.
    """
    found = catalogue.known() if name is None else catalogue.named(str(name))[0]
    run_ids = {run.run_id for run in found}
    return [RunHandle(run, check) for run in found if not (run.record and run.record.next_run in run_ids)]
