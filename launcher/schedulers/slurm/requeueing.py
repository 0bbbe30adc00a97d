"""Whether a job runs again, and who puts it back in the queue: launch or Slurm, and never both."""

from __future__ import annotations

import os
from collections.abc import Callable

from ...diagnosis import kinds
from ...diagnosis.kinds import Kind
from . import environment as allocation
from .client import scontrol
from .job_state import Standing


class Requeueing:
    def __init__(self, job_id: str, most: int) -> None:
        self._id, self._most = job_id, most
        self._so_far = allocation.requeues(os.environ)
        self.due = False
        self.called_off = False

    def has_happened(self, standing: Standing) -> bool:
        return standing.was_requeued_after(self._so_far)

    def is_done_by_slurm(self, standing: Standing) -> bool:
        return self.has_happened(standing) or (not self.called_off and standing.is_requeued_at_exit)

    def decide(self, standing: Standing, preempted: bool) -> Kind:
        """Return how a job ends that has had the warning."""
        kind = kinds.PREEMPTED if preempted else kinds.TIME_LIMIT
        why = "the job was pre-empted" if preempted else "the job is near its Slurm time limit"
        if standing.forbids_requeueing:
            return kind.variant(why, "Slurm may not requeue it: add #SBATCH --requeue.")
        if self._so_far < self._most:
            self.due = True
            return kinds.REQUEUED.variant(f"{why}, and is requeued ({self._so_far + 1} of {self._most})")
        if self.is_done_by_slurm(standing):
            return kinds.REQUEUED.variant(f"{why}, and Slurm requeues it, which --max-requeues does not bound")
        fix = "Submit it again, or raise --max-requeues."
        return kind.variant(f"{why}, and has used its {self._most} requeues", fix)

    def call_off(self, standing: Standing, warn: Callable[[str], object]) -> None:
        """At once, since the grace time may end before the ranks do."""
        self.due, self.called_off = False, True
        if standing.in_grace_time and not standing.forbids_requeueing:
            done, said = scontrol("update", f"JobId={self._id}", "Requeue=0")
            if not done:
                warn(f"Slurm may run the job again, unless you scancel it: {said.strip()}")

    def carry_out(self, standing: Standing, warn: Callable[[str], object]) -> None:
        # If we came first, Slurm would keep its own requeue for the end of the next run.
        if not self.is_done_by_slurm(standing):
            done, said = scontrol("requeue", self._id, timeout=30)
            if not done:
                warn(f"Slurm did not requeue the job: {said.strip()}")
