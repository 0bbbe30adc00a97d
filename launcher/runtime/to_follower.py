"""What passes between the launchers of a job without SSH, beside the messages to and from their agents.

The launcher on the first node is the controller, and those on the other nodes are its followers.
"""

from typing import cast

from ..node.wire import messages, to_agent
from ..node.wire.evidence import GroupMemory
from ..node.wire.frames import ProtocolError
from ..node.wire.records import Record, Word
from ..results import Finding, Result, Verdict


class RunIs(Record):
    """The id of the run that the follower has joined."""

    run_id: Word
    is_recorded: bool  # its folder has been made


class Say(Record):
    text: str
    warning: bool = False


class Found(Record):
    finding: Finding


class Restarting(Record):
    attempt: int
    verdict: Verdict


class Memory(Record):
    """How full the first node's memory is. If that node is lost next, this may explain why."""

    reading: GroupMemory


class Finish(Record):
    result: Result


News = RunIs | Say | Found | Restarting | Finish | Memory
Message = News | to_agent.Order


def decode(body: bytes) -> Message:
    return cast(Message, messages.decode(body, Message))


def pack_lines(prefix: bytes, lines: bytes) -> bytes:
    """Make the body of the frame in which a follower sends a rank's lines to the controller, for the run's log."""
    return prefix + b"\n" + lines


def unpack_lines(body: bytes) -> tuple[bytes, bytes]:
    prefix, _, lines = body.partition(b"\n")
    if not (prefix.startswith(b"[") and lines.endswith(b"\n")):
        raise ProtocolError("something other than a rank's lines")
    return prefix, lines
