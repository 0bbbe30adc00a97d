"""What `scontrol --details show job` says of a job: the one parser of that text, and what its fields mean. No I/O."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping

from ...text import ranges

# Fields are read only from the lines that begin with one of these. Other lines hold the user's own text.
_LINES = "JobState|Requeue|RunTime|StartTime|PreemptEligibleTime|PreemptTime|Partition|Priority"
_EXIT_STATUS = {
    "COMPLETED": 0, "FAILED": 1, "CANCELLED": 143, "TIMEOUT": 143, "PREEMPTED": 143, "DEADLINE": 143,
    "OUT_OF_MEMORY": 137, "NODE_FAIL": 125, "BOOT_FAIL": 125,
}  # fmt: skip
_COULD_NOT_START = "53"  # stands in the signal's place in ExitCode
_NO_INDEX = "4294967294"  # stands for %a in the log's name of a task that has not started


def parse(shown: str) -> list[JobState]:
    """Read one state for each task of an array, or for each component of a heterogeneous job."""
    return [JobState(text) for text in re.split(r"(?m)^(?=JobId=\d)", shown) if re.search(r"(?m)^ +JobState=", text)]


def seconds_in(time: str) -> int:
    """Read a time as sbatch's --time does. It is 0 for "UNLIMITED" and the like."""
    days, dash, rest = time.rpartition("-")
    parts = [int(part) for part in rest.split(":") if part.isdigit()]
    units = (3600, 60, 1) if dash or len(parts) == 3 else (60, 1)
    return int(days or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))


class JobState:
    """One job, at one moment. Its dates are seconds since 1970, as the client asks for them."""

    def __init__(self, text: str) -> None:
        self._text = text
        ids = text.partition("\n")[0].partition("JobName=")[0]
        lines = "\n".join([ids, *re.findall(rf"(?m)^ +(?:{_LINES})=.*", text)])
        self._fields: Mapping[str, str] = dict(reversed(re.findall(r"(\w+)=(\S*)", lines)))

    def _number(self, name: str) -> int:
        value = self._fields.get(name, "")
        return int(value) if value.isdigit() else 0

    @property
    def is_a_task(self) -> bool:
        return "ArrayJobId" in self._fields

    @property
    def own_id(self) -> str:
        """As in 1234, or 1234_7 in an array. The tasks that wait may share one state, as in 1234_8-20."""
        if self.is_a_task:
            index = self._fields.get("ArrayTaskId", "").partition("%")[0].replace(_NO_INDEX, "*")
            return f"{self._fields['ArrayJobId']}_{index}"
        return self._fields.get("JobId", "")

    @property
    def name(self) -> str:
        """One of the job state codes of squeue(1), such as RUNNING."""
        return self._fields["JobState"]

    @property
    def reason(self) -> str:
        return "" if self._fields.get("Reason") == "None" else self._fields.get("Reason", "")

    @property
    def partition(self) -> str:
        return self._fields.get("Partition", "")

    @property
    def qos(self) -> str:
        return self._fields.get("QOS", "")

    @property
    def waits(self) -> bool:
        return self.name in ("PENDING", "CONFIGURING", "REQUEUE_HOLD")

    @property
    def runs(self) -> bool:
        return self.name in ("RUNNING", "SIGNALING")

    @property
    def is_over(self) -> bool:
        return self.name in _EXIT_STATUS

    @property
    def exit_status(self) -> int | None:
        """The status that stands for its end. It is None until then, and where Slurm has lost it."""
        code, _, signal = self._fields.get("ExitCode", "0:0").partition(":")
        # Slurm 24.11 shows PREEMPTED and 0:0 for any job that was ever given a grace time, however its last run ended.
        if not self.is_over or (self.name, code, signal) == ("PREEMPTED", "0", "0"):
            return None
        if signal == _COULD_NOT_START:
            return 125
        return int(code) or (128 + int(signal) if self.name == "FAILED" and signal != "0" else _EXIT_STATUS[self.name])

    @property
    def log_paths(self) -> list[str]:
        """Its stdout, and its stderr if that is another file. A * stands for an index that is not known yet."""
        names = dict(re.findall(r"(?m)^ +(StdOut|StdErr)=(.+)$", self._text))
        paths = (names[key] for key in ("StdOut", "StdErr") if key in names)
        return [*dict.fromkeys(path.replace("%j", self._fields["JobId"]).replace(_NO_INDEX, "*") for path in paths)]

    @property
    def run_time(self) -> int:
        return seconds_in(self._fields.get("RunTime", ""))

    @property
    def time_limit(self) -> int:
        """In seconds, or 0 if it has none."""
        return seconds_in(self._fields.get("TimeLimit", ""))

    @property
    def end_time(self) -> float:
        """When the job ended or will end.

        It is infinite for a running job without a time limit, for which Slurm shows no end, even in a grace time.
        """
        return math.inf if self._fields.get("EndTime") == "Unknown" else self._number("EndTime")

    @property
    def gpus(self) -> dict[str, int]:
        """The job's number of GPUs on each node."""
        gpus: dict[str, int] = {}
        for listed, resources in re.findall(r"(?m)^ +Nodes=(\S+) .* GRES=(.*)", self._text):
            # The resources are a list of entries such as "gpu:8(IDX:0-7)" or "gpu:a100:8(IDX:0-7)".
            count = sum(map(int, re.findall(r"(?:^|,)gpu(?::[^:(,]+)?:(\d+)(?:\(|,|$)", resources)))
            gpus.update(dict.fromkeys(ranges.expand(listed), count))
        return gpus

    @property
    def gives_gpus_by_task(self) -> bool:
        """Whether its GPUs were asked for by task or for the whole job, so that a step shares them out too."""
        return bool(re.search(r"(?m)^ +TresPer(Task|Job)=.*gpu", self._text))

    @property
    def may_be_requeued(self) -> bool:
        return self._fields.get("Requeue") != "0"

    @property
    def is_a_batch_job(self) -> bool:
        return bool(self._number("BatchFlag"))

    def was_requeued_after(self, requeues: int) -> bool:
        """Tell whether the job has been requeued more than this many times, and no longer counts as running.

        Slurm counts a requeue as soon as it is asked for, while the job's processes still run.
        """
        return not self.runs and self._number("Restarts") > requeues

    @property
    def in_grace_time(self) -> bool:
        """Whether it has been pre-empted, and may run on for the GraceTime of its partition or QOS."""
        return self.runs and 0 < self._number("PreemptTime") < self.end_time

    def grace_time_left(self, date: float) -> float:
        date = max(self._number("PreemptTime"), date)  # this machine's clock may be behind the controller's
        return max(self.end_time - date, 0) if self.in_grace_time else 0

    @property
    def is_pre_empted(self) -> bool:
        """Whether pre-emption is ending the job, or has ended it.

        Pre-emption sets PreemptTime and EndTime to the same second. A later scancel does not.
        """
        ended_by_it = 0 < self._number("PreemptTime") >= self.end_time
        return self.name == "PREEMPTED" or self.in_grace_time or ended_by_it
