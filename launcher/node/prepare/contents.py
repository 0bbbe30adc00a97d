"""Digests of the files and folders that preprocessing reads, by which a later job sees that they have changed.

`fingerprint.py` stores them. Small files count by their content, and large ones by size and time. `output` is always
the folder that the preprocessing writes, which must not count as its input.
"""

from __future__ import annotations

import contextlib
import glob
import itertools
import os
import re
from typing import Iterator

from ..system.digests import digest, file_digest
from ..system.paths import is_within

MOST_BYTES_BY_CONTENT = 64 << 20  # a larger file or folder counts by sizes and times: corpora are too big to read
_MOST_FILES_BY_CONTENT = 2_000
# Names that do not count: caches, the folders of git and launch, NFS's .nfsXXXX, and editors' .x.swp and x~.
_NOT_DATA = re.compile(r"__pycache__|\.(git|launch(-.*)?|ipynb_checkpoints|DS_Store|nfs[0-9a-f]{16,}|.*\.sw[n-p])|.*~")


def matches(pattern: str, output: str) -> list[str]:
    """Return the paths that a path or a glob pattern stands for.

    A pattern matches paths inside the output only if the pattern itself begins there.
    """
    if os.path.exists(pattern):
        return [pattern]
    found = sorted(glob.glob(pattern, recursive=True))
    return found if begins_within(pattern, output) else [path for path in found if not is_within(path, output)]


def begins_within(pattern: str, output: str) -> bool:
    """Tell whether the part of a pattern before its first wildcard lies in a folder."""
    fixed = pattern if os.path.exists(pattern) else os.path.dirname(re.split(r"[*?\[]", pattern)[0])
    return is_within(fixed or ".", output)


def of_path(path: str, output: str, most_files: int | None = None) -> str | None:
    """Return the digest of a file or a folder, or None for a folder with more than `most_files`."""
    if not os.path.isdir(path):
        return digest(_of_file(path, _size_and_time(path), by_content=True))
    files = list(itertools.islice(_files(path, output, ()), None if most_files is None else most_files + 1))
    if most_files is not None and len(files) > most_files:
        return None
    stamps = list(map(_size_and_time, files))
    is_small = len(files) <= _MOST_FILES_BY_CONTENT and sum(size for size, _ in stamps) <= MOST_BYTES_BY_CONTENT
    return digest(*((file[len(path) :], _of_file(file, stamp, is_small)) for file, stamp in zip(files, stamps)))


def _size_and_time(path: str) -> tuple[int, int]:
    try:
        found = os.stat(path)
    except OSError:  # a link that leads nowhere
        return -1, 0
    return found.st_size, found.st_mtime_ns


def _of_file(path: str, stamp: tuple[int, int], by_content: bool) -> object:
    """Return what stands for a file in a digest: the digest of its content, or else its size and time."""
    if by_content and stamp[0] <= MOST_BYTES_BY_CONTENT and os.path.isfile(path):
        with contextlib.suppress(OSError):
            return file_digest(path)
    return stamp


def _files(folder: str, output: str, above: tuple[str, ...]) -> Iterator[str]:
    """Yield the files below a folder, in order.

    `above` has the real paths of the folders that led here. Links are followed, but not in a circle, nor into the
    output from outside.
    """
    real = os.path.realpath(folder)
    if real in above or (above and is_within(real, output) and not is_within(above[0], output)):
        return
    try:
        with os.scandir(folder) as listed:
            entries = sorted(listed, key=lambda entry: entry.name)
    except OSError:
        return
    for entry in entries:
        if _NOT_DATA.fullmatch(entry.name):
            continue
        if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():
            yield from _files(entry.path, output, (*above, real))
        elif not (entry.is_symlink() and is_within(entry.path, output) and not is_within(real, output)):
            yield entry.path
