"""Accounts for a job's time and counts its steps, over all its attempts. It runs in the controller.

The totals become `progress` in the report, and the bookings become the timeline in the run's series.
"""

from __future__ import annotations

import copy
import dataclasses

from ..archive.series import Span
from ..results import Progress, SlowRank
from .pace import Pace

_ACCOUNTS = "startup", "prepare", "training", "stalls", "restarts"
# The account of each part of the time that has one of its own. The rest is start-up or, later on, restarts.
_ACCOUNT_OF = {"prepare": "prepare", "training": "training", "running": "training", "stalls": "stalls"}
_MOST_SPANS = 1000  # beyond that, those in the middle are dropped


class TimeAccounts:
    """Books each second of a job to one *part*, as a `Span` names them, and so to one account.

    Times are seconds since the job began. Each booking covers the time from the previous one up to its own.
    """

    def __init__(self) -> None:
        self.spans: list[Span] = []
        self._seconds = dict.fromkeys(_ACCOUNTS, 0.0)
        self._first_start: dict[str, float] = {}  # the seconds before the first attempt has trained, by part
        self._booked_until, self._attempt = 0.0, 0
        # The rate of steps is `_intervals`, the gaps between two steps, over `_stepping`, the seconds that those took.
        self._steps = self._intervals = 0
        self._stepping = 0.0
        self._slow: dict[int, SlowRank] | None = None  # by rank. It is None until an attempt has shown progress

    def book_stage(self, stage: str, until: float) -> None:
        self._book("prepare" if stage == "prepare" else "connecting", until)

    def book_attempt(self, pace: Pace, began: float, ended: float) -> None:
        """Book an attempt that has ended, and add its steps and its slow ranks.

        Training counts from the attempt's first step, or without one from its first progress. Where none showed, it
        counts from the start of its ranks.
        """
        self._book("connecting", began)
        if pace.first_at is None:
            self._book("running", ended)
        else:
            self._book_progress(pace, min(pace.first_step_at or pace.first_at, ended), ended)
            self._slow = {**(self._slow or {}), **pace.ever_slow}
        self._steps += pace.steps()[0]
        self._intervals, self._stepping = self.stepping(pace)
        self._attempt += 1

    def as_if_ended(self, pace: Pace | None, stage: str, began: float, now: float) -> TimeAccounts:
        """Return a copy in which the stage under way is booked too. `pace` is that of an attempt which is running."""
        accounts = copy.copy(self)
        accounts.spans, accounts._seconds = list(self.spans), dict(self._seconds)
        accounts._first_start = dict(self._first_start)
        if pace:
            accounts.book_attempt(pace, began, now)
        else:
            accounts.book_stage(stage, now)
        return accounts

    def stepping(self, pace: Pace | None) -> tuple[int, float]:
        """Return the gaps between two steps so far, and their seconds, with those of an attempt not yet booked."""
        steps, seconds = pace.steps() if pace else (0, 0)
        return self._intervals + max(steps - 1, 0), self._stepping + seconds

    def progress(self) -> Progress:
        first = {part: round(seconds, 2) for part, seconds in self._first_start.items()}
        progress = Progress(
            steps=self._steps or None,
            steps_per_second=float(f"{self._intervals / self._stepping:.4g}") if self._stepping > 0 else None,
            slow=None if self._slow is None else [self._slow[rank] for rank in sorted(self._slow)],
            seconds={name: round(seconds, 2) for name, seconds in self._seconds.items()},
        )
        startup = {"connecting": first.get("connecting", 0), "prepare": first.get("prepare", 0)}
        return dataclasses.replace(progress, startup=startup | {part: first.get(part) for part in ("imports", "setup")})

    def _book_progress(self, pace: Pace, trains_at: float, ended: float) -> None:
        if pace.set_up is not None:
            self._book("imports", trains_at - pace.set_up)
        set_up = "starting" if pace.set_up is None else "setup"
        for began, over in [*pace.stalls, (pace.moved_at if pace.is_stalled else ended, ended)]:
            self._book(set_up, min(began, trains_at))
            self._book("training", min(began, ended))
            self._book("stalls", min(over, ended))

    def _book(self, part: str, until: float) -> None:
        began, seconds = self._booked_until, max(until - self._booked_until, 0)
        self._booked_until += seconds
        self._seconds[_ACCOUNT_OF.get(part, "restarts" if self._attempt else "startup")] += seconds
        if not self._attempt:
            self._first_start[part] = self._first_start.get(part, 0) + seconds
        if seconds:
            if self.spans and (self.spans[-1].part, self.spans[-1].attempt) == (part, self._attempt):
                began = self.spans.pop().began
            self.spans.append(Span(part, self._attempt, round(began, 2), round(until, 2)))
            del self.spans[_MOST_SPANS // 2 : -_MOST_SPANS // 2]
