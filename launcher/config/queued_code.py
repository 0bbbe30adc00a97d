"""Notices when a batch job's code was edited while the job waited in the queue, so that the user can be warned.

A batch job runs its code as it is when the job starts, which may be days after it was submitted. So digests of the
files are taken at submission, travel in the job's environment, and are compared at its start.
"""

from __future__ import annotations

import contextlib
import json
import os

from ..node.code import training
from ..node.system.private_dir import NodeError
from .job import Job

_VARIABLE = "LAUNCH_QUEUED_CODE"
_MAX_VALUE_BYTES = 100_000  # Linux takes 128 KiB in one variable


def remember(job: Job) -> dict[str, str]:
    """Return the variable that carries the digests to the batch job. It is empty if they are unknown or too long."""
    text = ""
    if job.syncs or os.path.realpath(job.cwd) == os.getcwd():
        with contextlib.suppress(OSError, NodeError):
            paths = training.files_of(job.mode, job.title, list(job.args), job.interpreter, dict(os.environ))
            if isinstance(job.prepare, tuple):
                paths += training.files_of(
                    "program", job.prepare[0], [*job.prepare[1:]], job.interpreter, {**os.environ}
                )
            text = json.dumps([job.title, training.digests(paths)])
    return {_VARIABLE: text if len(text) < _MAX_VALUE_BYTES else ""}


def edited(job: Job) -> str:
    """In the batch job, name the files that have changed since it was submitted. Return "" if none is known to have."""
    with contextlib.suppress(ValueError):
        title, digests = json.loads(os.environ.get(_VARIABLE, ""))
        if title == job.title:
            return training.edited_since(digests)
    return ""
