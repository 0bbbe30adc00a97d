"""Keeps the list of files that `launch fetch` has copied for a run, in fetched.json in the run's folder.

A later fetch uses it to tell an earlier copy, which it may overwrite, from a file that the user has edited.

This is a stored format: `version`, and `files`, with the size and the time in nanoseconds of each, by its full path.
"""

from __future__ import annotations

import contextlib
import json

from ..node.errands.run_files import run_path
from . import store

VERSION = 1
_NAME = "fetched.json"


def read(run_id: str) -> dict[str, list[int]]:
    """Return the run's list. One that cannot be read counts as empty, which only makes a fetch more careful."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError), open(run_path(run_id, _NAME), "rb") as file:
        stored = json.load(file)
        if stored["version"] == VERSION:
            return dict(stored["files"])
    return {}


def write(run_id: str, files: dict[str, list[int]]) -> None:
    with contextlib.suppress(OSError):
        store.write_private(run_id, _NAME, json.dumps({"version": VERSION, "files": files}).encode())
