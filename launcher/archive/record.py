"""A run's record: what is known of the run from its first second, and how that is stored as record.json.

The launcher writes it, and commands such as `launch ps`, `logs` and `fetch` read it to find the run and its hosts. This
is a stored format, so fields may only be added, and each new one needs a default.
"""

from __future__ import annotations

import datetime
import json
import shlex
from typing import NamedTuple

from ..errors import LaunchError
from ..node.errands.run_files import RECORD, run_path
from ..node.wire.records import Record, load

VERSION = 1
# In the file, a job of Slurm's has its ids under these keys, and no `scheduler`.
_SLURM, _SLURM_KEYS = "Slurm", {"job_id": "slurm_job", "task_id": "slurm_task"}


class BatchJob(NamedTuple):
    """The job of a batch system that a run is part of."""

    scheduler: str
    job_id: str
    task_id: str | None = None  # in an array: the array's id, an underscore and the index
    requeues: int = 0
    array_size: int | None = None
    is_first_task: bool = True


class Login(Record):
    """A host, as the hostfile gave it."""

    label: str
    name: str
    user: str | None = None
    port: int | None = None


class LoginSettings(Record):
    """How the run's hosts were reached, so that they can be again."""

    transport: str
    ssh_options: list[str]
    folder: str  # where launch was started: a key file may be named from there
    python: str
    node_dir: str | None = None


class Trail(Record):
    """A few of the model's weights, by which a restart or a requeue can be told to have resumed or not."""

    start: list[list[float]]  # before the job's very first step
    latest: list[list[float]]
    steps: int  # the most that one attempt is known to have taken
    began_fresh: bool = True  # its optimizer had no state then
    has_stages: bool = False  # the script trains several things in turn, so a fresh start may be the next one's


class RunRecord(Record):
    """What a run is, where it was started, and how its hosts and its batch job can be found."""

    version: int
    run_id: str
    name: str | None
    command: str
    script: str  # with its arguments
    cwd: str
    started: float
    machine: str  # the name of the machine that wrote this record
    hosts: list[Login]
    size: int  # how many of `hosts` the job starts on. The rest are spares
    route: LoginSettings
    commit: str | None = None
    lead: Login | None = None  # the host on which a detached job's launcher runs
    scheduler: str | None = None  # the batch system's name
    job_id: str | None = None  # the id by which the batch system knows the job
    task_id: str | None = None  # in an array, as in 1234_7
    queued: bool = False  # it has been submitted, and has not begun
    next_run: str | None = None  # the id of the run that follows this one, if the job was requeued
    requeues: int = 0  # how often the job has been requeued so far
    array_size: int | None = None  # the number of tasks in its array
    trail: Trail | None = None

    @property
    def own_job_id(self) -> str:
        """The id of its batch job alone, where `job_id` may name a whole array."""
        return self.task_id or self.job_id or ""

    @property
    def array_id(self) -> str | None:
        return self.task_id and self.task_id.partition("_")[0]

    @property
    def program(self) -> list[str]:
        """The script without its arguments. Those may differ between runs of a job, as by naming a checkpoint."""
        return shlex.split(self.script)[:1]


def encode(record: RunRecord) -> bytes:
    stored = {**vars(record), **dict.fromkeys(_SLURM_KEYS.values())}
    if record.scheduler == _SLURM:
        del stored["scheduler"]
        stored |= {key: stored.pop(name) for name, key in _SLURM_KEYS.items()}
    return json.dumps(stored, default=vars).encode() + b"\n"


def read(run_id: str) -> RunRecord | None:
    """Read a run's record. Return None if it is damaged, or missing, as for early releases, which kept only reports."""
    try:
        with open(run_path(run_id, RECORD), "rb") as file:
            stored = json.load(file)
        if stored["version"] > VERSION:
            raise LaunchError(
                f"run {run_id} has a record of format {stored['version']}, which is newer than this launch. Upgrade it."
            )
        if stored.get(_SLURM_KEYS["job_id"]):
            stored |= {"scheduler": _SLURM, **{name: stored.get(key) for name, key in _SLURM_KEYS.items()}}
        return load(RunRecord, stored)
    except (OSError, ValueError, TypeError, KeyError):
        return None


def timestamp(moment: float) -> str:
    return datetime.datetime.fromtimestamp(moment, datetime.timezone.utc).isoformat(timespec="milliseconds")
