"""Finding the Python that a shell would run, by its PATH.

The launcher asks this of the user's shell (config/interpreter.py), and an agent of the shell that `--setup` leaves.
"""

from __future__ import annotations

import os
from typing import Mapping

from ..system.programs import capture

_PRINT_EXECUTABLE = r"import sys; sys.stdout.write('\0%s\0' % sys.executable)"
_SHIM_TIMEOUT = 30.0


def find(env: Mapping[str, str], but_not_in: str = "") -> str:
    """Return the `python`, or else the `python3`, of the first folder on PATH that has one, or "" if none has.

    Links are not resolved, since a virtual environment's Python is a link that leads out of it.
    """
    for folder in map(os.path.abspath, env.get("PATH", os.defpath).split(":")):
        if but_not_in and is_same_folder(folder, but_not_in):
            continue
        paths = (os.path.join(folder, name) for name in ("python", "python3"))
        found = [path for path in paths if os.path.isfile(path) and os.access(path, os.X_OK)]
        if found and os.path.basename(folder) == "shims":
            # If no shim works, the shell's would fail too. It is returned, so that the node's check shows its error.
            return next(filter(None, (_behind(shim, env) for shim in found)), found[0])
        for path in found:
            if not os.path.basename(os.path.realpath(path)).startswith("python2"):
                return path
    return ""


def is_same_folder(one: str, other: str) -> bool:
    return os.path.realpath(one) == os.path.realpath(other)


def _behind(shim: str, env: Mapping[str, str]) -> str:
    """Return the interpreter that a shim of pyenv, asdf or mise starts here and now, or "" if it starts no Python 3.

    A shim chooses by the current folder and by files in it, so on another host or after a wait it may choose another.
    Any other wrapper, such as one that enters a container, has to stay in place.
    """
    status, text = capture([shim, "-I", "-c", _PRINT_EXECUTABLE], dict(env), _SHIM_TIMEOUT)
    return "" if status else "".join(text.split("\0")[1:2])
