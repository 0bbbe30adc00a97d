"""Noting the files that this process opens through Python while `once_per_machine` calls its function.

Python's audit events tell that. They do not show what native code or another process opens.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from typing import Any, Iterator

from ..observe.uses import is_no_file
from . import path_kinds

_STARTS_A_PROCESS = ("subprocess.Popen", "os.system", "os.fork", "os.posix_spawn")


class OpenedFiles:
    """Whole paths, by how they were used."""

    def __init__(self) -> None:
        self.read: set[str] = set()
        self.listed: set[str] = set()
        self.written: set[str] = set()
        self.appended_to: set[str] = set()
        self.has_started_a_process = False

    def on_event(self, event: str, arguments: Any) -> None:
        if event == "open":
            flags = arguments[2]
            is_read = flags & os.O_ACCMODE == os.O_RDONLY
            _add(self.read if is_read else self.appended_to if flags & os.O_APPEND else self.written, arguments[0])
        elif event in ("os.rename", "os.link", "os.symlink"):
            _add(self.written, arguments[1])
        elif event in ("os.listdir", "os.scandir") and "importlib" not in sys._getframe(2).f_code.co_filename:
            _add(self.listed, arguments[0] or ".")
        elif event == "sqlite3.connect":
            _add(self.written, arguments[0])
        elif event in _STARTS_A_PROCESS:
            self.has_started_a_process = True


def _add(paths: set[str], name: Any) -> None:
    with contextlib.suppress(TypeError, OSError):  # a descriptor, or a working folder that is gone
        path = os.path.abspath(os.fsdecode(name))
        if not (is_no_file(path) or path_kinds.never_counts(path) or path_kinds.is_installed(path)):
            paths.add(path)


_noting: list[OpenedFiles] = []


def _on_event(event: str, arguments: Any) -> None:
    for opened in _noting:
        opened.on_event(event, arguments)


@functools.lru_cache(maxsize=None)
def _add_the_hook_once() -> None:
    sys.addaudithook(_on_event)  # it cannot be removed


@contextlib.contextmanager
def noting(opened: OpenedFiles) -> Iterator[None]:
    _add_the_hook_once()
    _noting.append(opened)
    try:
        yield
    finally:
        _noting.remove(opened)
