"""Keeping the dumps of the last job, out of a folder that earlier jobs have written to as well.

torch names a dump by its rank alone. So a rank that wrote none this time, or that only a larger job had, leaves an old
one in its place.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...node.wire.progress import Group
from .dump import Dump, Settled

_CLOCKS_SECONDS = 10.0  # by which hosts' clocks may differ
_SAME_JOB_SECONDS = 600.0  # a job's dumps are written within seconds, but hosts' clocks differ, and copying takes time


def of_the_last_job(dumps: Sequence[Dump]) -> list[Dump]:
    """Return one dump for each rank that has any. Those of several hosts may be in several folders."""
    by_prefix: dict[str, list[Dump]] = {}
    for dump in sorted(dumps, key=lambda each: (each.last_call_at, each.written_at), reverse=True):
        by_prefix.setdefault(dump.prefix, []).append(dump)
    newest = next(iter(by_prefix.values()))[0]
    kept: dict[int, Dump] = {}
    for alike in by_prefix.values():
        if not any(dump.rank in kept for dump in alike):
            kept |= {dump.rank: dump for dump in alike if not _is_from_an_earlier_job(dump, newest)}
    return _that_fit_together([kept[rank] for rank in sorted(kept)])


def _that_fit_together(dumps: list[Dump]) -> list[Dump]:
    """Leave out the dumps of a job that ran only minutes before, by collectives that need every rank.

    No rank of one job can have completed such a collective before another began it, or if another never did.
    """
    latest: dict[str, tuple[Settled, Dump]] = {}  # in each group, the one that was begun last
    for dump in dumps:
        for key, settled in dump.settled.items():
            if key not in latest or settled.begun_at > latest[key][0].begun_at:
                latest[key] = settled, dump

    def fits(dump: Dump, group: Group) -> bool:
        if group.name not in latest:
            return True
        (theirs, other), own = latest[group.name], dump.settled.get(group.name)
        if 0 <= group.reached < theirs.number:
            return dump.last_call_at >= other.last_call_at
        return not (own and own.number >= theirs.number and own.completed_at < theirs.begun_at - _CLOCKS_SECONDS)

    return [dump for dump in dumps if all(fits(dump, group) for group in dump.trace.groups)]


def _is_from_an_earlier_job(dump: Dump, newest: Dump) -> bool:
    if dump.world and newest.world and dump.world != newest.world:
        return True
    if dump.due_at is not None:  # its time-out would have ended the job
        return dump.due_at < newest.last_call_at - _SAME_JOB_SECONDS
    is_old = dump.last_call_at < newest.last_call_at - _SAME_JOB_SECONDS
    return is_old and dump.written_at < newest.written_at - _SAME_JOB_SECONDS
