"""Timing the ranks that are making a process group, before there is any progress that could stall.

With `device_id=`, NCCL connects the ranks inside `init_process_group`, where no watchdog runs and no collective is
counted. So the agent tells the controller how long its ranks have been there.
"""

from __future__ import annotations

from ..wire.from_agent import Joining
from ..wire.progress import Sample


class JoiningClock:
    """The clock for the ranks of one node in one attempt."""

    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self._inside_since: dict[int, float] = {}  # by rank
        self._connecting_since: dict[int, float] = {}
        self._has_reported = False

    def note(self, rank: int, sample: Sample, now: float) -> None:
        for since, applies in (
            (self._inside_since, sample.joining),
            (self._connecting_since, sample.joining == "connecting"),
        ):
            if applies:
                since.setdefault(rank, now)
            else:
                since.pop(rank, None)

    def report(self, now: float) -> Joining | None:
        """Return the message for this heartbeat. After the ranks have come out, one last message says so."""
        had_reported, self._has_reported = self._has_reported, bool(self._inside_since)
        if not (had_reported or self._inside_since):
            return None
        all_connect = len(self._connecting_since) == self._ranks
        return Joining(
            longest=now - min(self._inside_since.values(), default=now),
            all_connecting=now - max(self._connecting_since.values()) if all_connect else 0,
        )
