"""Working out what `--sync` has to do to a host's working folder, and what it must not do unasked.

It compares three things: the project's items as the launcher lists them, the folder as it is, and the ledger of what
earlier syncs left there. This only looks, and never through a link. `mirror.py` makes the changes.
"""

from __future__ import annotations

import os
import stat
from typing import Collection

from ..system.paths import folders_above
from ..wire.manifest import Item, digest_of
from .ledger import LedgerEntry

_LARGEST_FILE = 512 << 20  # no sync sends more, so a larger file need not be read


class Changes:
    """The plan for one sync: what to write, remove or set aside.

    To set a file aside is to move it into a folder of replaced files. `left_out` are the paths that the project has and
    does not send.
    """

    def __init__(
        self, root: str, items: list[Item], ledger: dict[str, LedgerEntry], left_out: Collection[str] = ()
    ) -> None:
        self._root, self._ledger = root, ledger
        self._real_folders = {"": True}  # a cache for `_is_real_folder`
        self.write: list[Item] = []
        self.chmod: list[Item] = []
        self.remove: list[str] = []
        self.replaced: list[str] = []  # the paths in `write` that overwrite what an earlier sync left
        self.older: list[str] = []  # stale code from before the first sync: it is set aside
        self.conflicts: dict[str, str] = {}  # what may be set aside only by force, and why
        self.after: dict[str, LedgerEntry] = {}  # the ledger as it will be after the sync
        kinds = {item.path: item.kind for item in items}
        for path, entry in ledger.items():
            # A sync wrote this file, and the project has dropped it, or has a folder in its place.
            is_unwanted = entry.ours and kinds.get(path, "folder") == "folder"
            if path not in kinds and any(each in left_out for each in (path, *folders_above(path))):
                self.after[path] = entry  # the project still has it, but ignores it, as it may do with data
            elif is_unwanted and self._version(path, self._lstat(path)) in entry.versions:
                self.remove.append(path)
        self._removed = set(self.remove)
        self._nonempty_folders = {os.path.dirname(path) for path in kinds}
        for item in items:
            if item.kind == "folder":
                self._consider_folder(item)
            else:
                self._consider(item)

    @property
    def disturbs(self) -> list[str]:
        """List what a job that runs here would see change."""
        return [*self.replaced, *self.remove, *self.older, *self.conflicts]

    def _is_real_folder(self, path: str) -> bool:
        """Tell whether a path is a folder that is reached without following any link."""
        if path not in self._real_folders:
            found = self._lstat(path)
            self._real_folders[path] = found is not None and stat.S_ISDIR(found.st_mode)
        return self._real_folders[path]

    def _lstat(self, path: str) -> os.stat_result | None:
        """Return the status of a path, or None if it is missing or lies behind a link."""
        try:
            return os.lstat(os.path.join(self._root, path)) if self._is_real_folder(os.path.dirname(path)) else None
        except FileNotFoundError:
            return None

    def _version(self, path: str, found: os.stat_result | None) -> str | None:
        """Name what lies at a path as `Item.version` would, or return None if nothing does."""
        full = os.path.join(self._root, path)
        if not found:
            return None
        if stat.S_ISLNK(found.st_mode):
            return "link:" + os.readlink(full)
        if not stat.S_ISREG(found.st_mode) or found.st_size > _LARGEST_FILE:
            return "other"
        with open(full, "rb", 0) as file:
            return "file:" + digest_of(file.readall())

    def _consider_folder(self, item: Item) -> None:
        if self._is_real_folder(item.path):
            return
        found = self._lstat(item.path)
        if found and item.path not in self._removed:
            # The project's folder is empty, so leave what the host has there, such as a link to a disk for outputs.
            if item.path not in self._nonempty_folders:
                return
            self.conflicts[item.path] = "is a link there" if stat.S_ISLNK(found.st_mode) else "is a file there"
        self.write.append(item)

    def _consider(self, item: Item) -> None:
        """Decide what to do about one file or link of the project."""
        path, entry, found = item.path, self._ledger.get(item.path), self._lstat(item.path)
        version = self._version(path, found)
        if found and version == item.version:
            self.after[path] = LedgerEntry([item.version], ours=bool(entry and entry.ours))
            if item.kind == "file" and stat.S_IMODE(found.st_mode) != item.mode:
                self.chmod.append(item)
            return
        self.write.append(item)
        self.after[path] = LedgerEntry([item.version], ours=True)
        if not found:
            return
        if stat.S_ISDIR(found.st_mode):
            if not self._will_be_empty(path):
                self.conflicts[path] = "is a folder there"
        elif entry and version in entry.versions:
            self.replaced.append(path)
        elif entry:
            self.conflicts[path] = "was changed there since the last sync"
        elif found.st_mtime_ns > item.modified:
            self.conflicts[path] = "is newer there, and no sync wrote it"
        elif self._ledger or (stat.S_ISREG(found.st_mode) and self._is_binary(path)):
            self.conflicts[path] = "differs there, and may be an output: no sync wrote it"
        else:
            self.older.append(path)

    def _is_binary(self, path: str) -> bool:
        with open(os.path.join(self._root, path), "rb") as file:
            return b"\0" in file.read(8000)  # as buffer_is_binary does in git's xdiff-interface.c

    def _will_be_empty(self, folder: str) -> bool:
        """Tell whether a folder will hold only empty folders and bytecode once the removals are done."""

        def is_gone(name: str) -> bool:
            path = f"{folder}/{name}"
            return (
                name == "__pycache__"
                or path in self._removed
                or (self._is_real_folder(path) and self._will_be_empty(path))
            )

        return all(map(is_gone, os.listdir(os.path.join(self._root, folder))))
