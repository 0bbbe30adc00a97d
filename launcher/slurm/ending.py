"""How Slurm ends a job. A time limit, pre-emption and `scancel` all arrive as SIGTERM, so we ask which it was."""

from __future__ import annotations

import dataclasses
import os
import re
import signal
import stat
from collections.abc import Callable

from ..config.allocation import scontrol
from ..config.job import Job
from ..control.exchange import StopRequest
from ..control.machine import Machine
from ..links.connector import Connector
from ..node.wire.loop import Loop
from ..results import Result, Verdict

_MAYBE_SLURM = ("interrupted", "killed", "host-lost", "exit-code", "peer-lost")
# kind, what srun or scontrol then shows, summary, fix
_ENDINGS = (
    ("host-oom", r"Exceeded \w+ memory limit|oom.kill|JobState=OUT_OF_MEMORY",
     "the job exceeded its Slurm memory limit", "Ask for more with --mem, or use fewer DataLoader workers."),
    ("time-limit", r"DUE TO TIME LIMIT|JobState=TIMEOUT|Reason=TimeLimit", "the job reached its Slurm time limit",
     "Ask for more with --time, or checkpoint on SIGUSR1 and use --requeue."),
    ("preempted", r"DUE TO PREEMPTION|JobState=PREEMPTED|PreemptTime=\d", "Slurm pre-empted the job",
     "Checkpoint on SIGUSR1 and use --requeue."),
    ("requeued", r"DUE TO JOB REQUEUE", "Slurm requeued the job", ""),
    ("cancelled", r"CANCELLED AT|JobState=(CANCELLED|COMPLETING)",
     "the job was cancelled, by scancel or by its batch script ending", ""),
)  # fmt: skip


class Ending:
    """`stop` passes a request on to the job, once we know what it means."""

    def __init__(
        self, job: Job, machine: Machine, connector: Connector, loop: Loop, stop: Callable[[StopRequest], object]
    ) -> None:
        self._job, self._machine, self._connector, self._stop = job, machine, connector, stop
        self._id = os.environ["SLURM_JOB_ID"]
        self._requeues = int(os.environ.get("SLURM_RESTART_COUNT") or 0)
        self._due = self._judged = False
        self._log_start = os.fstat(2).st_size  # a requeued job appends to its log
        machine.stopping.scheduler_limit = 20  # until we know better: KillWait is 30 s by default
        loop.background(lambda: scontrol("show", "config", timeout=20)[1], self._learn)

    def _learn(self, config: str) -> None:
        if found := re.search(r"^KillWait\s*= (\d+)", config, re.M):
            self._machine.stopping.scheduler_limit = max(int(found[1]) - 5, int(found[1]) / 3)

    def stop(self, request: StopRequest) -> None:
        """With --requeue, a SIGTERM that turns out to be pre-emption counts as the warning."""
        if self._job.is_warned_by(request.signal):
            self._stop(StopRequest(request.signal, warning=True))
        elif not (self._job.requeue and request.signal == signal.SIGTERM):
            self._stop(request)
        elif not self._judged:  # every agent reports the same signal
            kind = self._reason(self._show())[0]
            self._judged = bool(kind)
            warning = kind == "preempted" or (not kind and self._job.requeue_signal == signal.SIGTERM)
            self._stop(StopRequest(request.signal, "Slurm" if kind else "", warning))

    def _show(self) -> str:
        return scontrol("show", "job", self._id)[1]

    def _reason(self, shown: str) -> tuple[str, str, str]:
        states = re.findall(r"^ +(?:JobState|PreemptEligibleTime|PreemptTime)=.*", shown, re.M)
        said = "\n".join([self._connector.scheduler_said, *self._log_notices(), *states])
        return next(((kind, text, fix) for kind, sign, text, fix in _ENDINGS if re.search(sign, said)), ("", "", ""))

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
        if verdict and verdict.kind == "host-oom":
            fix = "Under Slurm the limit is the job's --mem: ask for more, or use --mem=0 for the whole node."
            return dataclasses.replace(result, verdict=dataclasses.replace(verdict, advice=[fix, *verdict.advice]))
        if not verdict or verdict.kind not in _MAYBE_SLURM:
            return result
        shown = self._show()
        kind, summary, fix = self._reason(shown)
        if stop and stop.warning and verdict.kind == "interrupted" and kind in ("", "preempted"):
            forbidden = " Requeue=0 " in shown
            self._due = self._requeues < self._job.max_requeues and not forbidden
            why = summary or "the job is near its Slurm time limit"
            if self._due:
                kind, summary, fix = (
                    "requeued",
                    f"{why}, and is requeued ({self._requeues + 1} of {self._job.max_requeues})",
                    "",
                )
            elif forbidden:
                kind, summary, fix = kind or "time-limit", why, "Slurm may not requeue it: add #SBATCH --requeue."
            else:
                kind, fix = kind or "time-limit", "Submit it again, or raise --max-requeues."
                summary = f"{why}, and has used its {self._job.max_requeues} requeues"
        if not kind:
            return result
        code = 137 if kind == "host-oom" else 143
        final = Verdict(kind, summary, verdict.stage, measured=True, advice=[fix] if fix else [], exit_code=code)
        ranks = [rank if rank.role == "ok" else dataclasses.replace(rank, role="stopped") for rank in result.ranks]
        return dataclasses.replace(result, verdict=final, exit_code=code, ranks=ranks)

    def requeue_if_due(self, warn: Callable[[str], object]) -> None:
        """Last of all, since Slurm then kills this job."""
        if self._due and self._reason(self._show())[0] != "cancelled":
            done, said = scontrol("requeue", self._id, timeout=30)
            if not done:
                warn(f"Slurm did not requeue the job: {said.strip()}")
