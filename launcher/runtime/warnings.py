"""The warnings that are given before a job starts: about options that are valid, but may not do what was meant."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator

from .. import schedulers
from ..config.hosts.selection import is_this_machine
from ..config.job import Job, flag
from ..config.plan import Plan
from ..diagnosis.hosts import low_disk
from ..diagnosis.kinds import STALL
from ..events import Notice


def warnings_for(job: Job, plan: Plan) -> list[Notice]:
    return [*map(Notice, job.dialect.notes), *(Notice(text, warning=True) for text in _warnings(job, plan))]


def _warnings(job: Job, plan: Plan) -> Iterator[str]:
    batch_system = schedulers.batch_system(os.environ)
    for word in job.prepare if isinstance(job.prepare, tuple) else ():
        # A word that a shell would expand, such as ~/data, $HOME or --out=${SCRATCH}/x.
        if re.fullmatch(r"(\S+=)?(~/|\$\{?[A-Z_]{2})\S*", word):
            yield f"no shell runs --prepare, so it gets {word} as written. To expand it, use bash -c"
    if plan.on_this_machine and job.hosts is None and not job.dialect.allocation:
        allocated = batch_system.hosts() or []
        if allocated[1:] or (allocated and not is_this_machine(allocated[0].name)):
            yield "like the original, this runs here, not on the allocation's nodes. Plain `launch` uses those."
    for name in ("max_repeats", "restart_window"):
        if getattr(job, name) and job.trains and not job.max_restarts:
            yield f"{flag(name)} has no effect without --max-restarts"
    # Only a stall can be seen from outside the ranks, by --progress.
    if (job.no_watch or job.no_python) and (blind := set(job.stop_on) - {STALL.name if job.progress else ""}):
        yield f"--stop-on {min(blind)} has no effect with {flag('no_watch' if job.no_watch else 'no_python')}"
    for scheduler in schedulers.around(os.environ):
        yield from scheduler.warnings(job, plan)
    if plan.rendezvous and not plan.rendezvous.token and not plan.rendezvous.node_rank:
        who = f"anybody who reaches port {plan.rendezvous.port} and knows the command line"
        yield f"{who} can join or stop this job. Set LAUNCH_TOKEN to the same secret on every node."
    if job.log_dir and os.path.isdir(job.log_dir):
        space = os.statvfs(job.log_dir)
        if space.f_blocks and (low := low_disk(job.log_dir, space.f_bavail * space.f_frsize)):
            yield f"{low.cause}, for the logs. {low.fix}"
