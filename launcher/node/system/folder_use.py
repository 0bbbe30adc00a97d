"""Marking a folder as in use for as long as a process lives, without writing to it.

That is how others can tell that a run is live, or that a job runs in a working folder. The mark is a read lock, by
F_OFD_SETLK of fcntl(2). Nobody can take a write lock on a folder, so it never holds anyone up, as `flock` could.
"""

from __future__ import annotations

import fcntl
import os
import struct

# F_OFD_GETLK and F_OFD_SETLK, which Python 3.8 has no names for. Such a lock belongs to one open file, so it stays when
# the process closes another descriptor of the same folder.
_OFD_GETLK, _OFD_SETLK = 36, 37
_FLOCK = struct.Struct("hhqqi4x")  # struct flock. A start and a length of 0 mean the whole file


def hold(folder: str) -> int:
    """Mark a folder, and return a descriptor that keeps the mark until it is closed."""
    fd = os.open(folder, os.O_RDONLY)
    _lock(fd, _OFD_SETLK, fcntl.F_RDLCK)
    return fd


def is_held(folder: str) -> bool | None:
    """Tell whether a folder is marked, or return None where the file system cannot tell.

    A network file system may know only of this machine's processes.
    """
    try:
        fd = os.open(folder, os.O_RDONLY)
    except OSError:
        return False
    found = _lock(fd, _OFD_GETLK, fcntl.F_WRLCK)
    os.close(fd)
    return None if found is None else found != fcntl.F_UNLCK


def _lock(fd: int, command: int, kind: int) -> int | None:
    """Run a lock command on the whole file, and return the kind of lock in the answer, or None on an error."""
    try:
        return int(_FLOCK.unpack(fcntl.fcntl(fd, command, _FLOCK.pack(kind, 0, 0, 0, 0)))[0])
    except OSError:
        return None
