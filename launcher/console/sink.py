"""Writing output on background threads, so that a slow reader or disk never blocks the launcher's event loop.

The console gives each destination a `Worker`. While one is more than `HIGH_WATER` bytes behind, the launcher takes no
more output from the nodes.
"""

from __future__ import annotations

import contextlib
import errno
import os
import queue
import select
import sys
import threading
from collections.abc import Callable
from typing import Any

HIGH_WATER = 4 << 20
_BATCH_BYTES = 64 << 10
_OVERHEAD_BYTES = 200  # the memory that a waiting piece takes beside its bytes
Writer = Callable[[bytes], object]


class _Task:
    __slots__ = ("run", "size")

    def __init__(self, run: Callable[[], object], size: int) -> None:
        self.run, self.size = run, size


class Worker:
    """Runs tasks in order on a thread of its own, and knows how many bytes it is behind.

    That thread calls `on_relief` when the backlog falls to `HIGH_WATER` or to nothing, and `on_error` if a task raises.
    """

    def __init__(self, on_relief: Callable[[], object], on_error: Callable[[Exception], object]) -> None:
        self._on_relief, self._on_error = on_relief, on_error
        self._tasks: queue.SimpleQueue[_Task | None] = queue.SimpleQueue()
        self._added = self._finished = 0  # totals of bytes. Only one thread writes each, so they need no lock
        # The last task, with its writer and its pieces, for as long as more bytes can be added to it.
        self._batch: tuple[_Task, Writer, list[bytes]] | None = None
        self._batch_lock = threading.Lock()
        self._thread = threading.Thread(target=self._work, daemon=True, name="launch-output")
        self._thread.start()

    @property
    def backlog(self) -> int:
        return self._added - self._finished

    def put(self, run: Callable[[], object], size: int = 0) -> None:
        with self._batch_lock:
            self._batch = None
        self._added += size + _OVERHEAD_BYTES
        self._tasks.put(_Task(run, size + _OVERHEAD_BYTES))

    def write(self, writer: Writer, data: bytes) -> None:
        """Queue bytes for `writer`, joined to those that already wait for it.

        With one call of `writer` for each line, the worker's thread would fall far behind the event loop.
        """
        with self._batch_lock:
            if not (self._batch and self._batch[1] == writer and self._batch[0].size + len(data) < _BATCH_BYTES):
                pieces: list[bytes] = []
                self._batch = _Task(lambda: writer(b"".join(pieces)), 0), writer, pieces
                self._tasks.put(self._batch[0])
            self._batch[2].append(data)
            self._batch[0].size += len(data) + _OVERHEAD_BYTES
            self._added += len(data) + _OVERHEAD_BYTES

    def close(self) -> None:
        self._tasks.put(None)

    def join(self, timeout: float) -> None:
        self._thread.join(timeout)

    def _work(self) -> None:
        while task := self._tasks.get():
            with self._batch_lock:
                if self._batch and self._batch[0] is task:
                    self._batch = None
            try:
                task.run()
            except Exception as error:
                self._on_error(error)
            before = self.backlog
            self._finished += task.size
            if before > HIGH_WATER >= self.backlog or not self.backlog:
                self._on_relief()


class Stream:
    """The launcher's stdout or stderr. In a notebook that is an object that takes text, and elsewhere a descriptor."""

    def __init__(self, target: Any, may_be_a_terminal: bool = True) -> None:
        self._target = target
        self.fd = -1  # stays -1 if the target is not the process's real stdout or stderr
        self.on_closed: Callable[[], object] = lambda: None  # called when the reader has closed the pipe
        self.on_first_gap: Callable[[str], object] = lambda _: None  # called with why a write first failed
        self._has_gaps = False
        self.worker: Worker  # the console sets it
        with contextlib.suppress(OSError, ValueError, AttributeError):
            if target is sys.__stdout__ or target is sys.__stderr__:
                self._target.flush()
                self.fd = self._target.fileno()
        is_a_tty = may_be_a_terminal and self.fd >= 0 and os.isatty(self.fd)
        self.terminal = is_a_tty and os.environ.get("TERM") != "dumb"
        self.coloured = self.terminal and not os.environ.get("NO_COLOR")

    def same_as(self, other: Stream) -> bool:
        if min(self.fd, other.fd) < 0:
            return max(self.fd, other.fd) < 0
        return os.path.samestat(os.fstat(self.fd), os.fstat(other.fd))

    def write(self, data: bytes) -> None:
        if data and self._target:
            self.worker.write(self._write, data)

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
            elif not self._has_gaps:
                self._has_gaps = True
                self.on_first_gap(getattr(error, "strerror", None) or str(error))
