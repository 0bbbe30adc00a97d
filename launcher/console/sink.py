"""Writing in the background, so that a slow reader or disk holds up output but never the loop."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import queue
import select
import sys
import threading
from collections.abc import Callable
from typing import Any

HIGH_WATER = 4 << 20


class Worker:
    """Runs tasks in order on a thread of its own, and knows how many bytes it is behind."""

    def __init__(self, on_relief: Callable[[], object]) -> None:
        self._on_relief = on_relief
        self._tasks: queue.SimpleQueue[tuple[Callable[[], object], int] | None] = queue.SimpleQueue()
        self._added = self._finished = 0  # each has one writer, so they need no lock
        self._thread = threading.Thread(target=self._work, daemon=True, name="launch-output")
        self._thread.start()

    @property
    def backlog(self) -> int:
        return self._added - self._finished

    def put(self, task: Callable[[], object], size: int = 0) -> None:
        self._added += size + 200
        self._tasks.put((task, size + 200))

    def close(self) -> None:
        self._tasks.put(None)

    def join(self, timeout: float) -> None:
        self._thread.join(timeout)

    def _work(self) -> None:
        while item := self._tasks.get():
            item[0]()
            before = self.backlog
            self._finished += item[1]
            if before > HIGH_WATER >= self.backlog or not self.backlog:
                self._on_relief()


class Stream:
    """stdout or stderr. In a notebook it is an object that takes text, and elsewhere a descriptor."""

    def __init__(self, target: Any) -> None:
        self._target = target
        self.fd = -1
        self.on_closed: Callable[[], object] = lambda: None
        self.worker: Worker
        with contextlib.suppress(OSError, ValueError, AttributeError):
            if target is sys.__stdout__ or target is sys.__stderr__:
                self._target.flush()
                self.fd = self._target.fileno()
        self.terminal = self.fd >= 0 and os.isatty(self.fd) and os.environ.get("TERM") != "dumb"
        self.coloured = self.terminal and not os.environ.get("NO_COLOR")

    def same_as(self, other: Stream) -> bool:
        if min(self.fd, other.fd) < 0:
            return max(self.fd, other.fd) < 0
        return os.path.samestat(os.fstat(self.fd), os.fstat(other.fd))

    def write(self, data: bytes) -> None:
        if data and self._target:
            self.worker.put(functools.partial(self._write, data), len(data))

    def _write(self, data: bytes) -> None:
        try:
            if self.fd < 0:
                self._target.write(data.decode(errors="replace"))
                self._target.flush()
                return
            view = memoryview(data)
            while view:
                try:
                    view = view[os.write(self.fd, view) :]
                except BlockingIOError:
                    select.select([], [self.fd], [])
        except Exception as error:  # a full disk or a closed terminal must not end a healthy job
            if getattr(error, "errno", None) == errno.EPIPE:
                self.on_closed()
