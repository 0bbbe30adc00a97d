"""Removing the oldest logs once all together are too large. Records and reports are small, and stay."""

from __future__ import annotations

import contextlib
import os
import time

from ..node.errands.run_files import PRUNED, log_sizes, run_path, state_dir
from ..node.system import folder_use
from . import store

LOGS_KEPT = 4 << 30  # or a quarter of what would be free without them
_BETWEEN_ROUNDS, _WORTH_A_ROUND = 3600.0, 16 << 20
_SURELY_OVER = 86400.0  # a run without a report, whose folder has not been touched for this long


def _stamp() -> str:
    return os.path.join(state_dir(), "pruned")


def note_a_log(size: int) -> None:
    """After a large one, the next job need not wait for the hour."""
    if size > _WORTH_A_ROUND:
        with contextlib.suppress(OSError):
            os.unlink(_stamp())


def prune_if_due() -> None:
    """It looks into every run's folder, so once an hour is enough."""
    with contextlib.suppress(OSError):
        if not os.path.exists(_stamp()) or abs(time.time() - os.path.getmtime(_stamp())) > _BETWEEN_ROUNDS:
            prune()
            with open(_stamp(), "w"):
                pass


def prune() -> None:
    """The newest log stays, whatever its size."""
    logs = [(ended, run_id, log_sizes(run_id)) for run_id in store.run_ids() if (ended := _ended_at(run_id))]
    total, space = sum(sum(sizes.values()) for _, _, sizes in logs), os.statvfs(state_dir())
    room = min(LOGS_KEPT, (space.f_bavail * space.f_frsize + total) // 4 if space.f_blocks else LOGS_KEPT)
    for _, run_id, sizes in sorted(logs, key=lambda each: each[0])[:-1]:
        if total <= room:
            break
        if size := sum(sizes.values()):
            total -= size
            for name in (*sizes, store.RESERVE):
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(run_path(run_id, name))
            store.write_private(run_id, PRUNED, b"")


def _ended_at(run_id: str) -> float | None:
    with contextlib.suppress(OSError):
        return os.path.getmtime(store.report_path(run_id))
    with contextlib.suppress(OSError):
        touched = os.path.getmtime(run_path(run_id))
        return touched if touched < time.time() - _SURELY_OVER and not folder_use.is_held(run_path(run_id)) else None
    return None
