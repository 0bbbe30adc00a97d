"""Keeps a placeholder for the next run of a batch job that has been requeued, that is, put back in the queue.

The run that ends announces the next one by writing its record, so that commands know the job while it waits. When the
job starts again, its launcher claims that record's id.
"""

from __future__ import annotations

import contextlib
import os
import shlex
import time

from ..errors import LaunchError
from ..node.errands.run_files import RECORD, run_path
from . import record as records
from . import store
from .record import RunRecord


def announce(earlier: RunRecord) -> None:
    """Write the record of the run that follows `earlier`, if there is to be one, and mark that run as unclaimed."""
    if run_id := earlier.next_run:
        reset_fields = {
            "run_id": run_id,
            "started": time.time(),
            "hosts": [],
            "size": 0,
            "commit": None,
            "next_run": None,
        }
        with contextlib.suppress(OSError):  # the job runs again all the same
            store.write_private(run_id, store.UNCLAIMED, b"")
            store.write_private(
                run_id, RECORD, records.encode(RunRecord(**{**vars(earlier), **reset_fields, "queued": True}))
            )


def claim(job_id: str, script: str) -> str | None:
    """Take the run id that was announced for this batch job and script, if there is one.

    If the job calls launch several times, the first call with that script gets it.
    """
    for run_id in store.times_of(store.UNCLAIMED, store.run_ids()):
        with contextlib.suppress(OSError, ValueError, LaunchError):
            record = records.read(run_id)
            fits = record and record.own_job_id == job_id and record.program == shlex.split(script)[:1]
            if fits and not os.path.exists(run_path(run_id, store.OVER)):
                os.unlink(run_path(run_id, store.UNCLAIMED))
                return run_id
    return None


def is_unclaimed(run_id: str) -> bool:
    return os.path.exists(run_path(run_id, store.UNCLAIMED))
