"""What `on_event` is called with, in the order in which it happened."""

from __future__ import annotations

from typing import NamedTuple

from .results import Result, Verdict

__all__ = ["AttemptFailed", "Event", "Finished", "Notice", "Output", "RankExited", "StageStarted"]


class StageStarted(NamedTuple):
    """`stage` is "connect", "check", "prepare" or "train". Attempts count from 0."""

    stage: str
    attempt: int
    hosts: list[str]


class Notice(NamedTuple):
    """A line of the launcher's own."""

    text: str
    warning: bool = False


class Output(NamedTuple):
    """One line, without its newline. `stream` is "stdout" or "stderr"; `rank` is None outside the ranks."""

    host: str
    rank: int | None
    stream: str
    line: str


class RankExited(NamedTuple):
    host: str
    rank: int
    returncode: int


class AttemptFailed(NamedTuple):
    """An attempt failed, and another follows."""

    attempt: int
    verdict: Verdict


class Finished(NamedTuple):
    """The last event."""

    result: Result


Event = StageStarted | Notice | Output | RankExited | AttemptFailed | Finished
