"""PBS: OpenPBS, PBS Professional and Torque.

$PBS_NODEFILE names a file with one host on each line, and a line for each MPI process. PBS's own remote shells give
a task /dev/null for its stdin (`start_process` in OpenPBS's src/resmom/start_exec.c), so they cannot carry a link.
The nodes are reached by SSH, and pbs_attach(8B), where there is one, makes each agent part of the job.
"""

from __future__ import annotations

import shlex
from collections.abc import Iterator

from ..archive.record import BatchJob
from ..config.hosts.hostfile import Host
from ..config.job import Job
from ..links import ssh
from ..links.direct import RemoteShell
from ..text.files import read_lines
from .node_list import NodeListScheduler


class Pbs(NodeListScheduler):
    """A job of PBS or Torque."""

    name = "PBS"
    daemons = ("pbs_mom",)
    listed_in = "PBS_NODEFILE"
    shell_program = "pbs_attach"

    def is_around(self) -> bool:
        return bool(self.environ.keys() & {"PBS_JOBID", "PBS_NODEFILE"})

    def batch_job(self) -> BatchJob:
        return BatchJob(self.name, self.environ.get("PBS_JOBID", ""))

    def slots(self) -> Iterator[tuple[str, str]]:
        lines = read_lines(self.environ["PBS_NODEFILE"], "node file of this PBS job")
        return ((name, "1") for name in map(str.strip, lines) if name)

    def started_this_as_a_task(self) -> str:
        """Return "pbsdsh" unless this is the job's script, which is task 1 on node 0.

        OpenPBS gives the node file to no other task, so a process that has PBS_NODEFILE counts as task 1.
        """
        is_another = self.environ.get("PBS_TASKNUM", "1").lstrip("0") != "1" and "PBS_NODEFILE" not in self.environ
        return "pbsdsh" if is_another or self.environ.get("PBS_NODENUM", "0") != "0" else ""

    def remote_shell(self, job: Job) -> RemoteShell:
        attach = shlex.join([self.path_of_its_shell, "-j", self.environ.get("PBS_JOBID", "")])
        options, timeout = ssh.user_options(job.ssh_option), job.connect_timeout or ssh.CONNECT_TIMEOUT

        def command(host: Host) -> list[str]:
            return ssh.command(host, options, timeout, job.node_timeout, wrapper=attach)

        return RemoteShell(command, self.environ, f"Try `ssh HOST {attach} true`. --transport ssh does without it.")
