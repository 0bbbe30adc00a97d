"""What `launch fetch` has brought of a run, so that a later one can tell its own files from the user's edits.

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
    """One that cannot be read counts as empty, which only makes a fetch more careful."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError), open(run_path(run_id, _NAME), "rb") as file:
        stored = json.load(file)
        if stored["version"] == VERSION:
            return dict(stored["files"])
    return {}


def write(run_id: str, files: dict[str, list[int]]) -> None:
    with contextlib.suppress(OSError):
        store.write_private(run_id, _NAME, json.dumps({"version": VERSION, "files": files}).encode())
