"""Where a job runs: its hosts, and how they are reached. Contacts none of them, only Slurm's controller."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Literal, NamedTuple

from ..errors import LaunchError
from ..node.system.programs import which
from ..schedulers import kubeflow as pod
from ..schedulers.slurm import environment as allocation
from ..schedulers.slurm.client import Grant, grant
from ..text import ranges
from ..text.words import plural
from .hosts import hostfile, selection
from .hosts.hostfile import Host
from .job import Job

DEFAULT_PORT = 29500
MOST_RANKS = 1 << 19
Reach = Literal["direct", "srun", "rendezvous"]


class Rendezvous(NamedTuple):
    """Where nodes that were each started by someone else find the first one."""

    address: str
    port: int
    node_rank: int | None  # None: the node that has the address is first, and the rest are sorted by name
    token: str


class Plan(NamedTuple):
    """The first `size` hosts are used, and the rest are spares. The job may shrink to `minimum`."""

    hosts: list[Host]
    size: int
    minimum: int
    reach: Reach
    master_addr: str | None = None
    pinned: bool = False  # the first host cannot be replaced
    rendezvous: Rendezvous | None = None
    scheduled: bool = False  # Slurm signals every process itself
    grant: Grant | None = None
    tasks: int = 0  # those of the Slurm job
    grows: bool = False  # back to `size`


def make_plan(job: Job, environ: Mapping[str, str] = os.environ) -> Plan:
    listed = hostfile.load(job.hosts) if job.hosts is not None else None
    plan = None if job.each_host else _rendezvous(job, listed, environ)
    if plan is None:
        takes_allocation = job.dialect.allocation and (listed is None or job.dialect.hostfile_by_srun)
        nodes = allocation.nodes(environ) if takes_allocation else None
        hosts = _chosen(job, listed or [Host(name, name) for name in nodes or ()] or [_own_host(job, environ)])
        if listed and nodes:
            hosts = [_as_allocated(host, nodes) for host in hosts]
        elif listed and not job.each_host:
            _refuse_copies(hosts, environ)
        minimum, size = job.nnodes or (len(hosts), len(hosts))
        if minimum > len(hosts):
            fix = "Name more hosts" if listed or nodes else "Add --hosts, or start each node with --node-rank"
            raise LaunchError(f"--nnodes asks for {minimum} hosts, and there are only {len(hosts)}. {fix}.")
        master = next((host for host in hosts if host.name.lower() == (job.master_addr or "").lower()), None)
        if master:  # rank 0 hosts torch's store, so it has to be where the others look for it
            hosts = [master, *(host for host in hosts if host is not master)]
        size = len(hosts) if job.only_checks else min(size, len(hosts))
        hosts = hosts if job.dialect.spares else hosts[:size]
        scheduled = bool(nodes) or (listed is None and "SLURM_JOB_ID" in environ)
        reach: Reach = "srun" if nodes and _takes_srun(job, hosts, environ) else "direct"
        plan = Plan(hosts, size, min(minimum, size), reach, job.master_addr, bool(job.master_addr), None, scheduled)
        if nodes and not job.dry_run:
            plan = plan._replace(grant=grant(allocation.job_id(environ)), tasks=allocation.tasks(environ))
        plan = plan._replace(grows=job.grow and job.trains and reach == "direct" and minimum < size)
        if job.grow and job.trains and not (job.nnodes and job.nnodes[0] < job.nnodes[1]):
            raise _needs_a_range()
    if job.requeue and "SLURM_JOB_ID" not in environ:
        raise LaunchError("--requeue works only inside a Slurm job. Submit this one with `launch sbatch`.")
    if job.syncs and plan.rendezvous:
        raise LaunchError("--sync needs a login to each host, and these nodes start themselves. Use --hosts alone.")
    if job.detach and (plan.rendezvous or plan.scheduled):
        fix = "Submit it with `launch sbatch`" if plan.scheduled else "Use --hosts alone, or nohup on each node"
        raise LaunchError(f"--detach is for hosts that launch logs in to, and Slurm or you start these. {fix}.")
    counts = [planned_ranks(job, host) for host in plan.hosts[: plan.size]]
    if None not in counts and plan.reach != "rendezvous":
        check_ranks(job, sum(count or 0 for count in counts))
    else:
        _check_size(sum(count or 1 for count in counts))
    return plan


def _needs_a_range() -> LaunchError:
    return LaunchError("--grow is for a job that can shrink. Give its least and its full size: --nnodes MIN:MAX.")


def _as_allocated(host: Host, nodes: list[str]) -> Host:
    short = host.name.lower().partition(".")[0]
    name = next((node for node in nodes if node.lower().partition(".")[0] == short), None)
    if not name:
        raise LaunchError(
            f"the hostfile names {host.name}, and this Slurm job has {ranges.fold(nodes)}."
            " Use Slurm's names, or leave out --hostfile."
        )
    return Host(name, name, slots=host.slots, devices=host.devices, without=host.without)


def _refuse_copies(hosts: list[Host], environ: Mapping[str, str]) -> None:
    copies = allocation.copies(environ)
    if copies > 1 and not all(selection.is_this_machine(host.name) for host in hosts):
        raise LaunchError(
            f"srun started {copies} launchers, and each would run the whole job on these hosts."
            " Drop srun, or drop the hostfile."
        )


def _own_host(job: Job, environ: Mapping[str, str]) -> Host:
    """`launch torchrun` reads a pod's variables as its own flags."""
    return selection.this_machine()._replace(slots=pod.slots(environ) if job.dialect.allocation else None)


def _takes_srun(job: Job, hosts: list[Host], environ: Mapping[str, str]) -> bool:
    """A container on the job's only node keeps its ranks inside, and may have no srun."""
    has_srun = which("srun", dict(environ))
    if [host.name for host in hosts] == [environ.get("SLURMD_NODENAME")]:
        return bool(has_srun) and not allocation.in_a_container(environ)
    if not has_srun and not job.dry_run:
        raise LaunchError(
            f"there is no srun here to reach {ranges.fold(host.label for host in hosts)}. For a container, put srun"
            " outside it: srun --ntasks-per-node=1 apptainer exec IMAGE launch ... Or use --hosts, for SSH."
        )
    return True


def _check_size(world: int) -> None:
    if world > MOST_RANKS:
        raise LaunchError(f"the job has {world:,} ranks, and the limit is {MOST_RANKS:,}. Check the hosts' slots.")


def check_ranks(job: Job, world: int) -> None:
    _check_size(world)
    for flag, rank in (("--debug-rank", job.debug_rank), ("--show-ranks", min(job.show_ranks or [0]))):
        if rank is not None and rank >= world:
            raise LaunchError(f"{flag} {rank}: the job has only ranks 0 to {world - 1}.")


def planned_ranks(job: Job, host: Host) -> int | None:
    """Return a host's number of ranks, where that is known without asking it."""
    wanted = job.nproc_per_node or host.slots
    if job.each_host:
        return 1
    if host.devices:
        return len(host.devices)
    return wanted - len({slot for slot in host.without if slot < wanted}) if isinstance(wanted, int) else None


def _chosen(job: Job, hosts: list[Host]) -> list[Host]:
    hosts = selection.select(hosts, job.include, job.exclude)
    wanted = job.nproc_per_node if isinstance(job.nproc_per_node, int) else None
    for host in hosts:
        if wanted and 0 < len(host.devices) < wanted:
            raise LaunchError(
                f"--nproc-per-node is {wanted}, but {host.label} has only {len(host.devices)} slots left."
            )
    return [host._replace(devices=host.devices[:wanted], port=host.port or job.dialect.ssh_port) for host in hosts]


def _rendezvous(job: Job, listed: list[Host] | None, environ: Mapping[str, str]) -> Plan | None:
    """Plan a job whose command is started on every node, or return None."""
    nnodes, node_rank, address, port = job.nnodes, job.node_rank, job.master_addr, job.master_port
    token, step = environ.get("LAUNCH_TOKEN", ""), None
    if node_rank is None and not job.dialect.unnumbered:
        if listed or not job.dialect.allocation:
            return None
        if step := allocation.step(environ):
            listed, node_rank = [Host(name, name) for name in step.nodes], step.index
            if len(_chosen(job, listed)) < len(listed):
                raise LaunchError("srun has chosen the nodes. Give it --exclude or --nodelist, or drop srun.")
            address, port, token = address or step.address, port or step.port, token or allocation.secret(environ)
        elif told := pod.find(environ):
            nnodes, node_rank = nnodes or told.nnodes, told.node_rank
            address, port = address or told.address, port or told.port
        else:
            return None
    if listed:
        listed = _chosen(job, listed)
    minimum, size = nnodes or (len(listed or [None]),) * 2
    if job.grow and job.trains and minimum == size:
        raise _needs_a_range()
    if node_rank is not None and node_rank >= size:
        raise LaunchError(f"node rank {node_rank} is outside a job of {plural(size, 'node')}. Set --nnodes.")
    if listed and len(listed) < size:
        raise LaunchError(f"--nnodes asks for {size} hosts, and there are only {ranges.fold(h.label for h in listed)}.")
    own = listed[node_rank or 0] if listed else _chosen(job, [_own_host(job, environ)])[0]
    scheduled = "SLURM_JOB_ID" in environ
    if size == 1:
        return Plan([own], 1, 1, "direct", scheduled=scheduled)
    address = address or (listed[0].name if listed else None)
    if not address:
        raise LaunchError("--node-rank needs --master-addr: the address at which the other nodes find node 0.")
    if callable(job.target):
        raise LaunchError("a function job has one caller, so it cannot be started on every node. Use hosts=.")
    hosts = listed[:size] if listed else [own._replace(label=f"node-rank-{index}") for index in range(size)]
    if not listed:
        hosts[node_rank or 0] = own
    rendezvous = Rendezvous(address, port or DEFAULT_PORT, node_rank, token)
    plan = Plan(hosts, size, minimum, "rendezvous", job.dialect.local_addr, True, rendezvous, scheduled)
    # Nodes without numbers are those of torchrun's elastic mode, where a late one always joins.
    plan = plan._replace(grows=(job.grow or node_rank is None) and job.trains and minimum < size)
    if step and node_rank == 0 and allocation.gives_gpus_by_task(environ):  # then one task has only some of a node's
        plan = plan._replace(grant=grant(allocation.job_id(environ)))
    return plan
