"""Where a job stands with Slurm's controller: in a pre-emption's grace time, on its way out, or back in the queue."""

from __future__ import annotations

import functools
import math
import re
import time

from .client import pre_empts_by_requeueing, release, scontrol

# Only these lines: others hold the user's own text.
_LINES = "JobState", "StartTime", "PreemptEligibleTime", "PreemptTime", "Requeue", "Partition", "Priority"


class Standing:
    """It knows nothing if Slurm did not answer. Of a heterogeneous job, the first component counts."""

    def __init__(self, shown: str) -> None:
        lines = re.findall(rf"^ +(?:{'|'.join(_LINES)})=.*", shown, re.M)
        self._fields = dict(reversed(re.findall(r"(\w+)=(\S*)", "\n".join(lines))))

    @classmethod
    def of(cls, job_id: str) -> Standing:
        return cls(scontrol("show", "job", job_id)[1])

    def _number(self, name: str) -> int:
        value = self._fields.get(name, "")
        return int(value) if value.isdigit() else 0

    @property
    def forbids_requeueing(self) -> bool:
        return self._fields.get("Requeue") == "0"

    def was_requeued_after(self, requeues: int) -> bool:
        """Slurm counts one as soon as it is asked for, while the job's processes still run."""
        return not self._runs and self._number("Restarts") > requeues

    @functools.cached_property
    def is_requeued_at_exit(self) -> bool:
        """Earlier releases of Slurm let a job that ends within its grace time stay ended."""
        if not self.in_grace_time or self.forbids_requeueing or not self._number("BatchFlag") or release() < (24, 5):
            return False
        return pre_empts_by_requeueing(self._fields.get("Partition", ""), self._fields.get("QOS", ""))

    @property
    def _runs(self) -> bool:
        return self._fields.get("JobState") in ("RUNNING", "SIGNALING")

    @property
    def _end(self) -> float:
        """Of a job without a time limit, Slurm shows no end that is still to come, not even a grace time's."""
        return math.inf if self._fields.get("EndTime") == "Unknown" else self._number("EndTime")

    @property
    def in_grace_time(self) -> bool:
        return self._runs and self._is_to_end_after_its_pre_emption

    @property
    def grace_time_left(self) -> float:
        now = max(self._number("PreemptTime"), time.time())  # our clock may be behind the controller's
        return max(self._end - now, 0) if self.in_grace_time else 0

    @property
    def _is_to_end_after_its_pre_emption(self) -> bool:
        return 0 < self._number("PreemptTime") < self._end

    @property
    def state(self) -> str:
        """Return what tells how it ends. A pre-emption that ends a job sets both times to that second."""
        names = ["JobState", "Reason"]
        if self.in_grace_time or not self._is_to_end_after_its_pre_emption:
            names.append("PreemptTime")
        return " ".join(f"{name}={self._fields.get(name)}" for name in names)
