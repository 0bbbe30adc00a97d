"""Finding out by experiment whether machines share a folder: one leaves a file there, and the others look for it.

The file is empty, and its name holds a nonce, a word that is used only once. `--prepare` asks this of its output
folder and `--grow` of the working folder, through an agent's `Nonces`. With `--sync` it is the launcher that leaves
the file, to spot a host whose working folder is the source itself. Everything here may block.
"""

from __future__ import annotations

import contextlib
import os
import re

from ..wire.from_agent import NonceFound, NonceLeft
from .claims import list_afresh


def leave_file(folder: str, nonce: str, index: int = 0) -> str:
    """Make a nonce's file, and return its name. Return "" if the folder cannot be written: it counts as unshared."""
    name = f".launch-{nonce}-{index}"
    try:
        os.close(os.open(os.path.join(folder, name), os.O_CREAT | os.O_WRONLY, 0o644))
    except OSError:
        return ""
    return name


def sees_file(folder: str, name: str) -> bool:
    """Look for one file that `leave_file` has made, without writing to the folder.

    A machine can ask this only once for each name, since NFS remembers that a name was missing: see "Directory entry
    caching" in nfs(5).
    """
    return bool(name) and os.path.lexists(os.path.join(folder, name))


def remove_file(folder: str, name: str) -> None:
    if name:
        with contextlib.suppress(OSError):
            os.unlink(os.path.join(folder, name))


class Nonces:
    """An agent's answers to `LeaveNonce`, `FindNonce` and `RemoveNonce`, for one folder.

    Several hosts leave a file for the same nonce, each with its own index. Those that find the same lowest index share
    the folder.
    """

    def __init__(self, folder: str) -> None:
        self._folder, self._own_file = folder, ""

    def leave(self, nonce: str, index: int) -> NonceLeft:
        self.remove()
        with contextlib.suppress(OSError):
            os.makedirs(self._folder, exist_ok=True)
        self._own_file = leave_file(self._folder, nonce, index)
        return NonceLeft()

    def find(self, nonce: str) -> NonceFound:
        found = (re.fullmatch(rf"\.launch-{nonce}-(\d+)", name) for name in list_afresh(self._folder)[0])
        return NonceFound(min((int(match[1]) for match in found if match), default=-1))

    def remove(self) -> NonceLeft:
        remove_file(self._folder, self._own_file)
        return NonceLeft()
