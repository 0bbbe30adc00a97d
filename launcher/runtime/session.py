"""One job in the process that runs it, from its first warning to its report.

The command line, the library and the lead of a detached job all run a `Session`. It is given its parts, usually by
`opening.py`, and it puts the steps around them in order: start the record, drive the job, write the report, show the
verdict, notify, and wait until all output is out.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ..archive.masking import masked
from ..control.exchange import StopRequest
from ..diagnosis import kinds, own_errors
from ..events import AttemptFailed, Event, Found, Notice, StageStarted
from ..results import Result
from .control_socket import ControlSocket
from .controller import Controller
from .frontend import Frontend
from .notify import Notifier, Occasion
from .run_keeper import DISK_TIMEOUT


class Session:
    """Call `run` once, within a `with` block. The other methods are for callbacks on the job's loop.

    `frontend` drives the job. `hand_over`, if given, is called once it has done so without a failure, to pass the
    job on to another process. Its result then counts.
    """

    def __init__(
        self, frontend: Frontend, warnings: Sequence[Notice] = (), hand_over: Callable[[Session], Result] | None = None
    ) -> None:
        self.frontend, self._warnings, self._hand_over = frontend, warnings, hand_over
        self.job, self.loop, self.run_id = frontend.job, frontend.loop, frontend.keeper.run_id
        self._console, self._keeper = frontend.console, frontend.keeper
        self.controller = frontend if isinstance(frontend, Controller) else None
        self._is_impatient = False  # the user has asked for a stop, so nothing slow is waited for at the end
        self._control_socket: ControlSocket | None = None
        self._notifier: Notifier | None = None
        if self.controller:
            self.controller.listeners.append(self._hear)
            if self.job.notify and not self.job.only_checks:
                self._notifier = Notifier(self.job, self.loop, self._console.emit)

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *_: object) -> None:
        self._keeper.close()
        self.let_go()
        self._console.close()
        self.loop.close()

    def run(self) -> Result:
        console, frontend, keeper = self._console, self.frontend, self._keeper
        self._control_socket = ControlSocket(frontend, self._stop_for_good)
        # Set if launchers on other nodes follow this one.
        leader = self.controller if frontend.plan.rendezvous else None
        try:
            for notice in self._warnings:
                console.emit(notice)
            result = frontend.run()
            frontend.freezer.finish()
            if result.ok and self._hand_over:
                result = self._hand_over(self)
            result = self._conclude(result)
            self.loop.call(console.flush)
            result = keeper.write_reports(result, console.emit)
            # mpirun kills all tasks once one has failed. So the verdict is shown before the followers get it and exit.
            if leader:
                self._tell_the_user(result)
                self.loop.run_until(lambda: not console.backlog, 1)
                self.loop.call(lambda: leader.announce(result))
        finally:
            self.loop.call(frontend.close)
        if not leader:
            self._tell_the_user(result)
        self._drain()
        self.loop.run_until(lambda: not keeper.owes_the_report or self._is_impatient)
        if self.controller:
            self.controller.ending.finish()
            self._drain()
        return result

    def stop(self, signal: int = 0, is_a_warning: bool = False) -> None:
        """Stop the job, for that signal or on request. After a scheduler's warning the ranks checkpoint first."""
        self._is_impatient = self._is_impatient or not is_a_warning
        self.frontend.stop(StopRequest(signal, warning=is_a_warning))

    def kill(self) -> None:
        self._is_impatient = True
        self.frontend.kill()

    @property
    def can_be_reached(self) -> bool:
        """Whether commands such as `launch stop` would find this run."""
        return bool(self._control_socket and self._control_socket.listening) and self._keeper.has_written

    def let_go(self) -> None:
        """Stop answering for the run: write nothing more, notify nobody, and take no more commands."""
        self._keeper.give_up()
        for part in (self._notifier, self._control_socket):
            if part:
                part.close()
        self._notifier = self._control_socket = None

    def _stop_for_good(self) -> None:
        """Stop the job for `launch stop`, and see that it is not requeued.

        A program's `stop()` does not call off requeueing, since it may only be answering a scheduler's signal.
        """
        if self.controller:
            self.controller.ending.call_off_requeueing()
        self.stop()

    def _hear(self, event: Event) -> None:
        if isinstance(event, StageStarted) and event.stage == "train" and event.attempt:
            if self.job.no_freeze and not self.job.syncs:
                self._keeper.ask_git()  # a restart then runs the files as they are by that time
        elif isinstance(event, AttemptFailed):
            self._notify_of_trouble("failure", event.verdict.summary, event)
        elif isinstance(event, Found):
            is_a_stall = event.finding.kind == kinds.STALL.name
            self._notify_of_trouble("stall" if is_a_stall else "finding", event.finding.summary, None)

    def _notify_of_trouble(self, what: Occasion, text: str, failed: AttemptFailed | None) -> None:
        if self._notifier and self.controller:
            so_far = masked(self.controller.machine.so_far(failed), self.job.secrets)
            self._notifier.notify(what, text, self._keeper.described(so_far, ended=False))

    def _tell_the_user(self, result: Result) -> None:
        self.loop.call(self._console.flush)
        if not self.job.only_checks:
            self.loop.call(lambda: self.frontend.show_the_end(result))
        self._notify_of_the_end(result)

    def _notify_of_the_end(self, result: Result) -> None:
        """Run --notify and wait for it. Only a request to stop that comes meanwhile cuts it short."""
        if notifier := self._notifier:
            was_impatient, self._is_impatient = self._is_impatient, False
            message = result.verdict.summary if result.verdict else f"the job {result.how_it_succeeded}"
            self.loop.call(lambda: notifier.notify("end", message, result))
            self.loop.run_until(lambda: not notifier.busy or self._is_impatient)
            self._is_impatient = self._is_impatient or was_impatient
            self._keeper.write_late_lines()

    def _conclude(self, result: Result) -> Result:
        """Make the result final. The ranks are gone, so from here on an error of launch's own changes nothing."""

        def report_own_error(error: Exception) -> None:
            outcome = result.verdict.summary if result.verdict else "it succeeded"
            self._console.say(f"{own_errors.describe(error)}launch: launch itself failed after the job: {outcome}\n")

        self.loop.on_error = report_own_error
        result = masked(result, self.job.secrets)
        try:
            if self.controller:
                result = self.controller.ending.conclude(result)
                if self.controller.ending.runs_again:
                    self._keeper.plan_the_next_run()
        except Exception as error:
            report_own_error(error)
        return result

    def _drain(self) -> None:
        """Wait for a slow reader of the output, as any program would, unless the user has asked for a stop."""
        self.loop.run_until(lambda: not self._console.backlog or self._is_impatient, DISK_TIMEOUT)
        self.loop.turn(0)  # the last write may have left a warning
        if self._console.logs_behind and not self._is_impatient:
            self._console.emit(Notice(f"still writing the logs in {self.job.log_dir}. Ctrl-C gives them up.", True))
        self.loop.run_until(lambda: not self._console.backlog or self._is_impatient)
        # Even after a request to stop, wait for as long as the backlog changes every second.
        backlog_before = -1
        while (left := self._console.backlog) and left != backlog_before:
            self.loop.run_until(lambda: not self._console.backlog, 1)
            backlog_before = left
