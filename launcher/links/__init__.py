"""Ways to reach an agent. Each yields a channel of frames."""

from __future__ import annotations

from ..config.job import Job
from ..config.plan import Plan
from ..node.wire.loop import Loop
from .connector import Connector


def connector_for(job: Job, plan: Plan, loop: Loop) -> Connector:
    if plan.reach == "srun":
        from ..schedulers.slurm.srun import Srun

        return Srun(job, plan, loop)
    if plan.reach == "rendezvous":
        from .rendezvous import RendezvousServer

        return RendezvousServer(job, plan, loop)
    from .direct import Direct

    local = job.hosts is None or job.node_rank is not None
    return Direct(job, plan.hosts, loop, local)
