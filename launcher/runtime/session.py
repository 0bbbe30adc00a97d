"""One job from its plan to its report. The command line and the library both run this."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from ..config.job import Job
from ..config.plan import Plan, make_plan
from ..config.warnings import warnings_for
from ..diagnosis import own_errors
from ..errors import LaunchError
from ..events import Event, Finished, Notice
from ..links import connector_for
from ..links.connector import Connector
from ..node.wire.loop import Loop
from ..results import Result
from ..runs import store

# The rest is imported once the local agent is on its way, so that the two start up side by side.
if TYPE_CHECKING:
    from ..control.exchange import StopRequest
    from .frontend import Frontend

_FOR_THE_DISK = 10.0


class Session:
    """Creating one raises LaunchError for bad input. From then on, every failure is a verdict."""

    def __init__(self, job: Job, on_event: Callable[[Event], object] | None = None) -> None:
        self.job, self.plan, self.run_id = job, make_plan(job), store.new_run_id()
        self._report = check_report_path(job)
        if job.log_dir:
            _ensure_folder(job.log_dir, "--log-dir")
        self._warnings = list(warnings_for(job, self.plan))  # they look at disks, so before any heartbeat is owed
        self.loop = Loop()
        self._impatient = False
        with contextlib.ExitStack() as undo:
            undo.callback(self.loop.close)
            if connector := _connector(job, self.plan, self.loop):
                undo.callback(connector.close)
            from ..console.console import Console
            from .controller import Controller

            self._console = Console(job, self.run_id, self.loop, on_event)
            undo.callback(self._console.close)
            parts = job, self.plan, self.run_id, self.loop, self._console
            self.controller = Controller(*parts, connector) if connector else None
            if self.controller:
                self.frontend: Frontend = self.controller
            else:
                from .follower import Follower

                self.frontend = Follower(*parts)
            undo.pop_all()
        if self.controller and self.plan.rendezvous and not self.plan.rendezvous.token:
            risk = f"anybody who reaches port {self.plan.rendezvous.port} can join or stop this job"
            self._warnings.append(Notice(f"{risk}. Set LAUNCH_TOKEN to the same secret on every node.", True))
        self._unwritten: set[str] = set()  # reports
        self._slurm = None
        if self.plan.scheduled and self.controller:
            from ..slurm.ending import Ending

            controller = self.controller
            self._slurm = Ending(job, controller.machine, controller.connector, self.loop, controller.stop)
            controller.on_signalled = self._slurm.stop

    def stop(self, request: StopRequest) -> None:
        """On the loop, as is `kill`."""
        self._impatient = self._impatient or not request.warning
        if self._slurm:
            self._slurm.stop(request)
        else:
            self.frontend.stop(request)

    def kill(self) -> None:
        self._impatient = True
        self.frontend.kill()

    def run(self) -> Result:
        from .control_socket import ControlSocket

        console, frontend = self._console, self.frontend
        control_socket = ControlSocket(frontend, self.stop)
        try:
            try:
                for notice in self._warnings:
                    console.emit(notice)
                result = self._record(self._conclude(frontend.run()))
            finally:
                self.loop.call(frontend.close)
            self.loop.call(console.flush)
            if self.job.target is not None:
                self.loop.call(lambda: console.emit(Finished(result)))
            self._drain()
            self.loop.run_until(lambda: self._report not in self._unwritten or self._impatient)
            if self._slurm:
                self._slurm.requeue_if_due(lambda text: console.emit(Notice(text, warning=True)))
                self._drain()
            return result
        finally:
            control_socket.close()
            console.close()
            self.loop.close()

    def _conclude(self, result: Result) -> Result:
        """The ranks are gone, so from here on an error of ours changes nothing about the job."""

        def confess(error: Exception) -> None:
            outcome = result.verdict.summary if result.verdict else "it succeeded"
            self._console.say(f"{own_errors.describe(error)}launch: launch itself failed after the job: {outcome}\n")

        self.loop.on_error = confess
        try:
            result = self._slurm.conclude(result) if self._slurm else result
            if self.controller:
                self.controller.announce(result)
        except Exception as error:
            confess(error)
        return result

    def _drain(self) -> None:
        """Wait for a slow reader, as any program would, unless we were told to stop."""
        self.loop.run_until(lambda: not self._console.backlog or self._impatient, _FOR_THE_DISK)
        if self._console.logs_behind and not self._impatient:
            self._console.emit(Notice(f"still writing the logs in {self.job.log_dir}. Ctrl-C gives them up.", True))
        self.loop.run_until(lambda: not self._console.backlog or self._impatient)
        before = -1
        while (left := self._console.backlog) and left != before:
            self.loop.run_until(lambda: not self._console.backlog, 1)
            before = left

    def _record(self, result: Result) -> Result:
        """Write the reports on threads: a hung disk must not keep the verdict from the user."""
        writers: dict[str, Callable[[], object]] = {}
        if self.job.target is not None:
            writers[store.report_path(result.run_id)] = functools.partial(store.store, result)
        if self._report:
            writers[self._report] = functools.partial(store.write_report, self._report, result)
        written = set()

        def attempt(path: str) -> Exception | None:
            try:
                writers[path]()
            except Exception as error:
                return error
            return None

        def done(path: str, error: Exception | None) -> None:
            self._unwritten.discard(path)
            if isinstance(error, OSError):
                self._console.emit(Notice(f"cannot write the report {path}: {error.strerror}", True))
            elif error:
                raise error
            else:
                written.add(path)

        self._unwritten = set(writers)
        for path in writers:
            self.loop.background(functools.partial(attempt, path), functools.partial(done, path))
        self.loop.run_until(lambda: not self._unwritten, _FOR_THE_DISK)
        for path in self._unwritten:
            then = "Waiting for it; Ctrl-C gives up." if path == self._report else "It may stay unwritten."
            self._console.emit(Notice(f"the file system under the report {path} does not answer. {then}", True))
        return dataclasses.replace(result, report=next((path for path in reversed(writers) if path in written), None))


def _ensure_folder(folder: str, flag: str) -> None:
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError as error:
        raise LaunchError(f"{flag}: cannot create the folder {folder}: {error.strerror}. Name another.") from None
    if not os.access(folder, os.W_OK):
        raise LaunchError(f"{flag}: cannot write to the folder {folder}. Name another.")


def check_report_path(job: Job) -> str | None:
    """Find out now, not after three days of training."""
    if not job.report:
        return None
    path = os.path.abspath(job.report)
    if os.path.isdir(path):
        raise LaunchError(f"--report: {job.report} is a folder. Name a file.")
    if not os.path.exists(path):
        _ensure_folder(os.path.dirname(path), "--report")
    return path


def _connector(job: Job, plan: Plan, loop: Loop) -> Connector | None:
    """Return None on a node that joins another's job."""
    if not plan.rendezvous:
        return connector_for(job, plan, loop)
    from ..links.rendezvous import NotFirst, may_lead

    try:
        return connector_for(job, plan, loop) if may_lead(job, plan) else None
    except NotFirst:
        return None
