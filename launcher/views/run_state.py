"""The states of a run, as a command in another terminal sees them, and how each is told from the signs that it leaves.

    queued ----> running ----> succeeded, failed        it has written its report
       |          |   ^
       |          |   '-----> unreachable               its host does not answer, and it may be in any state
       |          v
       '-----> unfinished                               it has ended without a report, as when it was killed

No process writes a run's state down, since the one that knows may be killed at any moment. `state_of` makes every
decision about it, and does no I/O itself: `signs.py` looks at the disk, the hosts and the scheduler.
"""

from __future__ import annotations

from typing import Literal, Protocol

from ..archive.record import RunRecord

RunState = Literal["queued", "running", "succeeded", "failed", "unfinished", "unreachable"]
MAY_GO_ON: tuple[RunState, ...] = ("queued", "running", "unreachable")


class Signs(Protocol):
    """What can be found out about one run. Each is asked for only if the cheaper ones before it leave a doubt."""

    def ending_in_the_report(self) -> RunState | None:
        """Return the state that the run's report shows, or None without one. A damaged report means "unfinished"."""

    def is_noted_as_over(self) -> bool:
        """Tell whether an earlier command has found that it ended without a report."""

    def record(self) -> RunRecord | None: ...

    def answers_here(self) -> bool:
        """Tell whether its launcher has a socket on this machine, and is alive."""

    def holds_its_folder(self) -> bool | None:
        """Tell whether a process has the lock on the run's folder. None: the file system cannot say."""

    def lead_is_alive(self) -> bool | None:
        """Log in to the lead of a detached job, and bring its report home if it has one. None: no answer."""

    def place_in_the_queue(self) -> Literal["waiting", "running", "over"] | None:
        """Ask its batch system. None: it has none, or there is no answer."""

    def awaits_its_next_start(self) -> bool:
        """Tell whether it is the next run of a requeued job, and no launcher has taken it up."""

    def was_started_here(self) -> bool: ...

    def has_a_heartbeat(self) -> bool:
        """Tell whether its folder was touched lately, which shows across machines that share it."""


def state_of(signs: Signs) -> RunState:
    """Decide a run's state.

    The report is looked for again after the signs of life, so that a run which ends in between is not taken for
    unfinished.
    """
    has_ended = signs.ending_in_the_report() or signs.is_noted_as_over()
    without_a_report = "unfinished" if has_ended else _by_signs_of_life(signs)
    return signs.ending_in_the_report() or without_a_report


def _by_signs_of_life(signs: Signs) -> RunState:
    record, is_held = signs.record(), signs.holds_its_folder()
    if signs.answers_here():
        return "running"
    if not record:
        return "unfinished"
    if record.lead:
        is_alive = signs.lead_is_alive()
        return "unreachable" if is_alive is None else "running" if is_alive else "unfinished"
    if is_held:
        return "running"
    if record.queued:
        place = signs.place_in_the_queue()
        has_begun = place == "running" and not signs.awaits_its_next_start()
        return "unfinished" if place == "over" else "running" if has_begun else "queued"
    if is_held is False and signs.was_started_here():
        return "unfinished"
    if signs.place_in_the_queue() in ("waiting", "over"):  # if it waits, that is for its next run
        return "unfinished"
    return "running" if signs.has_a_heartbeat() else "unfinished"
