"""What earlier syncs left in a working folder. This is a stored format."""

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
    versions: list[str]  # any other content is somebody's edit. Two, while a sync is replacing one by the other
    ours: bool  # a sync put it there, so a sync may remove it


class Ledger(NamedTuple):
    files: dict[str, LedgerEntry]
    project: str | None  # its folder on the machine that synced it last. Earlier releases did not note that


def read(root: str) -> Ledger:
    """One that is damaged counts as empty, which only makes a sync more careful."""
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
