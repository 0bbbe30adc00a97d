"""Making a job's plan: finding out which hosts it has, from its options and from the schedulers around it.

There are two shapes of job. In one, a single launcher reaches all hosts: those of --hosts, those of a batch system's
allocation, or just this machine. In the other, someone has started a launcher on every node, and they meet at a
rendezvous: the user with --node-rank, or a scheduler. No host is contacted here, though a scheduler may be asked.
"""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from .. import schedulers
from ..config.hosts import hostfile, selection
from ..config.hosts.hostfile import Host
from ..config.job import Job
from ..config.plan import Plan, Rendezvous, check_ranks, check_size, chosen_hosts, plan_for, planned_ranks
from ..errors import LaunchError
from ..schedulers.base import Copies, Scheduler
from ..text import ranges
from ..text.words import plural

DEFAULT_PORT = 29500
_NEEDS_A_RANGE = "--grow is for a job that can shrink. Give its least and its full size: --nnodes MIN:MAX."


def with_schedulers_options(job: Job, environ: Mapping[str, str] = os.environ) -> Job:
    """Fill in the options that a scheduler sets, and that the user has not given."""
    around = schedulers.around(environ) if job.dialect.allocation else []
    options: dict[str, Any] = {name: value for each in around[::-1] for name, value in each.default_options().items()}
    return dataclasses.replace(job, **{name: value for name, value in options.items() if name not in job.given})


def make_plan(job: Job, environ: Mapping[str, str] = os.environ) -> Plan:
    planner = _Planner(job, environ)
    plan = planner.plan_for_many_launchers() or planner.plan_for_one_launcher()
    if job.requeue and not planner.batch_system.can_requeue:
        raise LaunchError(
            "--requeue works only inside a Slurm job. Submit this one with `launch sbatch`.", options=("requeue",)
        )
    if job.syncs and plan.rendezvous:
        raise LaunchError(
            "--sync needs a login to each host, and these nodes start themselves. Use --hosts alone.",
            options=("sync", "sync_force"),
        )
    if job.detach and plan.scheduler:
        fix = "Submit it with `launch sbatch`" if planner.batch_system.can_requeue else "Submit it as a batch job"
        raise LaunchError(f"--detach cannot outlive this job of {plan.scheduler}. {fix}.", options=("detach",))
    if job.detach and plan.rendezvous:
        fix = "Use --hosts alone, or nohup on each node"
        raise LaunchError(
            f"--detach is for hosts that launch logs in to, and these nodes start themselves. {fix}.",
            options=("detach",),
        )
    counts = [planned_ranks(job, host) for host in plan.hosts[: plan.size]]
    if None in counts or plan.rendezvous:
        check_size(sum(count or 1 for count in counts))
    else:
        check_ranks(job, sum(count or 0 for count in counts))
    return plan


class _Planner:
    """Plans one job in either shape, from its hostfile and from the schedulers around this process."""

    def __init__(self, job: Job, environ: Mapping[str, str]) -> None:
        self._job, self._environ = job, environ
        self._listed = hostfile.load(job.hosts) if job.hosts is not None else None
        self._around = schedulers.around(environ)
        self.batch_system = schedulers.batch_system(environ)

    def _this_machine(self) -> Host:
        """Return this machine as a host, with the number of slots that a scheduler asks for.

        A job that imitates another launcher takes that number only if that launcher reads the scheduler's variables.
        """
        asked = (each.own_slots() for each in self._around if self._job.dialect.allocation)
        return selection.this_machine()._replace(slots=next(filter(None, asked), None))

    def _in_the_batch_job(self, plan: Plan) -> Plan:
        system = self.batch_system
        return plan._replace(scheduler=system.name, scheduler_signals_all=system.signals_every_process)

    def plan_for_one_launcher(self) -> Plan:
        job, listed = self._job, self._listed
        takes_the_allocation = job.dialect.allocation and (listed is None or job.dialect.hostfile_in_allocation)
        allocated = self.batch_system.hosts() if takes_the_allocation else None
        hosts = chosen_hosts(job, listed or allocated or [self._this_machine()])
        if listed and allocated:
            hosts = [self._as_allocated(host, allocated) for host in hosts]
        elif listed and not job.each_host:
            self._refuse_to_run_once_for_each_copy(hosts)
        if listed or allocated:
            plan = plan_for(job, hosts)
        else:
            fix = "Add --hosts, or start each node with --node-rank"
            plan = plan_for(job, hosts, fix)._replace(on_this_machine=True)
        if job.grow and job.trains and not (job.nnodes and job.nnodes[0] < job.nnodes[1]):
            raise LaunchError(_NEEDS_A_RANGE, options=("grow", "nnodes"))
        if allocated or not listed:
            plan = self._in_the_batch_job(plan)
        return self.batch_system.complete_plan(job, plan) if allocated else plan

    def _as_allocated(self, host: Host, allocated: list[Host]) -> Host:
        """Give a hostfile's host the name that the batch system has for it."""
        short = host.name.lower().partition(".")[0]
        name = next((each.name for each in allocated if each.name.lower().partition(".")[0] == short), None)
        if not name:
            system, names = self.batch_system.name, ranges.fold(each.name for each in allocated)
            raise LaunchError(
                f"the hostfile names {host.name}, and this {system} job has {names}."
                f" Use {system}'s names, or leave out --hostfile."
            )
        return Host(name, name, slots=host.slots, devices=host.devices, without=host.without)

    def _refuse_to_run_once_for_each_copy(self, hosts: list[Host]) -> None:
        starter = next((each for each in self._around if each.count_copies() > 1), None)
        if starter and not all(selection.is_this_machine(host.name) for host in hosts):
            raise LaunchError(
                f"{starter.name} started {starter.count_copies()} launchers, and each would run the whole job on these"
                " hosts. Start launch only once, or drop the hostfile.",
                options=("hosts",),
            )

    def plan_for_many_launchers(self) -> Plan | None:
        """Plan a job whose command is started on every node, or return None if this is no such job."""
        job = self._job
        if job.each_host:
            return None
        if job.node_rank is not None or job.dialect.unnumbered:
            hosts = self._listed and chosen_hosts(job, self._listed)
            return self._meeting(Copies((len(hosts or [None]),) * 2, job.node_rank, None, hosts=hosts))
        if self._listed or not job.dialect.allocation:
            return None
        for scheduler in self._around:
            if copies := scheduler.copies(job):
                return scheduler.complete_plan(job, self._meeting(self._all_of(copies, scheduler)))
        return None

    def _all_of(self, copies: Copies, scheduler: Scheduler) -> Copies:
        """Apply the job's choice of slots to a scheduler's nodes. Every node runs launch, so all must stay."""
        hosts = copies.hosts and chosen_hosts(self._job, copies.hosts)
        if hosts and len(hosts) < len(copies.hosts or ()):
            raise LaunchError(f"{scheduler.name} has chosen the nodes, and started launch on each. Ask it for others.")
        return copies._replace(hosts=hosts)

    def _meeting(self, copies: Copies) -> Plan:
        """Plan the rendezvous of these copies. What the user has given outranks what a scheduler says."""
        from ..links.identity import secret_from_the_code  # here, since it loads OpenSSL

        job, node_rank, named_hosts = self._job, copies.node_rank, copies.hosts
        minimum, size = job.nnodes or copies.nnodes
        if job.grow and job.trains and minimum == size:
            raise LaunchError(_NEEDS_A_RANGE, options=("grow", "nnodes"))
        if node_rank is not None and node_rank >= size:
            raise LaunchError(
                f"node rank {node_rank} is outside a job of {plural(size, 'node')}. Set --nnodes.", options=("nnodes",)
            )
        if named_hosts and len(named_hosts) < size:
            names = ranges.fold(host.label for host in named_hosts)
            raise LaunchError(f"--nnodes asks for {size} hosts, and there are only {names}.", options=("nnodes",))
        own = named_hosts[node_rank or 0] if named_hosts else chosen_hosts(job, [self._this_machine()])[0]
        if size == 1:
            return self._in_the_batch_job(Plan([own], 1, 1, on_this_machine=True))
        address = job.master_addr or copies.address or (named_hosts[0].name if named_hosts else None)
        if not address:
            raise LaunchError("--node-rank needs --master-addr: the address at which the other nodes find node 0.")
        if callable(job.target):
            raise LaunchError("a function job has one caller, so it cannot be started on every node. Use hosts=.")
        hosts = (
            named_hosts[:size] if named_hosts else [own._replace(label=f"node-rank-{index}") for index in range(size)]
        )
        hosts[node_rank or 0] = own
        rendezvous = Rendezvous(
            address, job.master_port or copies.port or DEFAULT_PORT, node_rank,
            token=self._environ.get("LAUNCH_TOKEN") or copies.token or secret_from_the_code(job),
            own_numbers=tuple(number for each in self._around for number in each.own_numbers()),
            shares_output=copies.share_output,
        )  # fmt: skip
        # Nodes without numbers are those of torchrun's elastic mode, where a late one always joins.
        grows = (job.grow or node_rank is None) and job.trains and minimum < size
        plan = Plan(hosts, size, minimum, job.dialect.local_addr, pinned=True, grows=grows, rendezvous=rendezvous)
        return self._in_the_batch_job(plan)
