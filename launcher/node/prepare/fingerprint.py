"""What makes finished preprocessing stale: its command, its script and its inputs."""

from __future__ import annotations

import glob
import os
from typing import Iterator

from ..system.digests import digest, file_digest
from ..system.private_dir import NodeError

_BY_CONTENT = 64 << 20  # larger files, and those in folders, count by size and time: corpora are too big to read


def fingerprint(words: list[str], inputs: list[str], output: str) -> str:
    parts: list[object] = [words, *map(file_digest, _scripts(words))]
    for pattern in inputs:
        paths = [pattern] if os.path.exists(pattern) else sorted(glob.glob(pattern, recursive=True))
        if not paths:
            raise NodeError(f"no such --prepare-input: {os.path.abspath(pattern)}", "Correct the path.")
        for path in paths:
            if os.path.isdir(path):
                parts.append(digest(*_listing(path, output)))
            else:
                found = os.stat(path)
                small = os.path.isfile(path) and found.st_size <= _BY_CONTENT
                parts.append(file_digest(path) if small else (found.st_size, found.st_mtime_ns))
    return digest(*parts)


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
