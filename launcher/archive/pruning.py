"""Removes the logs and the frozen code of the oldest runs, once all of those together are too large.

Records and reports are small, and stay.
"""

from __future__ import annotations

import contextlib
import os
import time

from ..errors import LaunchError
from ..node.errands.run_files import PRUNED, log_sizes, run_path, state_dir
from ..node.system import folder_use
from . import copies, store
from . import record as records

# The bytes that all logs together may take. The limit is lower if a quarter of the space without logs is less.
LOGS_KEPT = 4 << 30
_PRUNE_PERIOD, _LARGE_LOG_BYTES = 3600.0, 16 << 20
_ABANDONED_SECONDS = 86400.0  # a run without a report has ended if its folder is untouched for this long
_LONGEST_WAIT = 60 * 86400.0  # for which a batch job's code is kept in any case, if the job may start once more


def _stamp_path() -> str:
    """Return the path of the file whose time says when logs were last pruned."""
    return os.path.join(state_dir(), "pruned")


def note_a_log(size: int) -> None:
    """Take note of a finished log's size. After a large log, the next job prunes even within the hour."""
    if size > _LARGE_LOG_BYTES:
        with contextlib.suppress(OSError):
            os.unlink(_stamp_path())


def prune_if_due() -> None:
    """Prune at most once an hour, since pruning has to look into every run's folder."""
    with contextlib.suppress(OSError):
        if not os.path.exists(_stamp_path()) or abs(time.time() - os.path.getmtime(_stamp_path())) > _PRUNE_PERIOD:
            prune()
            with open(_stamp_path(), "w"):
                pass


def prune() -> None:
    """Remove the logs of runs that have ended, oldest first, until the rest fit. The newest stays, however large."""
    logs = [(ended, run_id, log_sizes(run_id)) for run_id in store.run_ids() if (ended := _ended_at(run_id))]
    code = {run_id: copies.size_of(copies.folder_of(run_id)) for _, run_id, _ in logs}
    total, space = sum(sum(sizes.values()) for _, _, sizes in logs) + sum(code.values()), os.statvfs(state_dir())
    room = min(LOGS_KEPT, (space.f_bavail * space.f_frsize + total) // 4 if space.f_blocks else LOGS_KEPT)
    for ended, run_id, sizes in sorted(logs, key=lambda each: each[0])[:-1]:
        if total <= room:
            break
        if code[run_id] and not (ended > time.time() - _LONGEST_WAIT and _may_start_again(run_id)):
            total -= code[run_id]
            copies.remove(copies.folder_of(run_id))
        if size := sum(sizes.values()):
            total -= size
            for name in (*sizes, store.RESERVE):
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(run_path(run_id, name))
            store.write_private(run_id, PRUNED, b"")


def _may_start_again(run_id: str) -> bool:
    """Tell whether a run's batch job may be in the queue: as submitted, requeued, or as an array's other tasks."""
    try:
        record = records.read(run_id)
    except LaunchError:
        return True
    if not (record and record.job_id):
        return False
    return bool(record.task_id or record.next_run) or not os.path.exists(store.report_path(run_id))


def _ended_at(run_id: str) -> float | None:
    """Return when a run ended, or None if it may still be going on."""
    with contextlib.suppress(OSError):
        return os.path.getmtime(store.report_path(run_id))
    with contextlib.suppress(OSError):
        touched = os.path.getmtime(run_path(run_id))
        return (
            touched if touched < time.time() - _ABANDONED_SECONDS and not folder_use.is_held(run_path(run_id)) else None
        )
    return None
