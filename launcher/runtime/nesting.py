"""Has a launch that runs inside a rank ask that rank's agent first, in case every rank is starting the same job."""

from __future__ import annotations

import os

from ..config.job import Job
from ..config.plan import Plan
from ..errors import LaunchError


def ask_the_outer_job(job: Job, plan: Plan) -> None:
    """Return once the job may start, which is at once outside a rank. Raise LaunchError if it may not."""
    if "LAUNCH_RUN_ID" not in os.environ or not job.trains or job.each_host:
        return
    from ..node.rank import nesting

    # The agent compares these words, and reads the shape of the job from its flags.
    words = [f"--nnodes={plan.size if plan.rendezvous else 1}"]
    if plan.rendezvous and plan.rendezvous.node_rank is not None:
        words.append(f"--node-rank={plan.rendezvous.node_rank}")
    program = job.title if isinstance(job.target, str) else repr(job.target)
    words += program, *map(str, job.args), *map(repr, (job.hosts, job.include, job.exclude, job.cwd, job.settings))
    if not nesting.may_start("launch", words):
        raise LaunchError("this job is not started, since the one whose rank has started it is stopping.")
