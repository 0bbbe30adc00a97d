"""The pipes, sockets and pseudo-terminals between the agent and one process that it starts.

Each has two ends. The agent's end is read on its event loop, without blocking, and what comes goes to a callback.
The process's end is kept under a name, such as "stdout", until the process has started and holds its own copy.
"""

from __future__ import annotations

import os
import socket
from typing import Callable

from ..wire.loop import Loop
from . import terminals

F_SETPIPE_SZ = 1031  # see fcntl(2). Python 3.8 has no name for it
PIPE_SIZE = 1 << 18


def socket_pair() -> tuple[int, int]:
    ours, theirs = socket.socketpair()
    return ours.detach(), theirs.detach()


class Pipes:
    """All the connections to one process. A descriptor that is closed, or was never opened, is silently ignored."""

    def __init__(self, loop: Loop) -> None:
        self.theirs: dict[str, int] = {}  # the process's ends, by name
        self.terminals: set[int] = set()  # those of our ends that are pseudo-terminals
        self._loop = loop
        self._on_data: dict[int, Callable[[bytes], object]] = {}
        self._on_close: dict[int, Callable[[], object]] = {}

    def attach(
        self, name: str, ends: tuple[int, int], on_data: Callable[[bytes], object],
        on_close: Callable[[], object] = lambda: None,
    ) -> int:  # fmt: skip
        """Take over a new pair of ends, ours first. Start reading ours, and return it."""
        ours, self.theirs[name] = ends
        os.set_blocking(ours, False)
        if os.isatty(ours):
            self.terminals.add(ours)
        self._on_data[ours], self._on_close[ours] = on_data, on_close
        self.resume(ours)
        return ours

    def is_open(self, fd: int) -> bool:
        return fd in self._on_data

    def pause(self, fd: int) -> None:
        """Stop reading, so that the process blocks once the pipe is full."""
        if self.is_open(fd):
            self._loop.watch(fd)

    def resume(self, fd: int, when_readable: Callable[[], object] | None = None) -> None:
        """Read whenever there is data, or leave the reading to `when_readable`."""
        if self.is_open(fd):
            self._loop.watch(fd, when_readable or (lambda: self.read(fd)))

    def read(self, fd: int, size: int = PIPE_SIZE) -> int:
        """Pass waiting data to the descriptor's callback, and return its size. At end of file, close the descriptor."""
        if not self.is_open(fd):
            return 0
        try:
            data = terminals.read_all(fd, size) if fd in self.terminals else os.read(fd, size)
        except BlockingIOError:
            return 0
        except OSError:
            data = b""
        if data:
            self._on_data[fd](data)
        else:
            self._discard(fd)
        return len(data)

    def write(self, fd: int, data: bytes) -> bool:
        """Send a few bytes over a socket, and return whether it took them."""
        try:
            return self.is_open(fd) and bool(os.write(fd, data))
        except OSError:
            return False

    def drain(self) -> None:
        """Read what is waiting in every pipe, up to a limit: a child of the process may go on writing for ever."""
        for fd in list(self._on_data):
            budget = 4 * PIPE_SIZE
            while budget > 0 and (count := self.read(fd)):
                budget -= count

    def close_theirs(self) -> None:
        while self.theirs:
            os.close(self.theirs.popitem()[1])

    def close_ours(self) -> None:
        self.drain()
        for fd in list(self._on_data):
            self._discard(fd)

    def _discard(self, fd: int) -> None:
        del self._on_data[fd]
        self._loop.discard(fd)
        self._on_close.pop(fd)()
