"""The ways in which Slurm ends a job, and how each shows: to a running job, and in a log."""

from __future__ import annotations

import re
from typing import NamedTuple

from ..results import Verdict
from . import kinds
from .kinds import Kind


class SlurmEnding(NamedTuple):
    kind: Kind
    printed: tuple[str, ...] = ()  # by srun or slurmstepd
    state: str = ""  # a pattern for what `scontrol show job` says
    wording: str = ""  # these two stand in for the kind's
    fix: str = ""

    def verdict(self, stage: str | None) -> Verdict:
        kind = self.kind._replace(fix=self.fix or self.kind.fix)
        return kind.verdict(self.wording or kind.wording, stage)


# The first that fits counts. Slurm prints "CANCELLED AT" for most of them, so that comes last.
# fmt: off
_ENDINGS = (
    SlurmEnding(kinds.HOST_OOM, ("Exceeded job memory limit", "oom-kill event", "oom_kill event", ": Out Of Memory"),
                r"JobState=OUT_OF_MEMORY",
                "the job exceeded its Slurm memory limit", "Ask for more with --mem, or use fewer DataLoader workers."),
    SlurmEnding(kinds.HOST_OOM, ("OOMKilled",), wording="the job ran out of memory"),  # Kubernetes's word for it
    SlurmEnding(kinds.TIME_LIMIT, ("DUE TO TIME LIMIT",), r"JobState=TIMEOUT|Reason=TimeLimit"),
    SlurmEnding(kinds.PREEMPTED, ("DUE TO PREEMPTION",), r"JobState=PREEMPTED|PreemptTime=\d"),
    SlurmEnding(kinds.HOST_LOST, ("DUE TO NODE FAILURE",),
                wording="a node of the job failed", fix="Submit the job again without it."),
    SlurmEnding(kinds.REQUEUED, ("DUE TO JOB REQUEUE",)),
    SlurmEnding(kinds.CANCELLED, (" CANCELLED AT ",), r"JobState=(CANCELLED|COMPLETING)"),
)
# fmt: on


def find_ending(printed: str, state: str = "") -> SlurmEnding | None:
    for ending in _ENDINGS:
        if any(text in printed for text in ending.printed):
            return ending
        if state and ending.state and re.search(ending.state, state):
            return ending
    return None
