"""Why Slurm is ending a job, read from the job's state and from the notices that Slurm has printed. No I/O."""

from __future__ import annotations

from typing import NamedTuple

from ...diagnosis import kinds
from ...diagnosis.kinds import Kind
from ...diagnosis.logs.scheduler_notices import CANCELLED_IN_SLURM, OVER_SLURMS_MEMORY, find_ending
from .job_state import JobState

# Where the state and the notices differ, the earlier one here counts. Most endings also look like a cancellation.
_MOST_TELLING_FIRST = (
    kinds.HOST_OOM,
    kinds.TIME_LIMIT,
    kinds.PREEMPTED,
    kinds.HOST_LOST,
    kinds.REQUEUED,
    kinds.CANCELLED,
)


class Answer(NamedTuple):
    """All that could be found out about a running job at one moment."""

    state: JobState | None = None  # None if the controller did not answer
    notices: str = ""  # what Slurm has printed, to the job's log or through srun
    kill_wait: int = 30  # the seconds from its SIGTERM to its SIGKILL
    grace_time_left: float = 0.0
    requeues_at_exit: bool = False  # Slurm itself will requeue the job when it ends


def reason_for_ending(answer: Answer, requeues: int) -> Kind | None:
    """Return why Slurm is ending the job, or None if it is not.

    `requeues` is how often the job was requeued before this run.
    """
    state, printed = answer.state, find_ending(answer.notices)
    # slurmstepd prints "CANCELLED AT" for any SIGTERM that it delivers, even the warning that --signal asks for.
    # See _handle_signal_container in Slurm's src/slurmd/slurmstepd/req.c.
    if printed == kinds.CANCELLED and state and state.runs:
        printed = None
    reasons = [reason for reason in (printed, state and _shown_by(state)) if reason]
    reason = min(reasons, key=_MOST_TELLING_FIRST.index, default=None)
    # Under srun, the notice of a requeue does not reach the launcher, so the job's count of restarts has to tell.
    return kinds.REQUEUED if reason == kinds.CANCELLED and state and state.was_requeued_after(requeues) else reason


def _shown_by(state: JobState) -> Kind | None:
    if state.name == "OUT_OF_MEMORY":
        return OVER_SLURMS_MEMORY
    if state.name == "TIMEOUT" or state.reason == "TimeLimit":
        return kinds.TIME_LIMIT
    if state.is_pre_empted:
        return kinds.PREEMPTED
    return CANCELLED_IN_SLURM if state.name in ("CANCELLED", "COMPLETING") else None
