"""The schedulers that a job can run under, and which of them are around this process.

`base.py` has the interface, and each other module or folder here is one scheduler.
"""

from __future__ import annotations

from collections.abc import Mapping

from ..config.variables import SIGNS_OF_A_RANK
from . import ancestry
from .base import Scheduler
from .kubeflow import Kubeflow
from .lsf import Lsf
from .mpi.scheduler import KINDS, Mpi
from .pbs import Pbs
from .sagemaker import SageMaker
from .sge import GridEngine
from .slurm.scheduler import Slurm

# One may run inside another, as mpirun does in a batch job. The inner ones come first.
_SCHEDULERS: tuple[type[Scheduler], ...] = (
    Mpi,
    Slurm,
    Kubeflow,
    SageMaker,
    Pbs,
    Lsf,
    GridEngine,
)
_OF_ONE_PROCESS = SIGNS_OF_A_RANK | {kind.local_rank for kind in KINDS}


def around(environ: Mapping[str, str]) -> list[Scheduler]:
    """List the schedulers that this process runs under, the innermost first.

    Only one batch system counts. Another's variables are an imitation, as Slurm can set PBS's for old job scripts.
    """
    environ = _without_the_submitters(environ)
    found = [scheduler for kind in _SCHEDULERS if (scheduler := kind(environ)).is_around()]
    imitated = [each for each in found if each.batch_job()][1:]
    return [each for each in found if each not in imitated]


def batch_system(environ: Mapping[str, str]) -> Scheduler:
    """Return the batch system in whose job this process runs. Outside of one, it is a scheduler that does nothing."""
    return next((each for each in around(environ) if each.batch_job()), Scheduler(environ))


def named(name: str | None, environ: Mapping[str, str]) -> Scheduler:
    """Return the scheduler that a run's record names."""
    return next((kind for kind in _SCHEDULERS if kind.name == name), Scheduler)(environ)


def _without_the_submitters(environ: Mapping[str, str]) -> Mapping[str, str]:
    """Drop the variables of a rank or an MPI task that are only left over from the process that submitted the job.

    They are known by having been there already when the batch job's first process started.
    """
    if not (suspects := environ.keys() & _OF_ONE_PROCESS):
        return environ
    found = ancestry.first_of_the_job([name for kind in _SCHEDULERS for name in kind.daemons])
    at_start = ancestry.environment_at_start(found[1]) if found else {}
    left_over = {name for name in suspects if at_start.get(name) == environ[name]}
    return {name: value for name, value in environ.items() if name not in left_over}
