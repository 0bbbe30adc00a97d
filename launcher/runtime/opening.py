"""Opening a session for a job: its parts are made here, and put together.

Bad input raises LaunchError from here. Once the session exists, every failure is a verdict. All that looks at a disk
is done here too, since no host is waiting for a heartbeat yet.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable

from .. import schedulers
from ..archive import store
from ..archive.record import BatchJob, RunRecord
from ..config.hosts.selection import is_this_machine, this_machine
from ..config.job import Job, working_folder
from ..config.plan import Plan
from ..config.recording import claim_queued_run, record_of
from ..console.console import Console
from ..control.lives.checking_for_a_lead import CheckingForALead
from ..control.lives.each_host import EachHost
from ..control.lives.training import TrainingLife
from ..control.machine import Machine
from ..events import Event, Notice
from ..links.connector import Connector
from ..links.direct import Direct
from ..links.rendezvous import NotFirst, RendezvousServer, may_lead
from ..node.wire.loop import Loop
from ..schedulers.base import Scheduler
from ..sync.drift import Drift
from ..sync.keeper import CodeKeeper
from ..sync.snapshot import Snapshot
from ..sync.upload import Upload
from .controller import Controller
from .detach.launching import HandOver
from .follower import Follower
from .planning import make_plan, with_schedulers_options
from .run_keeper import RunKeeper, check_outputs
from .session import Session
from .warnings import warnings_for


def open_session(job: Job, on_event: Callable[[Event], object] | None = None) -> Session:
    job = with_schedulers_options(job)
    plan = make_plan(job)
    batch_job = schedulers.batch_system(os.environ).batch_job()
    scheduler = schedulers.named(plan.scheduler, os.environ)
    # A detached job's outputs are its lead's. Its report is written here only if the job never gets that far.
    report = (job.report and os.path.abspath(job.report)) if job.detach else check_outputs(job)
    hand_over = HandOver() if job.detach else None
    snapshot = Snapshot(working_folder(), job.cwd, job.env_file) if job.syncs else None
    warnings = [*warnings_for(job, plan), *(snapshot.warnings() if snapshot else ())]
    with contextlib.ExitStack() as undo:
        loop = Loop()
        undo.callback(loop.close)
        if connector := connector_for(job, plan, scheduler, loop):
            undo.callback(connector.close)
        record = _new_record(job, plan, batch_job, leads=bool(connector))
        run_id = record.run_id if record else store.new_run_id()
        console = Console(job, run_id, loop, on_event, not job.detach)
        undo.callback(console.close)
        keeper = RunKeeper(loop, run_id, record, report, job.secrets, snapshot.root if snapshot else job.cwd)
        if connector:
            life = EachHost if job.each_host else CheckingForALead if job.detach else TrainingLife
            machine = Machine(job, plan, run_id, life)
            ending = scheduler.ending_handler(
                job, machine, connector, loop, warn=lambda text: console.emit(Notice(text, warning=True))
            )
            code = _code_keeper(job, plan, snapshot, loop)
            controller = Controller(job, plan, loop, console, keeper, connector, machine, ending, code)
            session = Session(controller, warnings, hand_over)
        else:
            session = Session(Follower(job, plan, loop, console, keeper), warnings)
        undo.pop_all()
    return session


def connector_for(job: Job, plan: Plan, scheduler: Scheduler, loop: Loop) -> Connector | None:
    """Choose the way to reach the job's hosts. There is none on a node that joins the job of another."""
    if plan.rendezvous:
        try:
            return RendezvousServer(job, plan, loop) if may_lead(job, plan) else None
        except NotFirst:
            return None
    shell = scheduler.remote_shell(job) if plan.reached_by else None
    return scheduler.connector(job, plan, loop) or Direct(
        job, plan.hosts, loop, plan.on_this_machine, withheld=plan.withheld, shell=shell
    )


def _new_record(job: Job, plan: Plan, batch_job: BatchJob | None, leads: bool) -> RunRecord | None:
    """A check and `launch exec` are no runs, and have no record."""
    if job.only_checks or job.each_host:
        return None
    queued = claim_queued_run(job, batch_job) if batch_job and leads else None
    # `launch fetch` logs in to the record's hosts. Nodes that were each started by hand may not even know each other.
    is_one_of_many = plan.rendezvous and not plan.rendezvous.shares_output
    hosts, size = ([this_machine()], 1) if is_one_of_many else (plan.hosts, plan.size)
    return record_of(job, queued or store.new_run_id(), hosts, size, batch_job)


def _code_keeper(job: Job, plan: Plan, snapshot: Snapshot | None, loop: Loop) -> CodeKeeper:
    """With --sync the code is sent to the hosts. Without it, they are only checked for having the same."""
    together = [host.label for host in (plan.hosts if job.detach else plan.hosts[: plan.size])]
    if snapshot:
        return Upload(snapshot, loop, together)
    if job.each_host or (not plan.hosts[1:] and (job.hosts is None or is_this_machine(plan.hosts[0].name))):
        return CodeKeeper()
    return Drift(job, loop, together, may_sync=not plan.rendezvous)
