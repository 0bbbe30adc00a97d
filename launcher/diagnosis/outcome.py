"""The records that the judge reads: a run, and what became of each of its processes."""

from __future__ import annotations

import signal
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from .kinds import Kind

if TYPE_CHECKING:
    from ..node.wire.progress import Trace
    from .cause import Cause
    from .stacks import Stack
    from .watchdog import Position

NO_RANK = -99  # the log does not say. A host that it does not name is ""


class Outcome:
    """`order` is when the controller heard of its end, or where the log has it: hosts' clocks are never compared."""

    __slots__ = (
        "cause",
        "cut_files",
        "cut_short",
        "host",
        "order",
        "pending_error",
        "position",
        "presumed",
        "raised",
        "rank",
        "returncode",
        "stack",
        "stopped",
        "trace",
        "writing",
    )  # fmt: skip

    def __init__(self, rank: int, host: str) -> None:
        self.rank, self.host = rank, host
        self.returncode: int | None = None
        self.cause: Cause | None = None
        self.order = 0
        self.raised = False
        self.stopped = False
        self.cut_short = False  # it was killed when its grace ran out
        self.presumed = False  # that this is its rank, or that this error was its end
        self.writing: Sequence[str] = ()  # the files that it had open when it was stopped
        self.cut_files: Sequence[str] = ()  # those that look like a checkpoint, and that it could not finish
        self.position: Position | None = None
        self.trace: Trace | None = None  # its latest collectives
        # Of a rank that was still alive after others had failed:
        self.stack: Stack | None = None
        self.pending_error: Cause | None = None  # an error that it had not yet died of

    @property
    def finished(self) -> bool:
        return self.returncode == 0 and not self.stopped and not self.cause

    @property
    def own_status(self) -> int | None:
        """Its exit status, unless that is our doing."""
        cut_short = self.raised and self.returncode in (-signal.SIGTERM, -signal.SIGKILL)
        return None if self.stopped or cut_short else self.returncode


class EndNotice(NamedTuple):
    """A scheduler's or a user's word that the run is over."""

    kind: Kind
    line: str
    signal: int | None = None
    host: str = ""
    rank: int = NO_RANK


class Run(NamedTuple):
    outcomes: Sequence[Outcome]
    stage: str = "train"
    is_live: bool = True  # else it is read from a log, which may lack ranks, and in which nothing is measured
    silence: float | None = None  # for how long no rank had printed, if that is what ended it
    ending: EndNotice | None = None
    earlier: Sequence[Outcome] = ()  # of earlier attempts, those that were stopped as they wrote
    has_the_file: Mapping[str, bool] = {}  # by host, for the one that the first culprit missed
    stalled: bool = False  # it was progress that `silence` lacked, and not output
