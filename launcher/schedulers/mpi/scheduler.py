"""`mpirun launch train.py`: making one job of the tasks that mpirun or mpiexec has started.

The first task on each node becomes that node's launcher, and they meet at the node of task 0. With one task a node,
it starts a rank for each GPU. With more, it starts a rank for each task, and the other tasks only wait for it. So the
job has the size that mpirun was given, and its ranks have the usual LOCAL_RANK.
"""

from __future__ import annotations

import contextlib
import ipaddress
import os
import re
import socket
from typing import NamedTuple

from ...config import parsers
from ...config.hosts.hostfile import Host
from ...config.job import Job
from ...config.plan import JOIN_TIMEOUT, Plan
from ...config.variables import in_a_rank, parsed
from ...errors import LaunchError
from ...node.system import network
from ...text.words import plural, show_duration
from .. import ancestry
from ..base import Copies, Scheduler, SurplusCopy


class Variables(NamedTuple):
    """The names under which one kind of mpirun describes a task."""

    local_rank: str  # this name tells the kinds apart
    local_size: str
    rank: str
    size: str


KINDS = (
    # Open MPI: https://docs.open-mpi.org/en/v5.0.x/tuning-apps/environment-var.html
    Variables(*(f"OMPI_COMM_WORLD_{name}" for name in ("LOCAL_RANK", "LOCAL_SIZE", "RANK", "SIZE"))),
    Variables("MPI_LOCALRANKID", "MPI_LOCALNRANKS", "PMI_RANK", "PMI_SIZE"),  # Hydra
    Variables(*(f"MV2_COMM_WORLD_{name}" for name in ("LOCAL_RANK", "LOCAL_SIZE", "RANK", "SIZE"))),  # mpirun_rsh
    Variables("PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE", "PALS_RANKID", "PMI_SIZE"),  # on HPE Cray systems
)
# The ranks do not get these variables. They describe mpirun's tasks, and accelerate, Lightning and DeepSpeed would
# prefer them to RANK and WORLD_SIZE.
_OF_A_TASK = r"(OMPI|PMIX?|MV2_COMM_WORLD|PALS)_.*|MPI_LOCAL\w+"
_ALONE = (
    "Start launch once, without it, and name the hosts with --hosts. For a job in each task, add --hosts 'localhost,'."
)


class _Task(NamedTuple):
    """What a task tells the others."""

    host: str
    local_rank: int
    local_size: int
    pid: int
    port: int  # a port that is free on its host
    secret: str
    addresses: str  # of its host, best first, with + between them

    @classmethod
    def read(cls, word: str) -> _Task:
        host, local_rank, local_size, pid, port, secret, addresses = word.split(",")
        return cls(host, int(local_rank), int(local_size), int(pid), int(port), secret, addresses)


_gathered: list[_Task] = []  # kept, since mpirun's store can be used only once, and a program may run several jobs


class Mpi(Scheduler):
    """A task of any of the `KINDS` of mpirun."""

    name = "mpirun"

    @property
    def _variables(self) -> Variables | None:
        return next((kind for kind in KINDS if {kind.local_rank, kind.local_size} <= self.environ.keys()), None)

    def _numbers(self) -> list[int | None]:
        """Return this task's local rank, local size, rank and size."""
        return [parsed(self.environ, parsers.integer(0), name) for name in self._variables or ()]

    def is_around(self) -> bool:
        return bool(self._variables) and not in_a_rank(self.environ)

    def count_copies(self) -> int:
        return self._numbers()[3] or 1

    def own_numbers(self) -> list[int]:
        return [self._numbers()[2] or 0]

    def default_options(self) -> dict[str, object]:
        """Do not count stdout as a terminal: Open MPI gives each task one, wherever mpirun's own output goes."""
        return {"has_a_false_terminal": True}

    def copies(self, job: Job) -> Copies:
        from .all_gather import NoStore  # here, since no other job needs ctypes

        local_rank, local_size, rank, size = self._numbers()
        if size == 1:
            return Copies((1, 1), 0, None)
        if rank is None or not size:
            raise LaunchError(f"this mpiexec does not say how many tasks it has started. {_ALONE}")
        try:
            _gathered[:] = _gathered or self._gather(job, rank, size, local_rank or 0, local_size or 1)
        except NoStore as why:
            if local_size == 1 and (address := job.master_addr or parsed(self.environ, parsers.address, "MASTER_ADDR")):
                return Copies((size, size), rank, address)
            fix = "Start one task a node, and give --master-addr. Or start launch once, with --hosts."
            raise LaunchError(f"mpirun's {size} tasks cannot find each other: {why}. {fix}") from None
        return _as_nodes(job, _gathered, _gathered[rank])

    def _gather(self, job: Job, rank: int, size: int, local_rank: int, local_size: int) -> list[_Task]:
        from .all_gather import all_gather

        with socket.create_server(("", 0)) as server:
            port = server.getsockname()[1]
        addresses = "+".join(network.candidates([]))
        own = _Task(socket.gethostname(), local_rank, local_size, os.getpid(), port, os.urandom(16).hex(), addresses)
        timeout = job.connect_timeout or JOIN_TIMEOUT
        if not (words := all_gather(self.environ, rank, size, ",".join(map(str, own)), timeout)):
            raise LaunchError(f"not all of mpirun's {size} tasks ran launch within {show_duration(timeout)}. {_ALONE}")
        return [_Task.read(word) for word in words]

    def complete_plan(self, job: Job, plan: Plan) -> Plan:
        withheld = tuple(name for name in self.environ if re.fullmatch(_OF_A_TASK, name))
        return plan._replace(withheld=withheld, cpus=self._cpus_of_mpirun())

    def _cpus_of_mpirun(self) -> tuple[int, ...]:
        """Return the CPUs of mpirun's daemon on this node, for the ranks to run on.

        mpirun may bind a task to one core, which all ranks would otherwise share. The daemon is the nearest ancestor
        that was started without a task's variables.
        """
        name = self._variables.local_rank if self._variables else ""
        for pid in ancestry.lineage():
            if name not in ancestry.environment_at_start(pid):
                with contextlib.suppress(OSError):
                    return tuple(os.sched_getaffinity(pid))
        return ()


def _as_nodes(job: Job, tasks: list[_Task], own: _Task) -> Copies:
    launchers = [task for task in tasks if not task.local_rank]
    has_a_task_for_each_rank = len(tasks) > len(launchers)
    for task in launchers:
        if has_a_task_for_each_rank and job.nproc_per_node not in (None, task.local_size):
            raise LaunchError(
                f"mpirun started {plural(task.local_size, 'task')} on {task.host}, and --nproc-per-node is"
                f" {job.nproc_per_node}. Drop that option, or start one task on each node."
            )
    if own.local_rank:
        raise SurplusCopy(next((task.pid for task in launchers if task.host == own.host), 0))
    hosts = [
        Host(task.host, task.host, slots=task.local_size if has_a_task_for_each_rank else None) for task in launchers
    ]
    first, node_rank = launchers[0], launchers.index(own)
    address = _address_of(first, own) if node_rank else first.host
    return Copies((len(hosts),) * 2, node_rank, address, first.port, hosts, first.secret, share_output=True)


def _address_of(first: _Task, own: _Task) -> str:
    """Choose how this node calls the first. Hosts that mpirun was given by address may not know each other's names."""
    if any(not network.is_loopback(each) for each in network.resolve(first.host)):
        return first.host
    ours = [each for each in own.addresses.split("+") if each]

    def distance(address: str) -> int:
        """Addresses on one network differ only in their last bits."""
        return min((int(ipaddress.ip_address(address)) ^ int(ipaddress.ip_address(each)) for each in ours), default=0)

    theirs = [each for each in first.addresses.split("+") if each and each not in ours]  # both may have docker's bridge
    return min(theirs, key=distance, default=first.host)
