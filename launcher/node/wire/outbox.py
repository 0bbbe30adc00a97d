"""The way out of an agent: all that it sends to the controller, with flow control on the ranks' output.

The controller grants credit, a number of bytes of output that may be sent. Output needs credit, and messages do not. A
slow reader thus holds up the ranks' writes, but never a heartbeat or a stop.
"""

from __future__ import annotations

import time
from typing import Callable

from . import from_agent
from .channel import Channel
from .evidence import GroupMemory
from .loop import Loop

_MOST_UNREAD_BYTES = 16 << 20


class Outbox:
    """An agent's sender of messages and output. Use it on the loop's thread, but for `post` and `note`."""

    def __init__(self, loop: Loop, channel: Channel) -> None:
        self.loop = loop
        self._channel = channel
        self._credit = 0
        self._is_leaving = False
        self._active_at = loop.now
        self._starved: list[Callable[[], object]] = []

    def switch_to(self, channel: Channel, credit: int) -> None:
        """Send through another channel from here on, as when a detached job's controller takes over."""
        self._channel, self._credit = channel, 0
        self.grant(credit)

    def send(self, message: from_agent.Message) -> None:
        self._channel.send(message)

    def post(self, message: from_agent.Message) -> None:
        """Send a message from any thread."""
        self.loop.post(lambda: self.send(message))

    def note(self, text: str, warning: bool = False) -> None:
        """Have a line shown to the user. Safe in any thread."""
        self.post(from_agent.Note(text, warning))

    def output(self, kind: int, rank: int, data: bytes, is_news: bool = True) -> None:
        """Send a piece of a process's output, and use up credit for it. With `is_news` it counts as a sign of life."""
        if self._is_leaving and self._credit < -_MOST_UNREAD_BYTES and self._channel.backed_up:
            return
        self._credit -= len(data)
        if is_news:
            self.note_activity()
        self._channel.send_frame(kind, rank, data)

    def note_activity(self) -> None:
        self._active_at = self.loop.now

    @property
    def is_starved(self) -> bool:
        """Tell whether some output is waiting for credit."""
        return bool(self._starved)

    @property
    def is_backed_up(self) -> bool:
        return self._channel.backed_up

    @property
    def room(self) -> int:
        """Return how many bytes of output may be read and sent at this moment."""
        return 1 << 18 if self._channel.closed or self._is_leaving else min(self._credit, 1 << 18)

    def stop_holding_up(self) -> None:
        """Let output through without credit, since a rank must not block on its way out.

        Nobody may be reading, so what goes beyond `_MOST_UNREAD_BYTES` is dropped.
        """
        self._is_leaving = True
        self.grant(0)

    def when_room(self, callback: Callable[[], object]) -> None:
        """Call back once, when the controller has granted more credit."""
        self._starved.append(callback)

    def grant(self, count: int) -> None:
        self._credit += count
        if self.room > 0:
            starved, self._starved = self._starved, []
            for callback in starved:
                callback()

    def beat(self, paused: bool, expects_output: bool, memory: GroupMemory | None) -> None:
        """Send a heartbeat, which says for how long the ranks have been quiet.

        Time in which a slow reader has held them up does not count as quiet.
        """
        if self._starved or not expects_output:
            self._active_at = self.loop.now
        if not self._channel.backed_up:
            self.send(from_agent.Beat(time.monotonic(), paused, self.loop.now - self._active_at, memory))
