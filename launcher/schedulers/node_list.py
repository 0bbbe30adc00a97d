"""What PBS, LSF and Grid Engine have in common: they run the job's script on one node, and list the others for it.

launch then reaches those by SSH, or by the batch system's own remote shell where that can carry a link. The list
counts *slots*, which are CPUs or MPI processes. They say nothing about GPUs, so each node gets one rank for each GPU,
as under Slurm.
"""

from __future__ import annotations

import abc
from collections.abc import Iterable
from typing import ClassVar

from ..config import parsers
from ..config.hosts.hostfile import Host
from ..config.job import Job
from ..config.plan import Grant, Plan
from ..config.variables import in_a_rank
from ..errors import LaunchError
from ..node.system.programs import which
from .base import Copies, Scheduler


class NodeListScheduler(Scheduler, abc.ABC):
    """A batch system that lists a job's nodes. A subclass says how to read that list, and how to reach a node."""

    listed_in: ClassVar[str]  # the variable that has the list, or names its file
    shell_program: ClassVar[str]  # the program with which `remote_shell` reaches a node
    shell_picks_the_gpus: ClassVar[bool] = False  # that program lets a process see only the job's own GPUs on a node

    @abc.abstractmethod
    def slots(self) -> Iterable[tuple[str, str]]:
        """Yield each entry of the list, as a host and a count. A host may come several times."""

    @abc.abstractmethod
    def started_this_as_a_task(self) -> str:
        """Name the batch system's program, such as pbsdsh, that has started this process as a task, or return ""."""

    def copies(self, job: Job) -> Copies | None:
        """Return None, or refuse to run if the batch system's own program has started this process as a task.

        Such a task is not told how many others there are, so they cannot meet.
        """
        if (program := self.started_this_as_a_task()) and not in_a_rank(self.environ):
            raise LaunchError(
                f"{program} has started this launcher, perhaps one of several. Drop {program}, and launch uses the"
                " whole job. For a job of its own on this node, add --hosts 'localhost,'."
            )
        return None

    def hosts(self) -> list[Host] | None:
        if self.listed_in not in self.environ or in_a_rank(self.environ) or self.started_this_as_a_task():
            return None
        return [Host(name, name) for name in dict.fromkeys(name for name, _ in self._checked_slots())] or None

    def _checked_slots(self) -> list[tuple[str, int]]:
        try:
            return [(parsers.address(name), parsers.integer(0)(count)) for name, count in self.slots()]
        except ValueError as error:
            what = f"{self.listed_in} is not as {self.name} writes it (expected {error})"
            raise LaunchError(f"{what}. Unset it, or name the hosts with --hosts.") from None

    def complete_plan(self, job: Job, plan: Plan) -> Plan:
        """Add how the nodes are reached, and what the job was given.

        Only the first node's share of the GPUs is known. Another node that shows more may show another job's.
        """
        visible = [each for each in self.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if each]
        has_its_shell = job.transport == "auto" and self.path_of_its_shell
        gpus = {} if has_its_shell and self.shell_picks_the_gpus else {host.label: len(visible) for host in plan.hosts}
        grant = Grant(gpus, sum(count for _, count in self._checked_slots()), may_see_more=True)
        return plan._replace(reached_by=self.shell_program if has_its_shell else "", grant=grant)

    @property
    def path_of_its_shell(self) -> str:
        return which(self.shell_program, dict(self.environ)) or ""
