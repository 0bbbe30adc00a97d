"""Reading what torch's NCCL watchdog prints when a collective times out.

Its messages say how many collectives a rank has enqueued and completed, and some name the ranks that never arrived.
`absence.py` compares these between ranks to find the one that the others waited for.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

from .cause import Cause
from .errors import Error

_COUNTS = re.compile(r"(?i)last enqueued (?:NCCL )?work: (-?\d{1,12}), last completed (?:NCCL )?work: (-?\d{1,12})\b")
# Each group numbers its own collectives, so only the default group's counts are compared. The notice of another rank's
# time-out ("Received a dump signal") is always about that group.
_DEFAULT_GROUP = re.compile(r"\[PG (ID )?0 |default_pg|Received a dump signal")
_NAMED_ABSENT = re.compile(
    r"Ranks? (\d[\d, ]{0,999}) failed to pass monitoredBarrier|\[(\d[\d, ]{0,999})\] finished collective #\d+, but didn"
)


class Position(NamedTuple):
    """How far one rank had come in its collectives, by its watchdog's messages."""

    timed_out: bool = False
    enqueued: int | None = None  # in the default group
    completed: int | None = None

    @property
    def waits(self) -> bool:
        return self.timed_out or self.enqueued != self.completed


def position_in(errors: Iterable[Error]) -> Position:
    position = Position()
    for error in errors:
        line = error.chain[-1].message
        if "Watchdog caught collective operation timeout" in line:
            position = position._replace(timed_out=True)
        if (counts := _COUNTS.search(line)) and _DEFAULT_GROUP.search(line):
            position = position._replace(enqueued=int(counts[1]), completed=int(counts[2]))
    return position


def met_a_gpu_error(line: str) -> bool:
    return "watchdog thread terminated with exception: CUDA error" in line


def may_come_of_garbage(cause: Cause) -> bool:
    """Tell whether an error may only follow from a time-out, after which NCCL hands out garbage and fails its calls."""
    in_a_collective = any("distributed_c10d" in frame.file for frame in cause.frames[-4:])
    return in_a_collective or not cause.kind.never_caused_by_a_timeout


def named_as_absent(message: str) -> tuple[int, ...]:
    """Return the ranks that a time-out's message says never arrived."""
    named = _NAMED_ABSENT.search(message)
    return tuple(map(int, re.findall(r"\d{1,7}", named[1] or named[2]))) if named else ()
