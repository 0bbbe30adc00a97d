"""Finding out which packages an interpreter has installed, for a run's record, without importing any of them."""

from __future__ import annotations

import contextlib
import os
import re
from typing import Iterable

from ..system import programs

_PRINT_THE_PATH = "import sys; print('', '', sys.version.split()[0], *filter(None, sys.path), '', '', sep='\\0')"


def ask(python: str, env: dict[str, str]) -> tuple[str, list[str]]:
    """Return an interpreter's version and its `sys.path`, which are empty if it does not answer."""
    found = re.search(r"\0\0(.+?)\0\0", programs.capture([python, "-c", _PRINT_THE_PATH], env, timeout=20)[1], re.S)
    version, *folders = found[1].split("\0") if found else [""]
    return version, folders


def versions(python_version: str, search_path: Iterable[str]) -> dict[str, str]:
    """Return each package's version, and Python's own, from the names of the folders that describe them."""
    found = {"python": python_version} if python_version else {}
    for folder in search_path:
        with contextlib.suppress(OSError):
            for entry in sorted(os.listdir(folder)):
                if named := re.fullmatch(r"([\w.]+)-([^-]+)(-.*)?\.(dist|egg)-info", entry):
                    found.setdefault(re.sub(r"[_.]+", "-", named[1]).lower(), named[2])
    return found
