"""Finding the frozen copy that a job is bound to from an earlier command, and what other runs have written since.

That is the case for a job that has waited in a queue, one that is requeued, and a `launch rerun`. All here may block.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from ..archive import copies, requeued, store
from ..archive import record as records
from ..archive.copies import StoredCopy
from ..archive.record import RunRecord
from ..archive.recorder import HEARTBEAT
from ..config.job import Job
from ..errors import LaunchError
from ..node.errands.run_files import REPORT
from ..node.freeze import naming
from ..node.system import mounts
from ..node.system.paths import is_below
from ..node.wire.frozen import ANY_JSON, LIKELY_SETTINGS, Span, Writes

QUEUED_CODE = "LAUNCH_QUEUED_CODE"  # holds the folder of the copy that was taken when the job was submitted
_MOST_RUNS = 1000


def named_copy(job: Job) -> str:
    """Return the folder of the copy that a job was given, or ""."""
    return job.code_from or os.environ.get(QUEUED_CODE, "")


def copy_before_the_requeue(record: RunRecord) -> str:
    """Return the folder of the copy with which a batch job first ran the same script, or ""."""
    folders = [copies.folder_of(each.run_id) for each in requeued.other_runs(record) if each.requeues < record.requeues]
    return next(filter(copies.exists, reversed(folders)), "")


def commit_of(copy: StoredCopy) -> str | None:
    """Return the commit that was checked out when a copy was taken."""
    owner = os.path.basename(os.path.dirname(copy.folder))
    return copy.index.origin.commit or next((record.commit for record in _records([owner])), None)


def _records(run_ids: list[str]) -> Iterator[RunRecord]:
    for run_id in run_ids:
        with contextlib.suppress(LaunchError):
            if record := records.read(run_id):
                yield record


def writes_since(copy: StoredCopy, own: RunRecord, is_a_rerun: bool) -> Iterator[Writes]:
    """Yield what runs may have written in the project since a copy was taken: the copy's own runs, and any others.

    To a rerun, its original is one of the others.
    """
    for writes in copies.read_writes(copy.folder).values():
        yield Writes([] if is_a_rerun else writes.paths, writes.spans)
    # A run touches its folder while it lives, and its report is the last that it writes.
    alive_at = {run_id: at + HEARTBEAT for run_id, at in store.times_of("", store.run_ids()).items()}
    recent = sorted(
        (run_id for run_id, at in alive_at.items() if at > copy.index.origin.taken), key=alive_at.__getitem__
    )
    ended_at = alive_at | store.times_of(REPORT, recent)
    for record in _records(recent[-_MOST_RUNS:]):
        is_nearby = is_below(own.cwd, record.cwd) or is_below(record.cwd, own.cwd)
        if record.run_id == own.run_id or record.queued or ended_at[record.run_id] < copy.index.origin.taken:
            continue
        seen = copies.read_writes(copies.folder_of(record.run_id)).get(record.run_id)
        # Another job's helpers are not taken to have written this one's code, or what surely are its settings.
        spans = [Span(each.began, each.ended, max(each.reach, LIKELY_SETTINGS)) for each in seen.spans] if seen else []
        spans.append(Span(record.started, ended_at[record.run_id], ANY_JSON if seen else LIKELY_SETTINGS))
        paths = (path for path in (seen.paths if seen else []) if _is_its_output(path, copy, spans[-1]))
        yield Writes(list(paths), spans if is_nearby else [])


def _is_its_output(path: str, copy: StoredCopy, lifetime: Span) -> bool:
    """Tell whether a file that another run has written is to be read as it now is.

    It is not if it has been edited since, or is plainly settings, which many scripts save back as they have read them.
    """
    if path not in copy.listing.files:
        return True
    if naming.is_called_settings(path):
        return False
    try:
        found = os.stat(path)
    except OSError:
        return True
    skew = mounts.SKEW if found.st_dev in mounts.network_devices() else mounts.TICK
    return lifetime.began - skew <= found.st_ctime <= lifetime.ended + skew
