"""Grid Engine: SGE, and its descendants.

In a parallel job, $PE_HOSTFILE names a file whose lines begin with a host and its number of slots: see sge_pe(5).
The nodes are reached by `qrsh -inherit`, which needs `control_slaves` in the job's parallel environment.
"""

from __future__ import annotations

import subprocess
from collections.abc import Iterator

from ..archive.record import BatchJob
from ..config.hosts.hostfile import Host
from ..config.job import Job
from ..links import bundle
from ..links.direct import RemoteShell
from ..text.files import read_lines
from .base import QueuedJob
from .node_list import NodeListScheduler

# Grid Engine kills the whole job if one of its tasks dies of a signal. This shell stays above the agent, survives the
# warnings of `qsub -notify`, and turns any end into an exit status. It also prints a line once it runs, and is sent
# nothing until then: with 8.1.9, a task never starts if it is sent more than a pipe holds beforehand.
# qdel kills the task's process group. The agent has a session of its own, so that it is left to end its ranks and
# all that they have started.
_SHIELD = 'trap : USR1 USR2; echo; $(command -v setsid) sh -c "$0"; exit $?'


class GridEngine(NodeListScheduler):
    """A job of Grid Engine. One that is not parallel has no host file, and stays on its node."""

    name = "SGE"
    daemons = ("sge_shepherd",)
    listed_in = "PE_HOSTFILE"
    shell_program = "qrsh"

    def is_around(self) -> bool:
        return "PE_HOSTFILE" in self.environ or {"JOB_ID", "SGE_JOB_SPOOL_DIR"} <= self.environ.keys()

    def batch_job(self) -> BatchJob:
        job_id, index = self.environ.get("JOB_ID", ""), self.environ.get("SGE_TASK_ID", "")
        return BatchJob(self.name, f"{job_id}.{index}" if index.isdecimal() else job_id)

    def slots(self) -> Iterator[tuple[str, str]]:
        for line in read_lines(self.environ["PE_HOSTFILE"], "host file of this SGE job"):
            if words := line.split():
                yield words[0], "".join(words[1:2])

    def started_this_as_a_task(self) -> str:
        return "qrsh -inherit" if self.environ.get("JOB_NAME") == "petask" else ""

    def find(self, job_id: str) -> list[QueuedJob] | None:
        """Tell only that a job is gone. qdel kills it without a warning, so its run cannot say that itself."""
        try:
            command = ["qstat", "-j", job_id.partition(".")[0]]
            done = subprocess.run(command, capture_output=True, env={**self.environ, "LC_ALL": "C"}, timeout=30)
        except (OSError, subprocess.TimeoutExpired):
            return None
        return [] if done.returncode and b"do not exist" in done.stderr else None

    def remote_shell(self, job: Job) -> RemoteShell | None:
        def command(host: Host) -> list[str]:
            return ["qrsh", "-inherit", "-noshell", host.name, "sh", "-c", _SHIELD, bundle.REMOTE_SCRIPT]

        advice = "Try `qrsh -inherit HOST true`: the parallel environment needs control_slaves. Or use --transport ssh."
        return RemoteShell(command, self.environ, advice, is_fragile=True, speaks_first=True)
