"""Getting past an NFS client's caches, so that one host sees what another has written.

Preprocessing needs that for its shared folder, and the diagnosis of a SIGBUS for mapped files. The caches and their
options are described in nfs(5), and AT_STATX_FORCE_SYNC in statx(2).
"""

from __future__ import annotations

import ctypes
import os
import re

from ..wire.records import Record
from .procs import libc, read_text

_AT_FDCWD, _NO_FOLLOW, _FORCE_SYNC, _BASIC_STATS = -100, 0x100, 0x2000, 0x7FF
CAN_REVALIDATE = hasattr(libc, "statx")  # from glibc 2.28 on


class Mount(Record):
    """What matters about one NFS mount."""

    caches_for: float  # the most seconds for which the client trusts what it knows of a file or folder
    is_stateless: bool  # before version 4: a dead client's locks stay, and an open file can be deleted


def mount_of(path: str) -> Mount | None:
    """Return the NFS mount that a path is on, or None for any other file system."""
    return mount_on(os.stat(path).st_dev)


def mount_on(device: int) -> Mount | None:
    # A line such as "36 25 0:52 / /data rw - nfs4 server:/data rw,vers=4.2". The group is the last list of options.
    pattern = rf"^\d+ \d+ {os.major(device)}:{os.minor(device)} .* - nfs4? \S+ (\S+)$"
    if not (found := re.search(pattern, read_text("/proc/self/mountinfo"), re.M)):
        return None
    options = dict(option.partition("=")[::2] for option in found[1].split(","))
    seconds = max(int(options.get(name, 60)) for name in ("acregmax", "acdirmax"))
    return Mount(seconds, is_stateless=options.get("vers") in ("2", "3"))


def revalidate(path: str) -> None:
    """Ask the server about a path. If it is a folder that has changed, the client forgets which names were missing."""
    if CAN_REVALIDATE:
        libc.statx(
            _AT_FDCWD, os.fsencode(path), _NO_FOLLOW | _FORCE_SYNC, _BASIC_STATS, ctypes.create_string_buffer(256)
        )


def write_back(folder: str) -> None:
    """Send the server all that is still unwritten. Closing a file does so too, but not for writes to a mapping."""
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        if libc.syncfs(fd):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), folder)
    finally:
        os.close(fd)
