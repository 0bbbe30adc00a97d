"""What a watched command has used: the paths that it looked at, listed and changed, and the variables that it read.

The tracer fills this in, and `prepare/conclusions.py` decides what of it the command's result depends on. All paths in
it are whole, with their links resolved. The links on the way are noted too.
"""

from __future__ import annotations

import contextlib
import os
import stat
from typing import NamedTuple

MOST_PATHS = 2_000_000
_MOST_LINKS = 40  # in one path, as in the kernel
_MOST_FILES_FOR_A_PROGRAM = 100


class Sight(NamedTuple):
    """A path as it was when the command first looked at it. `kind` is its S_IFMT, or 0 if nothing was there."""

    kind: int = 0
    size: int = 0
    modified: int = 0
    changed: int = 0
    inode: int = 0


_NOTHING = Sight()


def sight_of(path: str) -> Sight:
    try:
        found = os.stat(path)
    except OSError:
        return _NOTHING
    return Sight(stat.S_IFMT(found.st_mode), found.st_size, found.st_mtime_ns, found.st_ctime_ns, found.st_ino)


def is_no_file(path: str) -> bool:
    """Tell whether a path belongs to the kernel, and is no stored file."""
    return (path + "/").startswith(("/proc/", "/sys/", "/dev/")) and not (path + "/").startswith("/dev/shm/")


class Uses:
    """The uses of one run of a command. `unseen` says why they are not all of them, or is ""."""

    def __init__(self) -> None:
        self.unseen = ""
        self.seen: dict[str, Sight] = {}
        self.read: set[str] = set()  # those of `seen` that were opened
        self.by_whole_path: set[str] = set()  # those of `seen` that were not named from a working folder
        self.looks_upwards = False  # one was named through "..", from the folder that the command started in
        self.links: dict[str, str] = {}  # with the text of each
        self.written: set[str] = set()  # made, changed or removed by the command
        self.read_before_written: set[str] = set()
        self.wanted_folders: set[str] = set()  # those that it made, or would have made had they been missing
        self.put_in_place: set[str] = set()  # whole, by a rename or a link
        self.moved_folders: set[str] = set()  # by their new names

        self.names_in: dict[str, list[str]] = {}  # the folders that were listed, as they first were
        self.listed_for: dict[str, set[str]] = {}  # the patterns that were looked for in those. "" stands for any name
        self.modules_sought: dict[str, set[str]] = {}  # by folder: the names that Python's importer looked for
        self.top_modules: set[str] = set()

        self.was_traced = False
        self.programs: set[str] = set()  # those that it started in turn, as it named them
        self.command_lines: set[bytes] = set()  # of programs other than Python
        self.files_by_program: dict[str, set[str]] = {}  # the first ones that each of those opened
        self.variables_by_own_code: set[str] = set()
        self.variables_by_libraries: set[str] = set()
        self.may_read_any_variable = False

        self._first_folder = os.getcwd()
        self._real_folders: dict[str, str] = {"": ""}
        self._known: dict[str, bool] = {}  # the paths as they were named, and whether each was opened

    def cannot_see(self, why: str) -> None:
        self.unseen = self.unseen or why
        self.may_read_any_variable = True

    def is_news(self, path: str, is_opened: bool) -> bool:
        """Tell whether a look at a path could add anything. Most are repeats."""
        return self._known.get(path, -1) < is_opened and not is_no_file(path)

    def look(self, path: str, is_opened: bool, is_whole: bool) -> str:
        """Note that the command has asked about a path or opened it. Return the real path."""
        real = self.resolve(path)
        if len(self.seen) >= MOST_PATHS:
            self.cannot_see(f"it reads more than {MOST_PATHS:,} files")
        elif not is_no_file(real):
            # A path that was missing is looked at again, since the command may be waiting for it.
            if not self.seen.get(real, _NOTHING).kind:
                self.seen[real] = sight_of(real)
            if self.seen[real].kind:
                self._known[path] = is_opened
            if is_opened and self.seen[real].kind:
                self.read.add(real)
            if is_whole:
                self.by_whole_path.add(real)
        return real

    def opened_by(self, program: str, real: str) -> None:
        files = self.files_by_program.setdefault(program, set())
        if len(files) < _MOST_FILES_FOR_A_PROGRAM:
            files.add(real)

    def write(self, path: str, follow: bool = True) -> str:
        """Note that the command has made, changed or removed a path. Return the real path."""
        real = self.resolve(path, follow)
        if real in self.read and real not in self.written and self.seen[real].kind == stat.S_IFREG:
            self.read_before_written.add(real)
        self.written.add(real)
        return real

    def names_have_moved(self) -> None:
        """Forget where paths led, since the command has made a link or moved a folder."""
        self._real_folders, self._known = {"": ""}, {}

    def list(self, folder: str, pattern: str | None) -> None:
        """Note that a folder was listed: for a pattern, for any name if that is "", or for modules if it is None."""
        if folder not in self.names_in:
            with contextlib.suppress(OSError):
                self.names_in[folder] = os.listdir(folder)
        if pattern is not None and folder in self.names_in:
            self.listed_for.setdefault(folder, set()).add(pattern)

    def is_own(self, real: str) -> bool:
        """Tell whether the command has written a path, or moved it there with its folder."""
        if real in self.written:
            return True
        while self.moved_folders and (real := real.rpartition("/")[0]):
            if real in self.moved_folders:
                return True
        return False

    def resolve(self, path: str, follow: bool = True, links_left: int = _MOST_LINKS) -> str:
        """Return a whole path without links, as the kernel would find it, and note the links on the way."""
        folder, _, name = path.rstrip("/").rpartition("/")
        if folder not in self._real_folders:
            self._real_folders[folder] = self.resolve(folder, True, links_left).rstrip("/")
        folder = self._real_folders[folder]
        if name in ("", ".", ".."):
            self.looks_upwards |= name == ".." and folder == self._first_folder
            return (folder.rpartition("/")[0] if name == ".." else folder) or "/"
        path = f"{folder}/{name}"
        if not (follow and links_left) or is_no_file(path):
            return path
        try:
            target = os.readlink(path)
        except OSError:
            return path
        self.links.setdefault(path, target)
        return self.resolve(os.path.join(folder or "/", target), True, links_left - 1)
