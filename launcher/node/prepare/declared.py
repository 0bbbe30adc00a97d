"""The files that a `--prepare-input` stands for: a file, all below a folder, or those that a glob pattern matches.

`output` is always the folder that the preprocessing writes. What is in there counts only if the pattern begins there.
"""

from __future__ import annotations

import glob
import os
import re
from typing import Iterator

from ..system import nfs
from ..system.paths import is_within
from .path_kinds import is_noise


def matches(pattern: str, output: str) -> list[str]:
    """Return the paths that a pattern itself matches."""
    if os.path.exists(pattern):
        return [pattern]
    fixed = os.path.dirname(re.split(r"[*?\[]", pattern)[0]) or "."
    nfs.revalidate(fixed + "/")
    found = glob.glob(pattern, recursive=True)
    if is_within(fixed, output) or not any(is_within(output, each) for each in {fixed, *filter(os.path.islink, found)}):
        return found
    return [path for path in found if not is_within(path, output)]


def files(pattern: str, output: str) -> Iterator[str]:
    """Yield the files that a pattern stands for, named as the pattern leads to them."""
    output = os.path.realpath(output)
    for path in map(os.path.normpath, matches(pattern, output)):
        if os.path.isdir(path):
            yield from _files_below(path, output, ())
        elif not is_noise(os.path.basename(path)):
            yield path


def _files_below(folder: str, output: str, above: tuple[str, ...]) -> Iterator[str]:
    """`above` has the real paths of the folders that led here.

    Links are followed, but not in a circle, nor into the output from outside.
    """
    real = os.path.realpath(folder)
    if real in above or (above and is_within(real, output) and not is_within(above[0], output)):
        return
    nfs.revalidate(real)
    try:
        with os.scandir(folder) as listed:
            entries = [entry for entry in listed if not (is_noise(entry.name) or entry.name == ".git")]
    except OSError:
        return
    for entry in entries:
        if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():
            yield from _files_below(entry.path, output, (*above, real))
        elif not (entry.is_symlink() and is_within(entry.path, output) and not is_within(real, output)):
            yield entry.path[2:] if folder == "." else entry.path
