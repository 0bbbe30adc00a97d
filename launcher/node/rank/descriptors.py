"""The file descriptors by which a rank talks to its node's agent, and keeping them safe from the user's script.

Each has a name, such as "report" or "crash", and they are listed in an environment variable. A script may close them
and use their numbers for its own files. So they sit at the top of the table, which new files reach last, and each is
checked before it is used. Only built-in modules are imported, since the script would see any other.
"""

from __future__ import annotations

import os
from os import fstat  # bound now, since a script may patch `os`

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable

VARIABLE = "_LAUNCH_FDS"
_HIGHEST = 65536  # a cap, since the kernel's table grows to the highest number in use, and every fork copies it
_ours: dict[str, tuple[int, str]] = {}  # by name: the number, and its `identity`


def identity(fd: int) -> str:
    """Return the device and inode of what is open under this descriptor, or "" if nothing is."""
    try:
        found = fstat(fd)
    except OSError:
        return ""
    return f"{found.st_dev}.{found.st_ino}"


def hand_over(fds: dict[str, int]) -> str:
    """In a new process, move descriptors to the top, and return the value for VARIABLE."""
    top = min(os.sysconf("SC_OPEN_MAX"), _HIGHEST)
    entries = []
    for place, (name, fd) in enumerate(fds.items(), 1):
        entries.append(f"{name}={os.dup2(fd, top - place)}={identity(fd)}")
        os.close(fd)
    return " ".join(entries)


def take_over() -> None:
    """In the rank, learn the descriptors from VARIABLE.

    Each is checked first, since a script that runs its own command line again has none of them.
    """
    for entry in os.environ.pop(VARIABLE, "").split():
        name, fd, known_as = entry.split("=")
        if identity(int(fd)) == known_as:
            _ours[name] = int(fd), known_as
            os.set_inheritable(int(fd), False)


def adopt(name: str, fd: int) -> None:
    """Move a descriptor that this process has opened to the top, below those that it has, and know it by that name."""
    top = min(os.sysconf("SC_OPEN_MAX"), _HIGHEST)
    _ours[name] = os.dup2(fd, top - len(_ours) - 1, inheritable=False), identity(fd)
    os.close(fd)


def find(name: str) -> int | None:
    """Return a descriptor's number, if it is still ours."""
    fd, known_as = _ours.get(name, (-1, None))
    return fd if identity(fd) == known_as else None


def guard(after_dup2: Callable[[], None]) -> None:
    """Patch `os.closerange` to skip our descriptors, and `os.dup2` to call `after_dup2`.

    Under plain python our descriptors would not exist, so a script cannot mean to close them.
    """
    plain_closerange, plain_dup2 = os.closerange, os.dup2

    def closerange(fd_low: int, fd_high: int, /) -> None:
        for fd in sorted(fd for fd in map(find, _ours) if fd is not None and fd_low <= fd < fd_high):
            if fd_low < fd:
                plain_closerange(fd_low, fd)
            fd_low = fd + 1
        if fd_low < fd_high:
            plain_closerange(fd_low, fd_high)

    def dup2(fd: int, fd2: int, inheritable: bool = True) -> int:
        plain_dup2(fd, fd2, inheritable)
        after_dup2()
        return fd2

    replace(os, closerange)
    replace(os, dup2)


def replace(module: object, function: Callable[..., object]) -> None:
    """Replace the module's function of the same name with `function`, so that it also pickles as the original did."""
    function.__doc__ = getattr(module, function.__name__).__doc__
    function.__module__, function.__qualname__ = vars(module)["__name__"], function.__name__
    setattr(module, function.__name__, function)
