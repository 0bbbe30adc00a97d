"""What a run's record says of its job."""

from __future__ import annotations

import os
import socket
import time

from ..runs.record import VERSION, Login, Route, RunRecord
from ..schedulers.slurm import environment as allocation
from .hosts.hostfile import Host
from .job import Job, working_folder

QUEUED_RUN = "LAUNCH_QUEUED_RUN"  # the id that `launch sbatch` gave the run


def record_of(job: Job, run_id: str, hosts: list[Host], size: int) -> RunRecord:
    return RunRecord(
        version=VERSION,
        run_id=run_id,
        name=job.name,
        command=job.command,
        script=job.title_with_args,
        cwd=job.cwd,
        started=time.time(),
        machine=socket.gethostname(),
        hosts=[login_of(host) for host in hosts],
        size=size,
        route=Route(
            transport=job.transport if job.hosts else "auto",
            ssh_options=list(job.ssh_option),
            folder=working_folder(),
            python=job.interpreter,
            node_dir=os.environ.get("LAUNCH_NODE_DIR"),
        ),
        slurm_job=os.environ.get("SLURM_JOB_ID"),
        slurm_task=allocation.job_id(os.environ) if "SLURM_ARRAY_TASK_ID" in os.environ else None,
        requeues=allocation.requeues(os.environ),
        array_size=int(count) if (count := os.environ.get("SLURM_ARRAY_TASK_COUNT", "")).isdigit() else None,
    )


def login_of(host: Host) -> Login:
    return Login(host.label, host.name, host.user, host.port)


def queued_run_id(job: Job) -> str | None:
    """Return the id under which this Slurm job has waited. Of an array's tasks, only the first has the array's."""
    environ = os.environ
    if "SLURM_JOB_ID" not in environ:
        return None
    if allocation.requeues(environ):
        from ..runs import requeued

        leads = environ.get("SLURM_PROCID", "0") == "0"  # under srun, each node has a run
        return requeued.claim(allocation.job_id(environ), job.title_with_args) if leads else None
    is_first = environ.get("SLURM_ARRAY_TASK_ID") == environ.get("SLURM_ARRAY_TASK_MIN")
    return (os.path.basename(environ.get(QUEUED_RUN, "")) or None) if is_first else None
