"""What each system call that names a path means: a look, a read, a listing or a change. The tracer asks this."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
import struct
from typing import Callable

from ..system import mounts
from .pythons import NOTE_PREFIX, Pythons, is_python
from .tracee import Tracee
from .uses import Uses, is_no_file, sight_of

AtReturn = Callable[[int], object]  # takes the call's result

_LOOKS = (
    "stat",
    "lstat",
    "newfstatat",
    "statx",
    "access",
    "faccessat",
    "faccessat2",
    "readlink",
    "readlinkat",
    "chdir",
)
# In these calls, each path comes after the descriptor of the folder from which it counts.
_FROM_A_FOLDER = (
    "openat", "openat2", "newfstatat", "statx", "faccessat", "faccessat2", "readlinkat", "renameat", "renameat2",
    "linkat", "symlinkat", "mkdirat", "mknodat", "unlinkat", "utimensat",
)  # fmt: skip
_INTERRUPTED = range(-516, -511)  # ERESTARTSYS and its kin: the kernel will make the call again


class FileCalls:
    """Notes calls in a `Uses`."""

    def __init__(self, uses: Uses, pythons: Pythons) -> None:
        self._uses, self._pythons = uses, pythons
        self._network_devices = mounts.network_devices()
        self._folders: set[str] = set()  # those in which a call has been seen to return
        self._local_folders: set[str] = set()

    def on_call(self, thread: Tracee, name: str, arguments: list[int]) -> AtReturn | None:
        """Take in a call at its entry. Return what to do when it returns, or None if that is of no interest."""
        if name.startswith("getdents"):
            return self._on_listing(thread, thread.opened_as(arguments[0]))
        if name.startswith("symlink"):
            arguments = arguments[1:]  # the first is the link's text

        def take_path() -> tuple[str, bool]:
            if name in _FROM_A_FOLDER:
                folder_fd = arguments.pop(0)
                return thread.path(arguments.pop(0), folder_fd)
            return thread.path(arguments.pop(0))

        path, is_whole = take_path()
        if not path:
            return None
        if path.startswith(NOTE_PREFIX):
            self._pythons.on_note(thread, path)
            return None
        if name in _LOOKS:
            return self._on_look(thread, path, False, is_whole)
        if name.startswith(("open", "creat")):
            if name == "openat2":
                arguments = [*struct.unpack("Q", thread.read(arguments[0], 8).ljust(8, b"\0"))]
            return self._on_open(thread, path, os.O_WRONLY if name == "creat" else arguments[0], is_whole)
        if name.startswith(("rename", "link")):
            return self._on_new_name(path, is_whole, take_path()[0], is_moved=name.startswith("rename"))
        return lambda result: self._on_change(name, path, result)

    def _on_look(self, thread: Tracee, path: str, is_opened: bool, is_whole: bool) -> AtReturn | None:
        def at_return(result: int) -> None:
            if result in _INTERRUPTED:
                return
            real = self._uses.look(path, is_opened and result >= 0, is_whole)
            self._note_if_local(path.rpartition("/")[0])
            if is_opened and real in self._uses.read:
                self._on_read(thread, real)

        if "/__pycache__/" in path or not self._uses.is_news(path, is_opened):
            return None
        if path.rpartition("/")[0] not in self._local_folders:
            return at_return
        at_return(0)  # no server is waited for, so the second stop can be saved
        return None

    def _note_if_local(self, folder: str) -> None:
        if folder not in self._folders:
            self._folders.add(folder)
            with contextlib.suppress(OSError):
                if os.stat(folder + "/").st_dev not in self._network_devices:
                    self._local_folders.add(folder)

    def _on_read(self, thread: Tracee, real: str) -> None:
        kind = self._uses.seen[real].kind
        if kind == stat.S_IFIFO and not self._uses.is_own(real):
            self._uses.cannot_see(f"it reads the pipe {real}")
        elif kind == stat.S_IFREG and not is_python(program := thread.program()):
            self._uses.opened_by(program, real)

    def _on_open(self, thread: Tracee, path: str, flags: int, is_whole: bool) -> AtReturn | None:
        mode = flags & os.O_ACCMODE
        if mode == os.O_RDONLY and not flags & os.O_CREAT:
            return self._on_look(thread, path, not flags & os.O_PATH, is_whole)
        if is_no_file(path) or flags & os.O_TMPFILE == os.O_TMPFILE:
            return None

        def at_return(result: int) -> None:
            # Opening for both is still reading, as sqlite does it, unless the file is empty by now.
            if mode != os.O_WRONLY and not flags & os.O_TRUNC and (result < 0 or sight_of(path).size):
                self._uses.look(path, result >= 0, is_whole)
            if result >= 0:
                self._uses.write(path)

        return at_return

    def _on_listing(self, thread: Tracee, folder: str) -> AtReturn | None:
        if not folder.startswith("/") or is_no_file(folder):
            return None
        pattern, uses = self._pythons.purpose_of_listing(thread, folder), self._uses
        if folder in uses.names_in and (pattern is None or pattern in uses.listed_for.get(folder, ())):
            return None
        return lambda _: uses.list(folder, pattern)

    def _on_new_name(self, old: str, is_whole: bool, new: str, is_moved: bool) -> AtReturn:
        """Take in a rename or a hard link. Either hands on the old file's content, and so counts as reading it."""
        uses = self._uses
        if not (os.path.islink(old) or uses.resolve(old, follow=False) in uses.written):
            uses.look(old, True, is_whole)

        def at_return(result: int) -> None:
            if result < 0 or not new:
                return
            if is_moved:
                uses.write(old, follow=False)
            real = uses.write(new, follow=False)
            uses.put_in_place.add(real)
            if os.path.islink(real) or os.path.isdir(real):
                uses.moved_folders.add(real)
                uses.names_have_moved()

        return at_return

    def _on_change(self, name: str, path: str, result: int) -> None:
        if name.startswith("mkdir") and result in (0, -errno.EEXIST):
            self._uses.wanted_folders.add(self._uses.resolve(path))
        if result >= 0:
            self._uses.write(path, follow=name in ("truncate", "utimensat"))
            if name.startswith("symlink"):
                self._uses.names_have_moved()
