"""Deciding whether a failed attempt gets another. This is part of the controller's state machine.

--max-restarts limits the restarts, within --restart-window if that is given. --max-repeats limits the attempts in a row
that fail in the same way and get no further. `lives/training.py` notes each failure here, and asks what follows.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from ..config.job import Job
from ..diagnosis import kinds
from ..diagnosis.cause import Cause
from ..node.wire.progress import RankProgress
from ..results import Verdict
from ..text.words import plural, show_duration

# An attempt that shows no progress may last this much longer than another, and still count as getting no further.
_SLACK_SECONDS, _SLACK_SHARE = 60.0, 0.1


class Failure(NamedTuple):
    """How an attempt failed, and how far it had got."""

    signature: tuple[object, ...]  # equal for attempts that failed in the same way
    reach: RankProgress | None  # the progress of the rank that got furthest, if any showed progress
    seconds: float  # how long the attempt lasted
    may_have_saved: bool

    def repeats(self, first: Failure) -> bool:
        """Tell whether this attempt failed in the same way as `first`, and surely got no further.

        An attempt may have resumed from a checkpoint, and so have got further in no more steps. If one may have been
        saved, the attempts are therefore compared only where the optimizer tells at which step this one began.
        """
        if self.signature != first.signature:
            return False
        knows_its_start = self.reach and self.reach.resumed_at is not None
        if not knows_its_start and (self.may_have_saved or (first.may_have_saved and (self.reach or not first.reach))):
            return False
        if not self.reach:
            return bool(first.reach) or self.seconds <= first.seconds * (1 + _SLACK_SHARE) + _SLACK_SECONDS
        before = first.reach or RankProgress(self.reach.rank, 0, self.reach.unit)
        later_start = (self.reach.resumed_at or 0) - (before.resumed_at or 0)
        # `gain` is how much further this attempt got. Progress is sampled, so a count may be short by `doubt`.
        gain, doubt = later_start + self.reach.count - before.count, max(self.reach.doubt, before.doubt)
        if 0 < later_start <= doubt:  # too close to tell
            return False
        return gain <= doubt and (gain >= -doubt or bool(self.reach.resumed_at))

    @property
    def how_far(self) -> str:
        if not self.reach:
            return "before any progress showed"
        about = "about " if self.reach.doubt else ""
        if self.reach.resumed_at:
            return f"after {about}step {self.reach.resumed_at + self.reach.count}"
        return f"after {about}{plural(self.reach.count, self.reach.unit)}"


def failure_of(
    verdict: Verdict, cause: Cause | None, reaches: Sequence[RankProgress], seconds: float, may_have_saved: bool
) -> Failure:
    """Sum up a failed attempt, so that it can be compared with others.

    The culprits' own progress counts, since the other ranks run on for a moment. Numbers in the error's message are
    ignored.
    """
    words = re.sub(r"0x[0-9a-f]+|\d+", "0", f"{cause.what} {cause.why}") if cause else ""
    hosts = verdict.hosts if kinds.named(verdict.kind).blames_host else []
    culprits = set(verdict.ranks)
    theirs = [each for each in reaches if each.rank in culprits] or reaches
    furthest = max(theirs, key=lambda each: (each.resumed_at or 0) + each.count, default=None)
    return Failure((verdict.kind, verdict.returncode, verdict.at, words, hosts), furthest, seconds, may_have_saved)


class Restarts:
    """A job's allowance of restarts, and the run of like failures that its latest attempts have had."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._times: list[float] = []  # the times of the restarts that count against --max-restarts
        self._alike: list[Failure] = []  # the latest failures, of which each repeats the first
        self._has_hinted = False

    def note(self, failure: Failure, now: float) -> None:
        self._times = [each for each in self._times if now - each < (self._job.restart_window or math.inf)]
        self._alike = [*self._alike, failure] if self._alike and failure.repeats(self._alike[0]) else [failure]

    def forget_failures(self) -> None:
        """End the run of like failures, since an attempt has ended without failing."""
        self._alike = []

    @property
    def may_restart(self) -> bool:
        return len(self._times) < self._job.max_restarts and len(self._alike) < (self._job.max_repeats or math.inf)

    @property
    def reasons_to_stop(self) -> list[str]:
        """Lines for the verdict on why there is no restart. It is empty if --max-restarts alone has run out."""
        job = self._job
        if len(self._times) < job.max_restarts:
            return (
                [] if self.may_restart else [f"{self._repetition('got')}, so --max-repeats allows no further restart"]
            )
        if job.restart_window and job.max_restarts:
            return [f"{plural(job.max_restarts, 'restart')}{self._window} is all that --max-restarts allows"]
        return []

    def spend(self, now: float) -> str:
        """Count a restart, and return the line that announces it."""
        self._times.append(now)
        return f"restarting ({len(self._times)} of {self._job.max_restarts}{self._window})"

    def hint(self) -> str:
        """Return advice to use --max-repeats the first time that a failure repeats, and otherwise ""."""
        if len(self._alike) < 2 or self._job.max_repeats or self._has_hinted:
            return ""
        self._has_hinted = True
        return f"{self._repetition('seem to have got')}, so restarts may not help. --max-repeats 2 would end such a job"

    @property
    def _window(self) -> str:
        return f" within {show_duration(self._job.restart_window)}" if self._job.restart_window else ""

    def _repetition(self, verb: str) -> str:
        return f"{len(self._alike)} attempts in a row failed alike and {verb} no further, {self._alike[-1].how_far}"
