"""IBM Spectrum LSF.

$LSB_MCPU_HOSTS has each host with its number of slots, as in "hostA 4 hostB 4". The nodes are reached by blaunch,
which takes the place of ssh, keeps the agent within the job, and shows it the job's GPUs on that node. See
https://www.ibm.com/docs/en/spectrum-lsf/10.1.0?topic=variables-environment-set-job-execution and
https://www.ibm.com/docs/en/spectrum-lsf/10.1.0?topic=reference-blaunch.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from ..archive.record import BatchJob
from ..config.job import Job
from ..links import ssh
from ..links.direct import RemoteShell
from .node_list import NodeListScheduler


class Lsf(NodeListScheduler):
    """A job of LSF."""

    name = "LSF"
    daemons = ("sbatchd",)
    listed_in = "LSB_MCPU_HOSTS"
    shell_program = "blaunch"
    shell_picks_the_gpus = True

    def is_around(self) -> bool:
        return bool(self.environ.keys() & {"LSB_JOBID", "LSB_MCPU_HOSTS"})

    def batch_job(self) -> BatchJob:
        job_id, index = self.environ.get("LSB_JOBID", ""), self.environ.get("LSB_JOBINDEX", "0")
        return BatchJob(self.name, job_id if index == "0" else f"{job_id}[{index}]")

    def slots(self) -> Iterator[tuple[str, str]]:
        words = self.environ["LSB_MCPU_HOSTS"].split()
        return itertools.zip_longest(words[::2], words[1::2], fillvalue="")

    def started_this_as_a_task(self) -> str:
        return "blaunch" if "LSF_PM_TASKID" in self.environ else ""

    def remote_shell(self, job: Job) -> RemoteShell:
        # blaunch passes its environment on, and each host has GPUs of its own, so this host's list is left out.
        env = {name: value for name, value in self.environ.items() if not name.startswith("CUDA_VISIBLE_DEVICES")}
        advice = "Try `blaunch HOST python3 -V`. --transport ssh does without it."
        return RemoteShell(lambda host: ["blaunch", host.name, ssh.REMOTE_COMMAND], env, advice, is_fragile=True)
