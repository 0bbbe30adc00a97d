"""The ledger: a file in a host's working folder that lists what earlier runs of `--sync` left there.

With it, a sync can tell its own files, which it may replace or remove, from somebody's edits and a job's outputs. This
is a stored format, which other releases read.
"""

from __future__ import annotations

import json
import os
from typing import NamedTuple

from ..system.paths import stays_inside
from ..system.private_dir import NodeError, write_whole
from ..wire.manifest import STATE

VERSION = 1
_NAME = "ledger.json"


class LedgerEntry(NamedTuple):
    """What the ledger knows of one path."""

    # The contents that a sync expects there, as `Item.version` names them. Any other is somebody's edit. There are two
    # while a sync is replacing one by the other.
    versions: list[str]
    ours: bool  # a sync put it there, so a sync may remove it


class Ledger(NamedTuple):
    files: dict[str, LedgerEntry]
    project: str | None  # the project's folder on the machine that synced last. An old ledger lacks this


def read(root: str) -> Ledger:
    """Return a working folder's ledger.

    One that is missing or damaged counts as empty, which only makes a sync more careful.
    """
    try:
        with open(os.path.join(root, STATE, _NAME), "rb") as file:
            stored = json.load(file)
        if stored["version"] > VERSION:
            raise NodeError(f"{root} was last synced by a newer launch", "Upgrade, or name another folder with --cwd.")
        files = {path: LedgerEntry(*line) for path, line in stored["files"].items() if stays_inside(path)}
        return Ledger(files, stored.get("project"))
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
        return Ledger({}, None)


def write(root: str, ledger: Ledger) -> None:
    write_whole(os.path.join(root, STATE, _NAME), json.dumps({"version": VERSION, **ledger._asdict()}).encode())
