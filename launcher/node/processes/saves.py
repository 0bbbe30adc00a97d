"""Whether any part of the job is saving, on this host or another, while the agent waits for its processes to exit.

While one is, the grace of a stop is extended. The answer is the same for all ranks: one that has written its own shard
still has to be there when the last is done, or a distributed checkpoint fails.
"""

from __future__ import annotations

import time
from typing import Callable

from ..wire.loop import Loop
from .save_meter import SaveMeter

_LOOK_PERIOD = 0.25
_NEWS_LIFETIME = 3.0  # seconds for which we believe that another host is saving. The controller repeats it each second


class Saves:
    """Joins this node's own measurements (`meter`) with what the controller says of the other hosts."""

    def __init__(self, loop: Loop, processes: Callable[[], list[int]]) -> None:
        self._loop, self._processes = loop, processes
        self.meter = SaveMeter()
        self._next_look = 0.0
        self._other_host_saves_until = self._mid_file_until = 0.0

    def start_over(self) -> None:
        self.meter, self._next_look = SaveMeter(), 0.0

    def look_if_due(self) -> bool:
        """Measure the processes if that is due, and return whether it was.

        Measuring is slow with thousands of descriptors, so the next one waits five times as long as this one took, up
        to 2 s.
        """
        if self._loop.now < self._next_look:
            return False
        began = time.monotonic()
        self.meter.look(self._processes(), self._loop.now)
        self._next_look = self._loop.now + min(max(_LOOK_PERIOD, 5 * (time.monotonic() - began)), 2)
        return True

    def hear_of_another_host(self, is_mid_file: bool) -> None:
        """Note the controller's message that another host is saving."""
        self._other_host_saves_until = self._loop.now + _NEWS_LIFETIME
        if is_mid_file:
            self._mid_file_until = self._other_host_saves_until

    @property
    def in_progress(self) -> bool:
        return self.meter.is_saving or self._loop.now < self._other_host_saves_until

    @property
    def another_host_is_mid_file(self) -> bool:
        return self._loop.now < self._mid_file_until
