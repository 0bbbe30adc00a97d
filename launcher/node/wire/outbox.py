"""The way out of an agent: all that it sends to the controller, with flow control on the ranks' output.

The controller grants credit, a number of bytes of output that may be sent. When the credit is used up, the agent stops
reading its ranks' pipes until more is granted. Messages need no credit. If the user's terminal or pipe is slow, the
ranks' writes thus block, but a heartbeat or the answer to a stop is never held up.
"""

from __future__ import annotations

import time
from typing import Callable

from . import from_agent
from .channel import Channel
from .evidence import GroupMemory, Surroundings
from .loop import Loop

_MOST_UNREAD_BYTES = 16 << 20  # how far output may exceed its credit after `stop_holding_up`


class Outbox:
    """An agent's sender of messages and output. Only `post` and `note` may be called off the loop's thread."""

    def __init__(self, loop: Loop, channel: Channel) -> None:
        self.loop = loop
        self.surroundings: Surroundings | None = None  # sent with the evidence of each failure
        self._channel = channel
        self.before_sending: Callable[[from_agent.Message], object] = lambda _: None  # it may send another first
        self._credit = 0  # bytes. It is negative if more was sent than granted
        self._ignores_credit = False  # set by `stop_holding_up`
        self._last_activity_at = loop.now  # the ranks count as quiet from this time on
        self._waiting_for_credit: list[Callable[[], object]] = []  # the callbacks given to `when_room`

    def switch_to(self, channel: Channel, credit: int) -> None:
        """Send through another channel from here on, as when a detached job's controller takes over."""
        self._channel, self._credit = channel, 0
        self.grant(credit)

    def send(self, message: from_agent.Message) -> None:
        self.before_sending(message)
        self._channel.send(message)

    def post(self, message: from_agent.Message) -> None:
        """Send a message from any thread."""
        self.loop.post(lambda: self.send(message))

    def note(self, text: str, warning: bool = False) -> None:
        """Have a line shown to the user. Safe in any thread."""
        self.post(from_agent.Note(text, warning))

    def output(self, kind: int, rank: int, data: bytes, is_news: bool = True) -> None:
        """Send a piece of a process's output, and use up credit for it.

        `is_news` says that the output shows the process to be active. It is False for a display that is only redrawn.
        """
        if self._ignores_credit and self._credit < -_MOST_UNREAD_BYTES and self._channel.backed_up:
            return
        self._credit -= len(data)
        if is_news:
            self.note_activity()
        self._channel.send_frame(kind, rank, data)

    def note_activity(self) -> None:
        """Record that the ranks are active, so that their quiet time starts again from zero."""
        self._last_activity_at = self.loop.now

    @property
    def is_starved(self) -> bool:
        """Tell whether some output is waiting for credit."""
        return bool(self._waiting_for_credit)

    @property
    def is_backed_up(self) -> bool:
        """Tell whether the connection itself has bytes queued that it could not write yet."""
        return self._channel.backed_up

    @property
    def room(self) -> int:
        """Return how many bytes of output may be read and sent at this moment, which is at most 256 KiB.

        Credit is ignored once the channel is closed, since no more can be granted.
        """
        return 1 << 18 if self._channel.closed or self._ignores_credit else min(self._credit, 1 << 18)

    def stop_holding_up(self) -> None:
        """Let output through without credit from here on, since a rank that is to exit must not block in a write.

        It may be that nobody reads the output. So it is dropped while it exceeds the credit by `_MOST_UNREAD_BYTES` and
        the connection is backed up.
        """
        self._ignores_credit = True
        self.grant(0)

    def when_room(self, callback: Callable[[], object]) -> None:
        """Call back once, when the controller has granted more credit."""
        self._waiting_for_credit.append(callback)

    def grant(self, count: int) -> None:
        """Add bytes to the credit, and if there is room then, call back all who wait for it."""
        self._credit += count
        if self.room > 0:
            callbacks, self._waiting_for_credit = self._waiting_for_credit, []
            for callback in callbacks:
                callback()

    def beat(self, paused: bool, expects_output: bool, memory: GroupMemory | None) -> None:
        """Send a heartbeat, which says for how long the ranks have been quiet.

        Time does not count as quiet while output waits for credit, or while no output is expected. The heartbeat is
        skipped if the connection is backed up.
        """
        if self._waiting_for_credit or not expects_output:
            self._last_activity_at = self.loop.now
        if not self._channel.backed_up:
            self.send(from_agent.Beat(time.monotonic(), paused, self.loop.now - self._last_activity_at, memory))
