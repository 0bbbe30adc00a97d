"""What Slurm says about the job that we are in."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from typing import NamedTuple

from ...config.variables import in_a_rank, parsed
from ...errors import LaunchError
from ...node.errands.run_files import state_dir
from ...text import ranges
from ...text.words import plural

_SPECIAL_STEPS = 0xFFFFFFF0  # the batch, interactive and extern steps


class Step(NamedTuple):
    nodes: list[str]
    index: int  # type: ignore[assignment]
    address: str
    port: int


def job_id(environ: Mapping[str, str]) -> str:
    """Name this job alone. The SLURM_JOB_ID of an array's last task is also the whole array's."""
    array, task = environ.get("SLURM_ARRAY_JOB_ID"), environ.get("SLURM_ARRAY_TASK_ID")
    return f"{array}_{task}" if array and task else environ.get("SLURM_JOB_ID", "")


def requeues(environ: Mapping[str, str]) -> int:
    return int(environ.get("SLURM_RESTART_COUNT") or 0)


def _expand(environ: Mapping[str, str], name: str) -> list[str]:
    return parsed(environ, ranges.expand, name) or []


def _in_step(environ: Mapping[str, str]) -> bool:
    """A shell from `srun --pty` is in a step too, but its user means the whole allocation."""
    step_id = environ.get("SLURM_STEP_ID", "")
    return step_id.isdigit() and int(step_id) < _SPECIAL_STEPS and "SLURM_PTY_PORT" not in environ


def nodes(environ: Mapping[str, str]) -> list[str] | None:
    """Return the allocation's nodes, unless there is none or we are a task of one of its steps."""
    if "SLURM_JOB_ID" not in environ or _in_step(environ):
        return None
    return [name for component in components(environ) for name in component] or None


def components(environ: Mapping[str, str]) -> list[list[str]]:
    """List the nodes of each part of a heterogeneous job. Any other job is its only part."""
    size = int(environ.get("SLURM_HET_SIZE") or 0)
    suffixes = [f"_HET_GROUP_{index}" for index in range(size)] or [""]
    return [_expand(environ, "SLURM_JOB_NODELIST" + suffix) for suffix in suffixes]


def in_a_container(environ: Mapping[str, str]) -> bool:
    """Tell whether we are in one that srun's tasks would not be in."""
    return bool(environ.keys() & {"APPTAINER_CONTAINER", "SINGULARITY_CONTAINER", "ENROOT_PID"})


def gives_gpus_by_task(environ: Mapping[str, str]) -> bool:
    return bool(environ.keys() & {"SLURM_GPUS", "SLURM_GPUS_PER_TASK"}) or "gpu" in environ.get(
        "SLURM_TRES_PER_TASK", ""
    )


def tasks(environ: Mapping[str, str]) -> int:
    return int(environ["SLURM_NTASKS"]) if environ.get("SLURM_NTASKS", "").isdigit() else 0


def copies(environ: Mapping[str, str]) -> int:
    """Return how many times srun has started this command."""
    count = environ.get("SLURM_STEP_NUM_TASKS", "")
    return int(count) if count.isdigit() and _in_step(environ) and not in_a_rank(environ) else 1


def step(environ: Mapping[str, str]) -> Step | None:
    """Describe `srun launch ...`, where Slurm has started this command on several nodes."""
    if not _in_step(environ) or in_a_rank(environ):
        return None
    names = _expand(environ, "SLURM_STEP_NODELIST")
    tasks = environ.get("SLURM_STEP_NUM_TASKS", str(len(names)))
    if tasks != str(len(names)):
        raise LaunchError(
            f"srun started {tasks} launchers on {plural(len(names), 'node')}."
            " Drop srun, and launch uses the whole job. Or use `srun --ntasks-per-node=1`."
        )
    if len(names) < 2:
        return None
    port = 10000 + (int(environ["SLURM_JOB_ID"]) * 37 + int(environ["SLURM_STEP_ID"])) % 5000
    return Step(names, int(environ.get("SLURM_NODEID", 0)), names[0], port)


def secret(environ: Mapping[str, str]) -> str:
    """Return what the tasks of one step can know and other users cannot: a private file in the shared home."""
    path = os.path.join(state_dir(), "secret")
    try:
        if not os.path.exists(path):
            os.makedirs(state_dir(), 0o700, exist_ok=True)
            draft = f"{path}.{os.urandom(6).hex()}"
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT, 0o600), "w") as file:
                file.write(os.urandom(32).hex())
            with contextlib.suppress(FileExistsError):
                os.link(draft, path)  # only one node's draft wins
            os.unlink(draft)
        with open(path) as file:
            return f"{file.read()}/{environ['SLURM_JOB_ID']}.{environ['SLURM_STEP_ID']}"
    except OSError as error:
        raise LaunchError(f"cannot use {path}: {error.strerror}. Export a random LAUNCH_TOKEN before srun.") from None
