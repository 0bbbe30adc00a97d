"""The events of a running job. The library passes them to a caller's `on_event`, in the order they happened."""

from __future__ import annotations

from typing import NamedTuple

from .results import Finding, Result, Verdict

__all__ = ["AttemptFailed", "Event", "Finished", "Found", "Notice", "Output", "RankExited", "StageStarted"]


class StageStarted(NamedTuple):
    """The job has entered a stage: "connect", "check", "prepare" or "train". Attempts count from 0."""

    stage: str
    attempt: int
    hosts: list[str]


class Notice(NamedTuple):
    """A message from the launcher itself, as opposed to the job's output."""

    text: str
    warning: bool = False


class Output(NamedTuple):
    """One line of the job's output, without its newline.

    `stream` is "stdout" or "stderr". `rank` is None for a process that is no rank, such as that of --prepare.
    """

    host: str
    rank: int | None
    stream: str
    line: str


class RankExited(NamedTuple):
    host: str
    rank: int
    returncode: int


class Found(NamedTuple):
    """launch has found something wrong with the job, which goes on. A `Notice` with its summary comes just before."""

    finding: Finding


class AttemptFailed(NamedTuple):
    """An attempt failed, and another follows."""

    attempt: int
    verdict: Verdict


class Finished(NamedTuple):
    """The last event."""

    result: Result


Event = StageStarted | Notice | Output | RankExited | Found | AttemptFailed | Finished
