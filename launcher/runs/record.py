"""What is known of a run from its first second. This is a stored format: fields may be added, with a default."""

from __future__ import annotations

import json
import shlex
import time

from ..errors import LaunchError
from ..node.errands.run_files import RECORD, run_path
from ..node.wire.records import Record, load

VERSION = 1


class Login(Record):
    """A host, as the hostfile gave it."""

    label: str
    name: str
    user: str | None = None
    port: int | None = None


class Route(Record):
    """How the run's hosts were reached, so that they can be again."""

    transport: str
    ssh_options: list[str]
    folder: str  # where launch was started: a key file may be named from there
    python: str
    node_dir: str | None = None


class RunRecord(Record):
    version: int
    run_id: str
    name: str | None
    command: str
    script: str  # with its arguments
    cwd: str
    started: float
    machine: str  # the name of the one that wrote this
    hosts: list[Login]
    size: int  # the hosts after these are spares
    route: Route
    commit: str | None = None
    lead: Login | None = None  # of a detached job
    slurm_job: str | None = None
    slurm_task: str | None = None  # in an array, as in 1234_7
    queued: bool = False
    next_run: str | None = None  # of a Slurm job that was requeued
    requeues: int = 0  # how often that has been so far
    array_size: int | None = None  # the number of tasks in its array

    @property
    def slurm_id(self) -> str:
        """Name its job alone, where `slurm_job` may name a whole array."""
        return self.slurm_task or self.slurm_job or ""

    @property
    def slurm_array(self) -> str | None:
        return self.slurm_task and self.slurm_task.partition("_")[0]

    @property
    def program(self) -> list[str]:
        """Its script without the arguments, one of which may name the latest checkpoint."""
        return shlex.split(self.script)[:1]


def encode(record: RunRecord) -> bytes:
    return json.dumps(record, default=vars).encode() + b"\n"


def read(run_id: str) -> RunRecord | None:
    """Return None for a run that has only a report, as those of early releases do, or whose record is damaged."""
    try:
        with open(run_path(run_id, RECORD), "rb") as file:
            stored = json.load(file)
        if stored["version"] > VERSION:
            raise LaunchError(
                f"run {run_id} has a record of format {stored['version']}, which is newer than this launch. Upgrade it."
            )
        return load(RunRecord, stored)
    except (OSError, ValueError, TypeError, KeyError):
        return None


def timestamp(moment: float) -> str:
    return time.strftime(f"%Y-%m-%dT%H:%M:%S.{int(moment % 1 * 1000):03}+00:00", time.gmtime(moment))
