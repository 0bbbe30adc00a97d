"""Judging the oldest form of marker, the file that says that `--prepare` has finished its work in a folder.

Such a marker has no `parts`, only one digest of the command, its script and its inputs. This module computes that
digest again, so that users need not redo their preprocessing after an upgrade. The computation must never change.
"""

from __future__ import annotations

import glob
import os
from typing import Iterator

from ..system.digests import digest, file_digest
from ..system.paths import is_within
from . import contents
from .fingerprint import Fingerprint


def still_counts(stored: str, written: float, fingerprint: Fingerprint) -> bool:
    """Tell whether an old marker, with the digest `stored` and the time `written`, is up to date for this job.

    It is if the digest matches, and the job depends on nothing that the digest left out.
    """
    words, inputs = fingerprint.task.words, fingerprint.task.inputs
    scripts = _scripts(words)
    paths = [path for pattern in inputs for path in _matches(pattern)]
    covered = [*scripts, *paths]
    others = [path for path in (*fingerprint.sources.programs, *fingerprint.named) if not _is_among(path, covered)]
    # The digest covers neither imports nor the names that a pattern found, so those must be older than the marker.
    # Their ctime shows that, since both an edit and a renaming set it.
    not_in_digest = [path for path in fingerprint.sources.imported if not _is_among(path, covered)]
    not_in_digest += (path for path in paths if path not in inputs)
    if fingerprint.variables or others or any(os.stat(path).st_ctime > written for path in not_in_digest):
        return False
    if any(_has_linked_folder(path) for path in paths if os.path.isdir(path)):
        return False
    return stored == digest(words, *map(file_digest, scripts), *(_of_input(path, fingerprint.output) for path in paths))


def _is_among(path: str, covered: list[str]) -> bool:
    return any(is_within(path, each) for each in covered)


def _matches(pattern: str) -> list[str]:
    return [pattern] if os.path.exists(pattern) else sorted(glob.glob(pattern, recursive=True))


def _has_linked_folder(top: str) -> bool:
    return any(os.path.islink(os.path.join(folder, name)) for folder, names, _ in os.walk(top) for name in names)


def _of_input(path: str, output: str) -> object:
    if os.path.isdir(path):
        return digest(*_listing(path, output))
    found = os.stat(path)
    small = os.path.isfile(path) and found.st_size <= contents.MOST_BYTES_BY_CONTENT
    return file_digest(path) if small else (found.st_size, found.st_mtime_ns)


def _scripts(words: list[str]) -> list[str]:
    names = words[:1] + [word for word in words[1:] if word.endswith((".py", ".sh"))][:1]
    if "-m" in words[:-1]:
        module = words[words.index("-m") + 1].replace(".", "/")
        names += [module + ".py", module + "/__main__.py"]
    return [name for name in names if os.path.isfile(name)]


def _listing(top: str, output: str) -> Iterator[tuple[str, int, int]]:
    output = os.path.realpath(output)
    for folder, subfolders, names in os.walk(top):
        subfolders[:] = sorted(
            name
            for name in subfolders
            if name not in (".launch", "__pycache__", ".git") and os.path.realpath(os.path.join(folder, name)) != output
        )
        for path in (os.path.join(folder, name) for name in sorted(names)):
            found = os.stat(path) if os.path.exists(path) else os.lstat(path)
            yield os.path.relpath(path, top), found.st_size, found.st_mtime_ns
