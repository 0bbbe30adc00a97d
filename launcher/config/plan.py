"""A job's plan: which hosts it runs on, and how they are reached.

This module has the plan itself, and the rules that hold whoever supplies the hosts. `runtime/planning.py` finds out
who does: the user, a scheduler, or nobody.
"""

from __future__ import annotations

from typing import NamedTuple

from ..errors import LaunchError
from .hosts import selection
from .hosts.hostfile import Host
from .job import Job

MOST_RANKS = 1 << 19
JOIN_TIMEOUT = 900.0  # for the launchers of a rendezvous, which may be started by hand


class Rendezvous(NamedTuple):
    """Where the launchers of a job meet, when someone else has started one on every node."""

    address: str
    port: int
    node_rank: int | None  # None: the node that has the address is first, and the rest are sorted by name
    token: str  # the secret by which they know each other
    own_numbers: tuple[int, ...] = ()  # the numbers that a scheduler has given this launcher, such as its task's
    shares_output: bool = False  # all launchers print to one place, so only the first speaks for the job


class Grant(NamedTuple):
    """What a batch system has given the job, to compare with what its ranks turn out to have."""

    gpus: dict[str, int]  # by host
    tasks: int = 0  # in the whole job, or 0 if that is not known
    by_task: bool = False  # its GPUs were asked for by task or for the whole job, and not by node
    may_see_more: bool = False  # the hosts are reached in a way that may not hide other jobs' GPUs


class Plan(NamedTuple):
    """The first `size` hosts are used, and the rest are spares. The job may shrink to `minimum`."""

    hosts: list[Host]
    size: int
    minimum: int
    master_addr: str | None = None
    pinned: bool = False  # the first host cannot be replaced
    grows: bool = False  # after it has shrunk, the job takes hosts back in, up to `size`
    on_this_machine: bool = False  # the only host is this one, whatever it is called
    rendezvous: Rendezvous | None = None
    scheduler: str = ""  # the name of the batch system whose nodes these are
    scheduler_signals_all: bool = False  # the batch system sends its signals to every process itself
    reached_by: str = ""  # the batch system's program that reaches the hosts, in place of ssh
    grant: Grant | None = None
    withheld: tuple[str, ...] = ()  # the launcher's variables that its ranks do not get, since they would mislead them
    cpus: tuple[int, ...] = ()  # the CPUs for the ranks on this machine, if the launcher itself is bound to fewer


def plan_for(job: Job, hosts: list[Host], how_to_get_more: str = "Name more hosts") -> Plan:
    """Plan a job that one launcher runs on these hosts, which `chosen_hosts` has already filtered."""
    minimum, size = job.nnodes or (len(hosts), len(hosts))
    if minimum > len(hosts):
        raise LaunchError(
            f"--nnodes asks for {minimum} hosts, and there are only {len(hosts)}. {how_to_get_more}.",
            options=("nnodes", "hosts", "include", "exclude"),
        )
    master = next((host for host in hosts if host.name.lower() == (job.master_addr or "").lower()), None)
    if master:  # rank 0 hosts torch's store, so it has to be where the others look for it
        hosts = [master, *(host for host in hosts if host is not master)]
    size = len(hosts) if job.only_checks else min(size, len(hosts))
    return Plan(
        hosts if job.dialect.spares else hosts[:size], size, min(minimum, size), job.master_addr,
        pinned=bool(job.master_addr), grows=job.grow and job.trains and minimum < size,
    )  # fmt: skip


def chosen_hosts(job: Job, hosts: list[Host]) -> list[Host]:
    """Apply --include, --exclude and --nproc-per-node to a list of hosts."""
    hosts = selection.select(hosts, job.include, job.exclude)
    wanted = job.nproc_per_node if isinstance(job.nproc_per_node, int) else None
    for host in hosts:
        if wanted and 0 < len(host.devices) < wanted:
            raise LaunchError(
                f"--nproc-per-node is {wanted}, but {host.label} has only {len(host.devices)} slots left.",
                options=("nproc_per_node",),
            )
    return [host._replace(devices=host.devices[:wanted], port=host.port or job.dialect.ssh_port) for host in hosts]


def planned_ranks(job: Job, host: Host) -> int | None:
    """Return a host's number of ranks, where that is known without asking it."""
    wanted = job.nproc_per_node or host.slots
    if job.each_host:
        return 1
    if host.devices:
        return len(host.devices)
    return wanted - len({slot for slot in host.without if slot < wanted}) if isinstance(wanted, int) else None


def check_size(world: int) -> None:
    if world > MOST_RANKS:
        raise LaunchError(f"the job has {world:,} ranks, and the limit is {MOST_RANKS:,}. Check the hosts' slots.")


def check_ranks(job: Job, world: int) -> None:
    """Refuse options that name a rank which a job of this size does not have."""
    check_size(world)
    for flag, rank in (("--debug-rank", job.debug_rank), ("--show-ranks", min(job.show_ranks or [0]))):
        if rank is not None and rank >= world:
            raise LaunchError(f"{flag} {rank}: the job has only ranks 0 to {world - 1}.")
