"""What the launching machine and the lead say to each other, in this order. It all travels over SSH."""

from __future__ import annotations

from typing import NamedTuple

from ...archive.record import RunRecord
from ...config.job import Job
from ...config.plan import Plan
from ...node.wire.facts import Facts
from ...node.wire.records import Record
from ...results import HostChange


class Awake(Record):
    """The lead has taken over the login."""


class Brief(NamedTuple):
    """All that the lead needs to know of the job.

    It is pickled, and sent in PAYLOAD frames. That is safe, since both ends run the same code, and the login could run
    anything anyway.
    """

    job: Job
    plan: Plan
    record: RunRecord
    facts: list[Facts]
    token: str
    key_and_certificate: str
    changes: list[HostChange]


class Listening(Record):
    port: int


class Go(Record):
    """Every agent has left its login. Until this comes, the lead and the agents end when the launcher does.

    The run's log so far comes just before it, in PAYLOAD frames.
    """


class Running(Record):
    """Commands can reach the job."""

    warnings: list[str]  # the warnings that the lead has given so far
