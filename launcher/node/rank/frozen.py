"""Making a Python process take part in frozen code: it notes what it writes, and is served the files held back.

The agent writes a table of those files, and names it in a variable. The shim calls `join` in each rank and in
preprocessing, and a worker that multiprocessing starts afresh is made to. While a file is held back, any other Python
that the job starts does so too, through `startup/sitecustomize.py`.

A module may also be edited after the table was written, and be imported hours later. The process then asks the agent
about it, and waits for a new table.
"""

from __future__ import annotations

import marshal
import os
import sys
from time import monotonic, sleep

from ..location import NODE_FOLDER
from . import journal
from .journal import canonical, stamp_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .held_files import HeldFiles

VARIABLE = "_LAUNCH_FROZEN"  # the path of the table
STAMPS_ENDING = ".code"  # of the file beside the table that has the stamp of each frozen module
STARTUP_FOLDER = os.path.join(NODE_FOLDER, "rank", "startup")
FOR_GOOD = "*"  # in place of a stamp: the agent's answer holds for any version of the file
_ANSWER_TIMEOUT = 10.0
_SKEW = 5.0  # by which a file's time may lag behind our clock


class _Member:
    """This process's part, once it has found the table at `path`."""

    def __init__(self, path: str, journal_address: tuple[str, str]) -> None:
        self.path, self.journal = path, journal.Journal(*journal_address)
        self.held: HeldFiles | None = None
        self._written_at = 0.0  # when the files were last compared
        self._answers: dict[str, str] = {}  # by path: the stamp about which the agent has been asked
        self._stamps: dict[str, str] = {}
        self._loaded: set[str] = set()
        self.journal.watch()
        self._look_at_each_import(sys.modules["_frozen_importlib_external"].SourceFileLoader)

    def read_the_table(self) -> bool:
        """Serve what the table has by now, and tell whether it is still there."""
        if not (found := _load(self.path)):
            return False
        _, self._written_at, table, self._answers = found
        if table and not self.held:
            from . import held_files

            self.held = held_files.HeldFiles()
            self.held.install()
            self.journal.before_a_change = self.held.save_the_edit
        if self.held:
            self.held.use(table)
        return True

    def _look_at_each_import(self, loader_class: Any) -> None:
        """Wrap the method by which a loader asks for a source's time, which is the first thing that it does.

        If that raises OSError, the loader neither reads nor writes __pycache__, which belongs to the live file. See
        `SourceLoader.get_code` in importlib/_bootstrap_external.py.
        """
        plain = loader_class.path_stats

        def path_stats(loader: object, path: str) -> object:
            found = plain(loader, path)
            if path not in self._loaded:  # a script that loads a module again wants the edit
                self._loaded.add(path)
                if found["mtime"] > self._written_at - _SKEW or (self.held and self.held.knows(path)):
                    self.ask_if_edited(path)
            if self.held and self.held.copy_of(path):
                raise OSError
            return found

        loader_class.path_stats = path_stats

    def ask_if_edited(self, path: str) -> None:
        """Have the agent decide on a module that has changed since it last looked, and wait for that."""
        self._stamps = self._stamps or _load(self.path + STAMPS_ENDING) or {}
        path = canonical(path)
        if path not in self._stamps or (stamp := stamp_of(path)) == self._stamps[path]:
            return
        deadline, has_asked = monotonic() + _ANSWER_TIMEOUT, False
        while self.read_the_table() and self._answers.get(path) not in (stamp, FOR_GOOD):
            if monotonic() > deadline or stamp_of(path) != stamp:
                return
            if not has_asked:
                self.journal.add(journal.ASKS, path)
            has_asked = True
            sleep(0.02)


def _load(path: str) -> Any:
    try:
        with sys.modules["_io"].FileIO(path) as file:
            return marshal.loads(file.readall())
    except OSError:
        return None


def copies(env: dict[str, str]) -> dict[str, str]:
    """Return what a process with these variables is served by now: for each live path a copy, or "" if it is hidden."""
    table: dict[str, tuple[str, str]] = (_load(env[VARIABLE]) or (None, 0.0, {}))[2] if VARIABLE in env else {}
    return {os.path.realpath(path): copy for path, (copy, _) in table.items()}


_member: _Member | None = None


def table_path() -> str:
    return _member.path if _member else ""


def join(script: str = "", path: str = "", is_the_shim: bool = False) -> None:
    """Read the table at `path`, or at that of the variable, if there is one. `script` is about to be run."""
    global _member
    path = path or os.environ.get(VARIABLE, "")
    if not _member and (found := _load(path)):
        _member = _Member(path, found[0])
    if _member:
        if is_the_shim:
            _member.journal.add(journal.WATCHED, "")
        _member.read_the_table()
    if not (_member and _member.held):
        os.environ.pop(VARIABLE, None)  # the script's environment is then as it would be without us
    if _member and script:
        _member.ask_if_edited(script)


def join_as_a_child() -> None:
    """Join as Python starts. `python SCRIPT` reads its script from C, so if that is held back, start a runner."""
    script = sys.argv[0] if getattr(sys, "argv", None) and sys.argv[0].endswith(journal.CODE_ENDING) else ""
    join(script)
    if script and _member and _member.held and _member.held.copy_of(script):
        with open("/proc/self/cmdline", "rb") as file:
            words = list(map(os.fsdecode, file.read().split(b"\0")[:-1]))
        runner = os.path.join(STARTUP_FOLDER, "launch_held_script.py")
        os.execv(sys.executable, [sys.executable, *words[1 : -len(sys.argv)], runner, *sys.argv])
