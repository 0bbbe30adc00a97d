"""Making the record of a run from its job. `archive/record.py` has the record's format."""

from __future__ import annotations

import os
import socket
import time

from ..archive import requeued
from ..archive.record import VERSION, BatchJob, Login, LoginSettings, RunRecord
from .hosts.hostfile import Host
from .job import Job, working_folder

QUEUED_RUN = "LAUNCH_QUEUED_RUN"  # holds the id that the run was given when its job was submitted


def record_of(job: Job, run_id: str, hosts: list[Host], size: int, batch: BatchJob | None = None) -> RunRecord:
    return RunRecord(
        version=VERSION,
        run_id=run_id,
        name=job.name,
        command=job.command,
        script=job.title_with_args,
        cwd=job.cwd,
        started=time.time(),
        machine=socket.gethostname(),
        hosts=[Login(host.label, host.name, host.user, host.port) for host in hosts],
        size=size,
        route=LoginSettings(
            transport=job.transport if job.hosts else "auto",
            ssh_options=list(job.ssh_option),
            folder=working_folder(),
            python=job.interpreter,
            node_dir=os.environ.get("LAUNCH_NODE_DIR"),
        ),
        scheduler=batch.scheduler if batch else None,
        job_id=batch.job_id if batch else None,
        task_id=batch.task_id if batch else None,
        requeues=batch.requeues if batch else 0,
        array_size=batch.array_size if batch else None,
    )


def claim_queued_run(job: Job, batch: BatchJob) -> str | None:
    """Return the id under which this batch job has waited in the queue, if launch has put it there.

    An array waits under one id, which its first task takes.
    """
    if batch.requeues:
        return requeued.claim(batch.task_id or batch.job_id, job.title_with_args)
    return (os.path.basename(os.environ.get(QUEUED_RUN, "")) or None) if batch.is_first_task else None
