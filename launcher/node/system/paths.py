"""Small tests on file paths, chiefly whether one stays inside a folder. Both the launcher and the nodes use them."""

from __future__ import annotations

import os
from typing import Iterator


def stays_inside(path: str) -> bool:
    """Tell whether a relative path, as another machine may have sent it, names something below its folder."""
    return "\0" not in path and not {"", ".", ".."}.intersection(path.split("/"))


def folders_above(path: str) -> Iterator[str]:
    """Yield the folders that contain a path, nearest first, without "/" or "."."""
    while (path := os.path.dirname(path)).strip("/"):
        yield path


def is_home_or_root(folder: str) -> bool:
    return os.path.realpath(folder) in ("/", os.path.realpath(os.path.expanduser("~")))


def is_below(path: str, folder: str) -> bool:
    """Tell whether a whole path is a folder or lies below it, by their text alone."""
    return (path + "/").startswith(folder + "/")


def is_within(path: str, folder: str) -> bool:
    """Tell whether a path is a folder or lies below it, once symbolic links are followed."""
    return is_below(os.path.realpath(path), os.path.realpath(folder).rstrip("/"))
