"""Keeps a placeholder for the next run of a batch job that has been requeued, that is, put back in the queue.

The run that ends announces the next one by writing its record, so that commands know the job while it waits. When the
job starts again, its launcher claims that record's id, and looks up what its earlier runs have left.
"""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import time

from ..errors import LaunchError
from ..node.errands.run_files import RECORD, run_path
from . import record as records
from . import store
from .record import RunRecord, Trail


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
            "trail": None,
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


def other_runs(record: RunRecord) -> list[RunRecord]:
    """List the records of the other runs that a batch job has made of this one's script, the latest last."""
    found = []
    for run_id in store.holding(RECORD, json.dumps(record.own_job_id).encode()):
        with contextlib.suppress(LaunchError):
            other = records.read(run_id) if run_id != record.run_id else None
            if other and (other.own_job_id, other.program, other.cwd) == (
                record.own_job_id,
                record.program,
                record.cwd,
            ):
                found.append(other)
    return sorted(found, key=lambda each: each.started)


def trail_before(record: RunRecord) -> Trail | None:
    """Return the trail that a requeued job's training has left, unless this run is a later stage of that job."""
    alike = [each for each in other_runs(record) if each.script == record.script] if record.requeues else []
    return alike[-1].trail if alike and alike[-1].requeues < record.requeues else None


def is_unclaimed(run_id: str) -> bool:
    return os.path.exists(run_path(run_id, store.UNCLAIMED))
