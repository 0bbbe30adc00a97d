"""Judging a watched command's use of io_uring, through which it could open a file without a call that is traced.

Most programs use a ring only to wait for sockets, as torch's store does through libuv, or for files that are open
already. So the tracer reads the queue each time that it is submitted. io_uring_setup(2) describes the structures.
"""

from __future__ import annotations

import re
import struct

from ..system.procs import read_text
from .tracee import Tracee

_POLLED_BY_THE_KERNEL, _IN_ITS_OWN_MEMORY = 1 << 1, 1 << 14  # IORING_SETUP_SQPOLL and IORING_SETUP_NO_MMAP
_ENTRY_BYTES = 64  # the first of which is the operation
# IORING_OP_CONNECT, OPENAT, STATX, OPENAT2, RENAMEAT, UNLINKAT, MKDIRAT, SYMLINKAT and LINKAT.
_NAME_A_PATH = {16, 18, 21, 28, 35, 36, 37, 38, 39}
_QUEUE = re.compile(r"(?m)^(\w+)-(\w+) \S+ 10000000 .*\[io_uring\]$")  # a mapping at the offset IORING_OFF_SQES


class Rings:
    """The submission queues of the command's processes."""

    def __init__(self) -> None:
        self._queues: dict[int, list[tuple[int, int]]] = {}  # by thread: where each begins and ends

    def hides_something(self, thread: Tracee, name: str, arguments: list[int]) -> bool:
        """Take in an io_uring_setup or an io_uring_enter. Tell whether the ring may be used to name paths."""
        if name == "io_uring_setup":
            self._queues.clear()
            flags = struct.unpack("I", thread.read(arguments[1] + 8, 4).ljust(4, b"\0"))[0]
            return bool(flags & (_POLLED_BY_THE_KERNEL | _IN_ITS_OWN_MEMORY))
        if thread.tid not in self._queues:
            found = _QUEUE.findall(read_text(f"/proc/{thread.tid}/maps"))
            self._queues[thread.tid] = [(int(start, 16), int(end, 16)) for start, end in found]
        entries = b"".join(thread.read(start, end - start) for start, end in self._queues[thread.tid])
        return not entries or not _NAME_A_PATH.isdisjoint(entries[::_ENTRY_BYTES])
