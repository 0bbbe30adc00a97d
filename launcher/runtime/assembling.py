"""Making the parts of a session, and putting them together. `opening.py` has planned the job and chosen its connector.

All that looks at a disk is done here, since no host is waiting for a heartbeat yet.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from .. import schedulers
from ..archive import requeued, store
from ..archive.record import RunRecord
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
from ..freeze.freezer import Freezer
from ..freeze.relay import Relay
from ..links.connector import Connector
from ..node.wire.loop import Loop
from ..results import Result
from ..sync.keeper import CodeKeeper
from .controller import Controller
from .run_keeper import RunKeeper, check_outputs
from .session import Session
from .warnings import warnings_for

if TYPE_CHECKING:
    from ..sync.snapshot import Snapshot


def assemble(
    job: Job, plan: Plan, loop: Loop, connector: Connector | None, on_event: Callable[[Event], object] | None
) -> Session:
    """Make the session for a job.

    With a connector, this launcher is the job's controller. Without one, it follows the controller on another node.
    """
    # A detached job's lead writes its logs and report. The report is written here only if the hand-over is not reached.
    report = (job.report and os.path.abspath(job.report)) if job.detach else check_outputs(job)
    hand_over, snapshot = _hand_over(job), _snapshot(job)
    warnings = [*warnings_for(job, plan), *(snapshot.warnings() if snapshot else ())]
    record = _new_record(job, plan, leads=bool(connector))
    run_id = record.run_id if record else store.new_run_id()
    keeper = RunKeeper(loop, run_id, record, report, job.secrets, snapshot.root if snapshot else job.cwd)
    with contextlib.ExitStack() as undo:
        console = Console(job, run_id, loop, on_event, logs=not job.detach)
        undo.callback(console.close)
        freezer = Freezer(job, plan, record, loop) if record else Relay(loop)
        if connector:
            life = EachHost if job.each_host else CheckingForALead if job.detach else TrainingLife
            machine = Machine(job, plan, run_id, life)
            if record:
                machine.findings.trail = record.trail = requeued.trail_before(record)
            ending = schedulers.named(plan.scheduler, os.environ).ending_handler(
                job, machine, connector, loop, warn=lambda text: console.emit(Notice(text, warning=True))
            )
            code = _code_keeper(job, plan, snapshot, loop)
            controller = Controller(job, plan, loop, console, keeper, connector, machine, ending, code, freezer)
            session = Session(controller, warnings, hand_over)
        else:
            from .follower import Follower  # here, since it loads OpenSSL

            session = Session(Follower(job, plan, loop, console, keeper, freezer), warnings)
        undo.pop_all()
    return session


# The parts below import what they need themselves: cryptography and pathspec are for some jobs only.


def _hand_over(job: Job) -> Callable[[Session], Result] | None:
    if not job.detach:
        return None
    from .detach.launching import HandOver

    return HandOver()


def _snapshot(job: Job) -> Snapshot | None:
    if not job.syncs:
        return None
    from ..sync.snapshot import Snapshot

    return Snapshot(working_folder(), job.cwd, job.env_file)


def _code_keeper(job: Job, plan: Plan, snapshot: Snapshot | None, loop: Loop) -> CodeKeeper:
    """Return what looks after the project's code: --sync sends it, and otherwise the hosts' copies are compared."""
    together = [host.label for host in (plan.hosts if job.detach else plan.hosts[: plan.size])]
    if snapshot:
        from ..sync.upload import Upload

        return Upload(snapshot, loop, together)
    if job.each_host or (not plan.hosts[1:] and (job.hosts is None or is_this_machine(plan.hosts[0].name))):
        return CodeKeeper()
    from ..sync.drift import DriftCheck

    return DriftCheck(job, loop, together, may_sync=not plan.rendezvous)


def _new_record(job: Job, plan: Plan, leads: bool) -> RunRecord | None:
    """Make the run's record. Return None for `launch check` and `launch exec`, which do not count as runs."""
    if job.only_checks or job.each_host:
        return None
    batch_job = schedulers.batch_system(os.environ).batch_job()
    queued = claim_queued_run(job, batch_job) if batch_job and leads else None
    # `launch fetch` logs in to the record's hosts. Nodes that were each started by hand may not even know each other,
    # so such a node records only itself.
    is_one_of_many = plan.rendezvous and not plan.rendezvous.shares_output
    hosts, size = ([this_machine()], 1) if is_one_of_many else (plan.hosts, plan.size)
    return record_of(job, queued or store.new_run_id(), hosts, size, batch_job)
