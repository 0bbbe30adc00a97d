"""Listing a project's Python files, so that a job without `--sync` can warn when hosts have other code.

The launcher sends each file's stamp, which is its size and time. An agent answers with the checksums of those whose
stamp differs on its host, so a file with the same stamp is never read. `launcher/sync/drift.py` compares them.
"""

from __future__ import annotations

import contextlib
import os
import zlib
from collections import deque
from itertools import islice
from typing import Iterable, Iterator

from ..system.paths import stays_inside

MOST_FILES = 3000
MISSING = -1  # in place of a checksum
_MOST_ENTRIES = 30_000  # so that a folder of data does not make the listing slow
_MOST_ENTRIES_PER_FOLDER = 2000
_MOST_BYTES_READ = 4 << 20
_NOT_THE_PROJECT = ("__pycache__", "site-packages", "node_modules")
_SIGNS_OF_AN_ENVIRONMENT = {"pyvenv.cfg", "conda-meta"}


def is_an_environment(names: Iterable[str]) -> bool:
    """Tell whether a folder with these names in it is a virtual or conda environment."""
    return not _SIGNS_OF_AN_ENVIRONMENT.isdisjoint(names)


def python_files(root: str) -> Iterator[str]:
    """Yield the relative paths of a project's Python files, those nearest the top first."""
    folders, budget = deque([""]), _MOST_ENTRIES
    while folders and budget > 0:
        folder = folders.popleft()
        with contextlib.suppress(OSError), os.scandir(os.path.join(root, folder)) as found:
            entries = {entry.name: entry for entry in islice(found, _MOST_ENTRIES_PER_FOLDER)}
            budget -= len(entries) + 10  # opening a folder counts as ten entries
            for name, entry in sorted(entries.items()) if not (folder and is_an_environment(entries)) else ():
                if name.startswith(".") or name in _NOT_THE_PROJECT:
                    continue
                if entry.is_dir(follow_symlinks=False):
                    folders.append(os.path.join(folder, name))
                elif name.endswith(".py"):
                    yield os.path.join(folder, name)


def stamps(root: str) -> dict[str, str]:
    """Return the stamp of each Python file, by its path."""
    found = ((path, _stamp(os.path.join(root, path))) for path in islice(python_files(root), MOST_FILES))
    return {path: stamp for path, stamp in found if stamp}


def _stamp(path: str) -> str:
    try:
        status = os.stat(path)
    except (OSError, ValueError):  # the latter for a name that this host's locale cannot spell
        return ""
    return f"{status.st_size}:{status.st_mtime_ns}"


def checksum(path: str) -> int:
    """Return a checksum of a file that ignores Windows line ends, or MISSING."""
    with contextlib.suppress(OSError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return zlib.crc32(file.read(_MOST_BYTES_READ).replace(b"\r\n", b"\n"))
    return MISSING


def checksums(expected: dict[str, str] | None) -> dict[str, int]:
    """Return checksums of the current folder's files whose stamp is not the expected one, or with None, of all."""
    if expected is None:
        return {path: checksum(path) for path in stamps(".")}
    paths = (path for path in expected if path.endswith(".py") and stays_inside(path))
    return {path: checksum(path) for path in paths if _stamp(path) != expected[path]}
