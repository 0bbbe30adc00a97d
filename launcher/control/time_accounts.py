"""Accounts for a job's time and counts its steps, over all its attempts. It runs in the controller.

The totals become `progress` in the report, and the end of the line that a finished job prints.
"""

from __future__ import annotations

from ..results import Progress, SlowRank
from ..text.words import plural, show_duration, show_rate
from .pace import Pace

# The accounts: each one's key in the report, and its name in the job's last line.
_LABELS = {
    "startup": "start-up",
    "prepare": "prepare",
    "training": "training",
    "stalls": "stalls",
    "restarts": "restarts",
}


class TimeAccounts:
    """Books each second of a job to one account: start-up, preprocessing, training, stalls or restarts.

    Times are seconds since the job began. Each booking covers the time from the previous one up to its own.
    """

    def __init__(self) -> None:
        self._seconds = dict.fromkeys(_LABELS, 0.0)
        self._booked_until = 0.0
        self._overhead_account = "startup"  # for the time before an attempt trains
        # The rate of steps is `_intervals`, the gaps between two steps, over `_stepping`, the seconds that those took.
        self._steps = self._intervals = 0
        self._stepping = 0.0
        self._slow: dict[int, SlowRank] | None = None  # by rank. It is None until an attempt has shown progress

    def book_stage(self, stage: str, until: float) -> None:
        self._book("prepare" if stage == "prepare" else self._overhead_account, until)

    def book_attempt(self, pace: Pace, began: float, ended: float) -> None:
        """Book an attempt that has ended, and add its steps and its slow ranks.

        Training counts from the attempt's first progress or, where none showed, from the start of its ranks.
        """
        self._book(self._overhead_account, began if pace.first_at is None else min(pace.first_at, ended))
        stalls = pace.stalled_for + (ended - pace.moved_at if pace.is_stalled else 0)
        self._book("stalls", min(self._booked_until + stalls, ended))
        self._book("training", ended)
        self._overhead_account = "restarts"
        steps, stepping = pace.steps()
        self._steps += steps
        self._intervals += max(steps - 1, 0)
        self._stepping += stepping
        if pace.first_at is not None:
            self._slow = {**(self._slow or {}), **pace.ever_slow}

    def _book(self, what: str, until: float) -> None:
        self._seconds[what] += max(until - self._booked_until, 0)
        self._booked_until = max(until, self._booked_until)

    def progress(self) -> Progress:
        return Progress(
            steps=self._steps or None,
            steps_per_second=float(f"{self._intervals / self._stepping:.4g}") if self._stepping > 0 else None,
            slow=None if self._slow is None else [self._slow[rank] for rank in sorted(self._slow)],
            seconds={name: round(seconds, 2) for name, seconds in self._seconds.items()},
        )

    def summary(self) -> str:
        """Return what a finished job's last line adds, if it took steps."""
        progress = self.progress()
        if not progress.steps:
            return ""
        rate = f" at {show_rate(progress.steps_per_second)}" if progress.steps_per_second else ""
        spent = (f"{_LABELS[name]} {show_duration(each)}" for name, each in self._seconds.items() if each >= 0.05)
        return f": {plural(progress.steps, 'step')}{rate}; {', '.join(spent)}"
