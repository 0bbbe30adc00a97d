"""Slurm behind the interface of `schedulers/base.py`. The other modules of this folder do the work.

In a batch script or a shell of salloc's, launch runs once and reaches the job's nodes by srun. With srun in front of
it, which is the way to start a container, there is a copy of launch on every node, and they meet at the first.

Every job loads this module to look for Slurm, so what only a running Slurm job needs is imported where it is used.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from ...archive.record import BatchJob
from ...config.hosts.hostfile import Host
from ...config.job import Job
from ...config.plan import Grant, Plan
from ...config.variables import in_a_rank
from ...errors import LaunchError
from ...links.connector import Connector
from ...links.direct import RemoteShell
from ...node.system.programs import which
from ...node.wire.loop import Loop
from ...text import ranges
from ...text.words import plural
from .. import secret
from ..base import Copies, EndingHandler, QueuedJob, Scheduler
from . import client
from .environment import STEP_DAEMON, Environment
from .job_state import JobState

if TYPE_CHECKING:
    from ...control.machine import Machine

_IN_FRONT = "srun --ntasks-per-node=1 apptainer exec IMAGE launch ..."


class Slurm(Scheduler):
    """The Slurm job that this process is in, and the queue that has all of the user's jobs."""

    name = "Slurm"
    daemons = (STEP_DAEMON,)
    signals_every_process = can_requeue = True

    @functools.cached_property
    def _job(self) -> Environment:
        return Environment(self.environ)

    def _has(self, program: str) -> bool:
        return bool(which(program, dict(self.environ)))

    def is_around(self) -> bool:
        return self._job.job_id is not None

    def batch_job(self) -> BatchJob:
        job = self._job
        return BatchJob(
            self.name, job.job_id or "", job.task_id, job.requeues, job.array_size, job.is_first_of_its_array
        )

    def hosts(self) -> list[Host] | None:
        return None if self._job.in_a_step else [Host(name, name) for name in self._job.nodes] or None

    def count_copies(self) -> int:
        return self._job.step_tasks if self._job.in_a_step and not in_a_rank(self.environ) else 1

    def copies(self, job: Job) -> Copies | None:
        if (count := self.count_copies()) < 2:
            return None
        slurm, names = self._job, self._job.step_nodes
        if count != len(names):
            raise LaunchError(
                f"srun started {count} launchers on {plural(len(names), 'node')}."
                " Drop srun, and launch uses the whole job. Or use `srun --ntasks-per-node=1`."
            )
        # Every copy works out the same port from the ids of the job and the step, so that other steps mostly get
        # another.
        port = 10000 + (int(slurm.job_id or 0) * 37 + slurm.step_id) % 5000
        token = self.environ.get("LAUNCH_TOKEN") or f"{secret.of_the_user()}/{slurm.job_id}.{slurm.step_id}"
        hosts = [Host(name, name) for name in names]
        return Copies((count, count), slurm.node_index, names[0], port, hosts, token, share_output=True)

    def own_numbers(self) -> list[int]:
        return [self._job.node_index, self._job.task_index]

    def complete_plan(self, job: Job, plan: Plan) -> Plan:
        if self._job.in_a_step:
            # Where GPUs go by task, one task has only some of its node's. The first node is to warn of that.
            is_in_doubt = not self._job.node_index and self._job.gives_gpus_by_task
            return plan._replace(grant=self._grant(tasks=0)) if is_in_doubt else plan
        if self._takes_srun(job, plan.hosts):
            plan = plan._replace(reached_by="srun", grows=False)
        else:
            plan = plan._replace(on_this_machine=True)
        return plan if job.dry_run else plan._replace(grant=self._grant(self._job.tasks))

    @functools.cached_property
    def _states(self) -> list[JobState] | None:
        return client.show_jobs(self._job.own_id) or None

    def _grant(self, tasks: int) -> Grant | None:
        if not self._states:
            return None
        gpus = {node: count for state in self._states for node, count in state.gpus.items()}
        return Grant(gpus, tasks, by_task=any(state.gives_gpus_by_task for state in self._states))

    def _takes_srun(self, job: Job, hosts: list[Host]) -> bool:
        """Tell whether the hosts are reached by srun. Raise a LaunchError if that is needed and missing.

        In a container on the job's only node, srun is not used: the ranks should stay inside, and there may be no srun.
        """
        if [host.name for host in hosts] == [self._job.own_node]:
            return self._has("srun") and not self._job.in_a_container
        if not self._has("srun") and not job.dry_run:
            raise LaunchError(
                f"there is no srun here to reach {ranges.fold(host.label for host in hosts)}. For a container, put"
                f" srun outside it: {_IN_FRONT} Or use --hosts, for SSH."
            )
        return True

    def warnings(self, job: Job, plan: Plan) -> Iterator[str]:
        if plan.reached_by and self._job.in_a_container:
            yield f"srun starts the ranks outside this container. To keep them inside, put srun in front: {_IN_FRONT}"
        if plan.reached_by and job.grow:
            yield "--grow has no effect here: Slurm does not give a job back a node that it has lost"
        if job.requeue and not self._has("scontrol"):
            yield "there is no scontrol here, so --requeue can warn the ranks, but cannot requeue the job"
        if job.node_rank == 0 and plan.rendezvous and self._job.node_index:
            yield "this is node rank 0, but not Slurm's first node. Pass --node-rank $SLURM_NODEID on each."

    def connector(self, job: Job, plan: Plan, loop: Loop) -> Connector | None:
        from . import srun

        return srun.Srun(job, plan, self._job, loop) if plan.reached_by else None

    def ending_handler(
        self, job: Job, machine: Machine, connector: Connector, loop: Loop, warn: Callable[[str], object]
    ) -> EndingHandler:
        from .ending_driver import SlurmEndingDriver

        return SlurmEndingDriver(job, self._job, machine, connector, loop, warn)

    def find(self, job_id: str) -> list[QueuedJob] | None:
        states = client.show_jobs(job_id)
        return None if states is None else [*map(_as_queued, states)]

    def cancel(self, job_id: str, only_if_waiting: bool = False) -> None:
        client.cancel(job_id, only_if_waiting)

    def shell_into(self, job_id: str) -> RemoteShell:
        from . import srun

        return srun.shell_into(job_id, self.environ)


def _as_queued(job: JobState) -> QueuedJob:
    if job.is_over:
        return QueuedJob(job.own_id, "over", job.is_a_task, job.exit_status, job.end_time)
    return QueuedJob(
        job.own_id, "waiting" if job.waits else "ending" if job.name == "COMPLETING" else "running", job.is_a_task
    )
