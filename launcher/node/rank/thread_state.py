"""Asking the kernel how this process's threads are scheduled, without giving up the GIL.

Python's own calls for that release the GIL, and the thread that is looked at would then be somewhere else by the time
the answer came.
"""

from __future__ import annotations

import os
import sys

_RUSAGE_THREAD, _VOLUNTARY_SWITCHES = 1, 16  # the second is the place of ru_nvcsw, in longs: see getrusage(2)


class ThreadState:
    """Calls the C library through `ctypes`, which torch has loaded."""

    def __init__(self) -> None:
        ctypes = sys.modules["ctypes"]
        libc = ctypes.PyDLL(None)  # unlike CDLL, this holds the GIL during a call
        self._open, self._read, self._close, self._getrusage = libc.open, libc.read, libc.close, libc.getrusage
        self._buffer, self._usage = ctypes.create_string_buffer(64), (ctypes.c_long * 40)()

    def own_sleeps(self) -> int:
        """Return how often the calling thread has gone to sleep, as it also does to wait for the GIL."""
        self._getrusage(_RUSAGE_THREAD, self._usage)
        return int(self._usage[_VOLUNTARY_SWITCHES])

    def is_asleep(self, native_id: int) -> bool | None:
        """Tell whether a thread sleeps, or return None if the kernel does not say."""
        if (fd := self._open(b"/proc/self/task/%d/stat" % native_id, os.O_RDONLY | os.O_CLOEXEC)) < 0:
            return None
        count = self._read(fd, self._buffer, 64)
        self._close(fd)
        # The line begins "ID (NAME) STATE", and the name may hold anything: see proc_pid_stat(5).
        state = self._buffer.raw[: max(count, 0)].rpartition(b") ")[2][:1]
        return state == b"S" if state else None
