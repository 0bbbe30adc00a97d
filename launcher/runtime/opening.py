"""Opening a session for a job: it is planned, the way to its hosts is chosen, and its parts are put together.

Bad input raises LaunchError from here. Once the session exists, every failure is a verdict. An agent takes about
as long to start as the rest of launch takes to load, so this module imports little until the first are on their way.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from .. import schedulers
from ..config.job import Job
from ..config.plan import Plan
from ..events import Event
from ..links.connector import Connector
from ..links.direct import Direct
from ..node.wire.loop import Loop
from .nesting import ask_the_outer_job
from .planning import make_plan, with_schedulers_options

if TYPE_CHECKING:
    from .session import Session


def open_session(job: Job, on_event: Callable[[Event], object] | None = None) -> Session:
    job = with_schedulers_options(job)
    plan = make_plan(job)
    ask_the_outer_job(job, plan)
    with contextlib.ExitStack() as undo:
        loop = Loop()
        undo.callback(loop.close)
        if connector := connector_for(job, plan, loop):
            undo.callback(connector.close)
        from .assembling import assemble

        session = assemble(job, plan, loop, connector, on_event)
        undo.pop_all()
    return session


def connector_for(job: Job, plan: Plan, loop: Loop) -> Connector | None:
    """Choose the way to reach the job's hosts. There is none on a node that joins the job of another."""
    if plan.rendezvous:
        from ..links.rendezvous import NotFirst, RendezvousServer, may_lead

        try:
            return RendezvousServer(job, plan, loop) if may_lead(job, plan) else None
        except NotFirst:
            return None
    scheduler = schedulers.named(plan.scheduler, os.environ)
    if connector := scheduler.connector(job, plan, loop):
        return connector
    shell = scheduler.remote_shell(job) if plan.reached_by else None
    direct = Direct(job, plan.hosts, loop, plan.on_this_machine, plan=plan, shell=shell)
    direct.open_early(plan.size)
    return direct
