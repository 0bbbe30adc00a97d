"""A small event loop, on which the controller and each agent run.

It takes the place of asyncio for the sake of its clock. Heartbeats and time-outs are measured in `Loop.now`, which
leaves out the time in which this process was suspended or starved, where asyncio's clock counts it.
"""

from __future__ import annotations

import contextlib
import functools
import heapq
import itertools
import os
import selectors
import signal
import threading
import time
from collections import deque
from typing import Callable, TypeVar

T = TypeVar("T")
Callback = Callable[[], object]


def _reraise(error: Exception) -> None:
    raise error


def _clock_with_suspend() -> float:
    """Read a clock that goes on while the machine is suspended.

    time.monotonic() does not on Linux: see CLOCK_BOOTTIME in clock_gettime(2).
    """
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


class Loop:
    """Callbacks on descriptors and timers, all run by the thread that calls `turn`.

    `now` leaves out time in which this process did not run, so a suspended or starved process does not wake to
    find that all its links have timed out.
    """

    def __init__(self) -> None:
        self.now = 0.0
        # An absence is a time in which this process did not run. This is `now` at its end, and its length in seconds.
        self.last_absence = (0.0, 0.0)
        self.on_error: Callable[[Exception], object] = _reraise  # for what a callback raises
        self._clock = _clock_with_suspend()  # its reading at the last turn
        self._selector = selectors.DefaultSelector()
        self._watched: dict[int, tuple[Callback | None, Callback | None]] = {}
        self._timers: list[tuple[float, int, Callback]] = []
        self._order = itertools.count()  # keeps timers with the same time in the order of their making
        self._posted: deque[Callback] = deque()
        self._close_lock = threading.RLock()  # so that `post` never writes to a closed pipe
        self._closed = self._has_signals = False
        self._wake_read, self._wake_write = os.pipe()
        os.set_blocking(self._wake_write, False)
        self.watch(self._wake_read, lambda: os.read(self._wake_read, 4096))

    def watch(self, fd: int, readable: Callback | None = None, writable: Callback | None = None) -> None:
        """Set a descriptor's callbacks. With none, forget it."""
        if self._watched.pop(fd, None):
            self._selector.unregister(fd)
        if readable or writable:
            self._watched[fd] = (readable, writable)
            events = (selectors.EVENT_READ if readable else 0) | (selectors.EVENT_WRITE if writable else 0)
            self._selector.register(fd, events)

    def discard(self, fd: int) -> None:
        """Stop watching a descriptor, and close it."""
        self.watch(fd)
        os.close(fd)

    def later(self, delay: float, callback: Callback) -> None:
        heapq.heappush(self._timers, (self.now + delay, next(self._order), callback))

    def every(self, period: float, callback: Callback) -> None:
        def repeat() -> None:
            self.later(period, repeat)
            callback()

        self.later(period, repeat)

    def post(self, callback: Callback) -> None:
        """Run a callback on the loop. Safe in other threads and in signal handlers."""
        with self._close_lock, contextlib.suppress(BlockingIOError):
            if not self._closed:
                self._posted.append(callback)
                os.write(self._wake_write, b"\0")

    def on_signal(self, number: int, callback: Callable[[int], object]) -> None:
        """Make a signal an event of the loop. Main thread only."""
        self._has_signals = True
        signal.set_wakeup_fd(self._wake_write, warn_on_full_buffer=False)
        signal.signal(number, lambda *_: self.post(lambda: callback(number)))

    def background(self, work: Callable[[], T], done: Callable[[T], object]) -> None:
        """Run `work` on a thread, and then `done` on the loop, with its result.

        This is for all that may block and so delay heartbeats, such as any call on a network file system.
        """

        def run() -> None:
            try:
                self.post(functools.partial(done, work()))
            except Exception as error:
                self.post(functools.partial(_reraise, error))

        threading.Thread(target=run, daemon=True).start()

    def background_within(self, seconds: float, work: Callable[[], T], done: Callable[[T | None], object]) -> None:
        """As `background`, but if the work takes more than `seconds`, `done` gets None then, and no result later."""
        waiting = [done]

        def finish(result: T | None = None) -> None:
            if waiting:
                waiting.pop()(result)

        self.background(work, finish)
        self.later(seconds, finish)

    def call(self, callback: Callback) -> None:
        """Run a callback, and pass what it raises to `on_error`."""
        try:
            callback()
        except Exception as error:
            self.on_error(error)

    def turn(self, timeout: float = 1.0) -> None:
        """Wait for something to happen, for at most `timeout`, and handle it."""
        if self._timers:
            timeout = min(timeout, self._timers[0][0] - self.now)
        timeout = 0 if self._posted else min(max(timeout, 0), 1.0)
        ready = self._selector.select(timeout)
        clock = _clock_with_suspend()
        # A turn that took over a second longer than its time-out was an absence, and the excess does not count.
        self.now += min(clock - self._clock, timeout + 1.0)
        # A shorter absence does not replace a longer one, until as much time has passed as the longer one lasted.
        back_at, seconds = self.last_absence
        if clock - self._clock > max(timeout + 1.0, seconds if self.now < back_at + seconds else 0):
            self.last_absence = self.now, clock - self._clock
        self._clock = clock
        for key, events in ready:
            for side, event in enumerate((selectors.EVENT_READ, selectors.EVENT_WRITE)):
                callback = self._watched.get(key.fd, (None, None))[side]
                if callback and events & event:
                    self.call(callback)
        for _ in range(len(self._posted)):
            self.call(self._posted.popleft())
        # Take the due timers first, so that any timer that they set waits for the next turn. Otherwise one that sets
        # itself again at once would starve all else.
        due = []
        while self._timers and self._timers[0][0] <= self.now:
            due.append(heapq.heappop(self._timers)[2])
        for callback in due:
            self.call(callback)

    def run_until(self, done: Callable[[], object], timeout: float = float("inf")) -> None:
        deadline = self.now + timeout
        while not done() and self.now < deadline:
            self.turn(deadline - self.now)

    def close(self) -> None:
        with self._close_lock:
            self._closed = True
            if self._has_signals:
                signal.set_wakeup_fd(-1)
            self._selector.close()
            os.close(self._wake_read)
            os.close(self._wake_write)
