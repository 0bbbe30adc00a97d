"""One job from its plan to its report. The command line and the library both run this."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING

from ..config.hosts.selection import is_this_machine, this_machine
from ..config.job import Job, working_folder
from ..config.plan import Plan, make_plan
from ..config.recording import queued_run_id, record_of
from ..diagnosis import own_errors
from ..events import AttemptFailed, Event, Finished, Notice
from ..links import connector_for
from ..links.connector import Connector
from ..node.wire.loop import Loop
from ..results import Result
from ..runs import store
from ..runs.masking import masked
from ..runs.record import RunRecord
from .run_keeper import FOR_THE_DISK, Keeping, check_report_path, ensure_folder
from .warnings import warnings_for

# The rest is imported once the local agent is on its way, so that the two start up side by side.
if TYPE_CHECKING:
    from ..control.exchange import StallWarning, StopRequest
    from ..control.machine import Machine
    from ..sync.keeper import CodeKeeper
    from ..sync.snapshot import Snapshot
    from .control_socket import ControlSocket
    from .controller import Controller
    from .frontend import Frontend


def _with_a_token(job: Job, plan: Plan) -> Plan:
    """Without LAUNCH_TOKEN, nodes that start themselves prove that they have the same script."""
    if not plan.rendezvous or plan.rendezvous.token:
        return plan
    from ..links.identity import secret_from_the_code

    return plan._replace(rendezvous=plan.rendezvous._replace(token=secret_from_the_code(job)))


class Session:
    """Creating one raises LaunchError for bad input. From then on, every failure is a verdict."""

    keeps_logs = True

    def __init__(
        self, job: Job, on_event: Callable[[Event], object] | None = None, *, plan: Plan | None = None,
        run_id: str | None = None, loop: Loop | None = None,
    ) -> None:  # fmt: skip
        self.job, self.plan = job, plan or _with_a_token(job, make_plan(job))
        is_recorded = not (job.only_checks or job.each_host)
        self.run_id = run_id or (queued_run_id(job) if is_recorded else None) or store.new_run_id()
        # These look at disks, so before any heartbeat is owed.
        report = self._check_outputs()
        self._warnings = list(warnings_for(job, self.plan))
        self._snapshot = self._take_snapshot()
        self.loop = loop or Loop()
        self._impatient = False
        self._control_socket: ControlSocket | None = None
        with contextlib.ExitStack() as undo:
            undo.callback(self.loop.close)
            if connector := self._new_connector():
                undo.callback(connector.close)
            from ..console.console import Console

            self._console = Console(job, self.run_id, self.loop, on_event, self.keeps_logs)
            undo.callback(self._console.close)
            self.controller = self._new_controller(connector) if connector else None
            if self.controller:
                self.frontend: Frontend = self.controller
            else:
                from .follower import Follower

                self.frontend = Follower(job, self.plan, self.run_id, self.loop, self._console)
            undo.pop_all()
        if self.controller and self.plan.rendezvous and not self.plan.rendezvous.token:
            who = f"anybody who reaches port {self.plan.rendezvous.port} and knows the command line"
            risk = f"{who} can join or stop this job"
            self._warnings.append(Notice(f"{risk}. Set LAUNCH_TOKEN to the same secret on every node.", True))
        self._keeping = Keeping(self.loop, self._new_record() if is_recorded else None, report, job.secrets)
        self._console.to_the_record = self._keeping.log
        if self.controller and not job.syncs:  # a restart runs the files as they are by then
            self.controller.on_restart = lambda: self._keeping.ask_git(self._code_folder())
        self._notifier = None
        if job.notify and not job.only_checks and self.controller:
            from .notify import Notifier

            self._notifier = Notifier(job, self.loop, self._console.emit)
            self.controller.on_trouble = self._notify_of
        self._slurm = None
        if self.plan.scheduled and self.controller:
            from ..schedulers.slurm.ending import Ending

            controller = self.controller
            self._slurm = Ending(job, controller.machine, controller.connector, self.loop, controller.stop)
            controller.on_signalled = self._slurm.stop

    def _check_outputs(self) -> str | None:
        """Return the path of the report that the user asked for."""
        report = check_report_path(self.job)
        if self.job.log_dir:
            ensure_folder(self.job.log_dir, "--log-dir")
        return report

    def _take_snapshot(self) -> Snapshot | None:
        if not self.job.syncs:
            return None
        from ..sync.snapshot import Snapshot

        snapshot = Snapshot(working_folder(), self.job.cwd, self.job.env_file)
        self._warnings += snapshot.warnings()
        return snapshot

    def _new_connector(self) -> Connector | None:
        """Return None on a node that joins another's job."""
        job, plan = self.job, self.plan
        if not plan.rendezvous:
            return connector_for(job, plan, self.loop)
        from ..links.rendezvous import NotFirst, may_lead

        try:
            return connector_for(job, plan, self.loop) if may_lead(job, plan) else None
        except NotFirst:
            return None

    def _new_controller(self, connector: Connector) -> Controller:
        from .controller import Controller

        parts = self.job, self.plan, self.run_id, self.loop, self._console
        return Controller(*parts, connector, self._new_machine(), self._new_code_keeper())

    def _new_machine(self) -> Machine:
        if self.job.each_host:
            from ..control.lives.each_host import EachHost

            return EachHost(self.job, self.plan, self.run_id)
        from ..control.machine import Machine

        return Machine(self.job, self.plan, self.run_id)

    def _new_code_keeper(self) -> CodeKeeper | None:
        job, plan = self.job, self.plan
        together = [host.label for host in (plan.hosts if job.detach else plan.hosts[: plan.size])]
        if self._snapshot:
            from ..sync.upload import Upload

            return Upload(self._snapshot, self.loop, together)
        if job.each_host or (not plan.hosts[1:] and (job.hosts is None or is_this_machine(plan.hosts[0].name))):
            return None
        from ..sync.drift import Drift

        return Drift(job, self.loop, together, may_sync=not plan.rendezvous)

    def _code_folder(self) -> str | None:
        return self._snapshot.root if self._snapshot else self.job.cwd

    def _new_record(self) -> RunRecord:
        """Without SSH, a node knows only its own name."""
        hosts, size = ([this_machine()], 1) if self.plan.rendezvous else (self.plan.hosts, self.plan.size)
        return record_of(self.job, self.run_id, hosts, size)

    def _notify_of(self, trouble: AttemptFailed | StallWarning) -> None:
        assert self._notifier and self.controller
        failed = trouble if isinstance(trouble, AttemptFailed) else None
        result = self._keeping.described(masked(self.controller.machine.so_far(failed), self.job.secrets), ended=False)
        if isinstance(trouble, AttemptFailed):
            self._notifier.notify("failure", trouble.verdict.summary, result)
        else:
            self._notifier.notify("stall", trouble.text, result)

    def _notify_of_the_end(self, result: Result) -> None:
        """Only a request to stop that comes meanwhile cuts it short."""
        if notifier := self._notifier:
            impatient, self._impatient = self._impatient, False
            message = result.verdict.summary if result.verdict else "the job succeeded"
            self.loop.call(lambda: notifier.notify("end", message, result))
            self.loop.run_until(lambda: not notifier.busy or self._impatient)
            self._impatient = self._impatient or impatient
            self._keeping.write_late_lines()

    def stop(self, request: StopRequest) -> None:
        """On the loop, as is `kill`."""
        self._impatient = self._impatient or not request.warning
        if self._slurm:
            self._slurm.stop(request)
        else:
            self.frontend.stop(request)

    def _stop_for_good(self, request: StopRequest) -> None:
        if self._slurm:
            self._slurm.call_off_requeueing()
        self.stop(request)

    def kill(self) -> None:
        self._impatient = True
        self.frontend.kill()

    def run(self) -> Result:
        from .control_socket import ControlSocket

        console, frontend, keeping = self._console, self.frontend, self._keeping
        self._control_socket = ControlSocket(frontend, self._stop_for_good)
        try:
            try:
                keeping.start(self._code_folder())
                for notice in self._warnings:
                    console.emit(notice)
                result = self._conclude(self._drive())
                self.loop.call(console.flush)
                result = keeping.write_reports(result, console.emit)
            finally:
                self.loop.call(frontend.close)
            self.loop.call(console.flush)
            if not self.job.only_checks:
                self.loop.call(lambda: console.emit(Finished(result)))
            self._notify_of_the_end(result)
            self._drain()
            self.loop.run_until(lambda: not keeping.owes_the_report or self._impatient)
            if self._slurm:
                self._slurm.settle(lambda text: console.emit(Notice(text, warning=True)))
                self._drain()
            return result
        finally:
            if self._notifier:
                self._notifier.close()
            keeping.close()
            if self._control_socket:
                self._control_socket.close()
            console.close()
            self.loop.close()

    def _drive(self) -> Result:
        return self.frontend.run()

    def _conclude(self, result: Result) -> Result:
        """The ranks are gone, so from here on an error of ours changes nothing about the job."""

        def confess(error: Exception) -> None:
            outcome = result.verdict.summary if result.verdict else "it succeeded"
            self._console.say(f"{own_errors.describe(error)}launch: launch itself failed after the job: {outcome}\n")

        self.loop.on_error = confess
        result = masked(result, self.job.secrets)
        try:
            if self._slurm:
                result = self._slurm.conclude(result)
                if self._slurm.runs_again:
                    self._keeping.plan_the_next_run()
            if self.controller:
                self.controller.announce(result)
        except Exception as error:
            confess(error)
        return result

    def _drain(self) -> None:
        """Wait for a slow reader, as any program would, unless we were told to stop."""
        self.loop.run_until(lambda: not self._console.backlog or self._impatient, FOR_THE_DISK)
        self.loop.turn(0)  # the last write may have left a warning
        if self._console.logs_behind and not self._impatient:
            self._console.emit(Notice(f"still writing the logs in {self.job.log_dir}. Ctrl-C gives them up.", True))
        self.loop.run_until(lambda: not self._console.backlog or self._impatient)
        before = -1
        while (left := self._console.backlog) and left != before:
            self.loop.run_until(lambda: not self._console.backlog, 1)
            before = left
