"""What is worth a line before a job starts: options that are valid, but may not do what was meant."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator

from ..config import interpreter
from ..config.job import Job, flag
from ..config.plan import Plan
from ..diagnosis.hosts import low_disk
from ..events import Notice
from ..node.system.programs import which
from ..schedulers.slurm import environment as allocation


def warnings_for(job: Job, plan: Plan) -> Iterator[Notice]:
    yield from map(Notice, job.dialect.notes)
    if job.active_python:
        yield Notice(interpreter.advice(job.interpreter, job.active_python), True)
    if "SLURM_JOB_ID" in os.environ:
        from ..config import queued_code

        if edited := queued_code.edited(job):
            yield Notice(f"{edited} changed since the job was submitted, and it runs the new version", True)
    for word in job.prepare if isinstance(job.prepare, tuple) else ():
        if re.fullmatch(r"(\S+=)?(~/|\$\{?[A-Z_]{2})\S*", word):
            yield Notice(f"no shell runs --prepare, so it gets {word} as written. To expand it, use bash -c", True)
    unused = allocation.nodes(os.environ) if plan.reach == "direct" and job.hosts is None else None
    if unused and unused != [os.environ.get("SLURMD_NODENAME")] and not job.dialect.allocation:
        yield Notice(
            "like the original, this runs here, not on the allocation's nodes. Plain `launch` uses those.", True
        )
    if plan.reach == "srun" and allocation.in_a_container(os.environ):
        yield Notice(
            "srun starts the ranks outside this container. To keep them inside, put srun in front:"
            " srun --ntasks-per-node=1 apptainer exec IMAGE launch ...",
            True,
        )
    for name in ("max_repeats", "restart_window"):
        if getattr(job, name) and job.trains and not job.max_restarts:
            yield Notice(f"{flag(name)} has no effect without --max-restarts", True)
    if job.grow and plan.reach == "srun":
        yield Notice("--grow has no effect here: Slurm does not give a job back a node that it has lost", True)
    if job.requeue and not which("scontrol", dict(os.environ)):
        yield Notice("there is no scontrol here, so --requeue can warn the ranks, but cannot requeue the job", True)
    if plan.rendezvous and plan.rendezvous.node_rank == 0 and os.environ.get("SLURM_NODEID", "0") != "0":
        yield Notice("this is node rank 0, but not Slurm's first node. Pass --node-rank $SLURM_NODEID on each.", True)
    if job.log_dir and os.path.isdir(job.log_dir):
        space = os.statvfs(job.log_dir)
        if space.f_blocks and (low := low_disk(job.log_dir, space.f_bavail * space.f_frsize)):
            yield Notice(f"{low.cause}, for the logs. {low.fix}", True)
