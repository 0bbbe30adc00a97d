"""How Slurm ends a job. A time limit, pre-emption and `scancel` all arrive as SIGTERM, so we ask which it was."""

from __future__ import annotations

import dataclasses
import functools
import math
import os
import re
import signal
import stat
from collections.abc import Callable

from ...config.job import Job
from ...control.exchange import StopRequest
from ...control.machine import Machine
from ...diagnosis import kinds
from ...diagnosis.kinds import Kind
from ...diagnosis.schedulers import find_ending
from ...links.connector import Connector
from ...node.wire.loop import Loop
from ...results import Result
from . import environment as allocation
from .client import kill_wait, times
from .job_state import Standing
from .requeueing import Requeueing

_BETWEEN_LOOKS = 600.0
_FOR_ALL_AGENTS = 0.5  # to report the same signal, so that Slurm is not asked once for each
_MAYBE_SLURM = (kinds.INTERRUPTED, kinds.KILLED, kinds.HOST_LOST, kinds.EXIT_CODE, kinds.PEER_LOST)
_RUN_AGAIN = kinds.PREEMPTED.variant(
    "Slurm pre-empted the job, and will run it again", "To lose no work, checkpoint on SIGTERM and resume from that."
)


class Ending:
    """`stop` passes a request on to the job, once we know what it means."""

    def __init__(
        self, job: Job, machine: Machine, connector: Connector, loop: Loop, stop: Callable[[StopRequest], object]
    ) -> None:
        self._job, self._machine, self._connector, self._stop = job, machine, connector, stop
        self._id = allocation.job_id(os.environ)
        self._requeueing = Requeueing(self._id, job.max_requeues)
        self._standing = Standing("")  # as of the last look
        self._judged = self._will_look_again = False
        self._log_start = os.fstat(2).st_size  # a requeued job appends to its log
        self._after_sigterm = 20.0  # until we know better: KillWait is 30 s by default
        loop.background(kill_wait, self._learn)
        self._loop = loop
        if job.requeue:
            self._ask_for_the_time()

    def _learn(self, seconds: int | None) -> None:
        if seconds is not None:
            self._after_sigterm = max(seconds - 5, seconds / 3)

    def _ask_for_the_time(self) -> None:
        self._loop.background(lambda: times(self._id), self._warn_if_due)

    def _warn_if_due(self, found: tuple[int, int] | None) -> None:
        """A batch script of the user's own may not have asked Slurm for a warning. Its limit can change, too."""
        left = found[1] - found[0] - self._job.requeue_before if found else math.inf
        if found and found[1] <= self._job.requeue_before:
            text = "the job's time limit is within --requeue-before, so launch cannot warn the ranks of it. Lower that"
            self._machine.exchange.say(text, warning=True)
        elif left <= 0:
            self._stop(StopRequest(self._job.requeue_signal, warning=True))
        else:
            self._loop.later(min(left, _BETWEEN_LOOKS), self._ask_for_the_time)

    def stop(self, request: StopRequest) -> None:
        """With --requeue, a SIGTERM that turns out to be pre-emption counts as the warning."""
        job = self._job
        if job.is_warned_by(request.signal):
            self._stop(StopRequest(request.signal, warning=True))
        elif request.signal != signal.SIGTERM:
            self._stop(request)
        elif not self._judged:  # every agent reports the same signal
            came_at, ending = self._loop.now, self._look()
            self._judged = bool(ending) or not job.requeue
            warning = ending == kinds.PREEMPTED if ending else job.requeue_signal == signal.SIGTERM
            if self._judged or not warning:
                self._count_down(came_at)
            self._stop(StopRequest(request.signal, "Slurm" if ending else "", warning) if job.requeue else request)
        elif self._standing.in_grace_time and not self._will_look_again:
            self._will_look_again = True
            self._loop.later(_FOR_ALL_AGENTS, functools.partial(self._look_again, self._loop.now))

    def call_off_requeueing(self) -> None:
        """For `launch stop` alone: a program may call stop() just to answer Slurm's signal."""
        warn = functools.partial(self._machine.exchange.say, warning=True)
        self._requeueing.call_off(Standing.of(self._id), warn)

    def _look_again(self, came_at: float) -> None:
        """Another SIGTERM may be the end of the grace time, or scancel's."""
        self._will_look_again = False
        ending = self._look()
        self._count_down(came_at)
        if ending in (kinds.CANCELLED, kinds.REQUEUED):
            self._stop(StopRequest(signal.SIGTERM, "Slurm"))

    def _count_down(self, sigterm_came_at: float) -> None:
        """KillWait begins only after a grace time."""
        stopping, seconds = self._machine.stopping, self._standing.grace_time_left + self._after_sigterm
        stopping.scheduler_deadline = min(stopping.scheduler_deadline, sigterm_came_at + seconds)

    def _look(self) -> Kind | None:
        """Ask Slurm, and return why it ends the job."""
        self._standing = Standing.of(self._id)
        ending = find_ending("\n".join([self._connector.scheduler_said, *self._log_notices()]), self._standing.state)
        # Under srun, Slurm's notice of a requeue does not reach us.
        return kinds.REQUEUED if ending == kinds.CANCELLED and self._requeueing.has_happened(self._standing) else ending

    def _log_notices(self) -> list[str]:
        """Some of Slurm's reasons go only to the batch job's log, which is our own stderr."""
        if not stat.S_ISREG(os.fstat(2).st_mode):
            return []
        try:
            with open("/proc/self/fd/2", "rb") as log:
                log.seek(max(self._log_start, os.fstat(2).st_size - (1 << 20)))
                return re.findall(r"^(?:slurmstepd\S*|\[[\dT:.-]+\]) error: .*", log.read().decode("latin-1"), re.M)
        except OSError:
            return []

    def conclude(self, result: Result) -> Result:
        verdict, stop = result.verdict, self._machine.exchange.stop
        if not verdict:
            return result
        kind = kinds.named(verdict.kind)
        if kind == kinds.HOST_OOM:
            fix = "Under Slurm the limit is the job's --mem: ask for more, or use --mem=0 for the whole node."
            result = dataclasses.replace(result, verdict=dataclasses.replace(verdict, advice=[fix, *verdict.advice]))
        if kind not in _MAYBE_SLURM and (kind != kinds.HOST_OOM or verdict.measured):
            return result
        if self._requeueing.called_off and stop and not stop.signal and kind == kinds.INTERRUPTED:
            return result
        ending = self._look()
        was_warned = stop and stop.warning and kind == kinds.INTERRUPTED
        if was_warned and (not ending or ending == kinds.PREEMPTED):
            ending = self._requeueing.decide(self._standing, preempted=bool(ending))
        elif ending == kinds.PREEMPTED and self.runs_again:
            ending = _RUN_AGAIN
        if not ending or ending == kind:  # our own verdict names the lost host
            return result
        remarks = verdict.evidence if kind == kinds.INTERRUPTED else []  # on what was not saved
        final = dataclasses.replace(ending.verdict(ending.wording, verdict.stage), evidence=remarks)
        ranks = [rank if rank.role == "ok" else dataclasses.replace(rank, role="stopped") for rank in result.ranks]
        return dataclasses.replace(result, verdict=final, exit_code=final.exit_code or 1, ranks=ranks)

    @property
    def runs_again(self) -> bool:
        return self._requeueing.due or self._requeueing.is_done_by_slurm(self._standing)

    def settle(self, warn: Callable[[str], object]) -> None:
        """Last of all, since Slurm kills a job that is requeued."""
        if self._requeueing.due and self._look() != kinds.CANCELLED:
            self._requeueing.carry_out(self._standing, warn)
