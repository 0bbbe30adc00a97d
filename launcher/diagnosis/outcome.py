"""What became of one process."""

from __future__ import annotations

import signal
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .cause import Cause


class Outcome:
    """`order` is when the controller heard of its end: hosts' clocks are never compared."""

    __slots__ = ("cause", "cut_short", "host", "order", "raised", "rank", "returncode", "stopped")

    def __init__(self, rank: int, host: str) -> None:
        self.rank, self.host = rank, host
        self.returncode: int | None = None
        self.cause: Cause | None = None
        self.order = 0
        self.raised = False
        self.stopped = False
        self.cut_short = False  # it was killed when its grace ran out

    @property
    def finished(self) -> bool:
        return self.returncode == 0 and not self.stopped and not self.cause

    @property
    def own_status(self) -> int | None:
        """Its exit status, unless that is our doing."""
        cut_short = self.raised and self.returncode in (-signal.SIGTERM, -signal.SIGKILL)
        return None if self.stopped or cut_short else self.returncode
