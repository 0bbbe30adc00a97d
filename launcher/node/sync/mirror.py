"""Making a host's working folder match the project that `--sync` sends. This runs on a thread of the agent.

`changes.py` plans what to do. Every new file is first written to a staging folder, and only when all are complete is
the first one moved into place. The ledger, a stored list of what syncs have left, is kept true at each step.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import glob
import os
import shutil
import time
from typing import Callable, Iterator

from ..system import folder_use
from ..system.paths import folders_above
from ..system.private_dir import NodeError, write_whole
from ..system.wording import first_few
from ..wire.from_agent import Synced
from ..wire.manifest import STATE, Item, Project
from . import ledger
from .changes import Changes
from .ledger import Ledger, LedgerEntry

_FOLDER_RELEASE_TIMEOUT = 2.0  # for the agent of a job that has just ended to let go of the folder
Fetch = Callable[["list[Item]"], Iterator[bytes]]  # yields those files' contents


class Mirror:
    """One sync of the folder `root`.

    The only thing that it deletes is an earlier version of one of this project's files. Anything else that is in the
    way is set aside, in a folder `replaced-TIME`. Without `force`, it refuses to touch what may be somebody's edit or
    output.
    """

    def __init__(self, root: str, project: Project, force: bool) -> None:
        self._root, self._project, self._items, self._force = root, project, project.items, force
        self._state = os.path.join(root, STATE)
        self._staging = os.path.join(self._state, "staging-" + os.urandom(6).hex())
        self._aside = os.path.join(self._state, time.strftime("replaced-%Y%m%d-%H%M%S-") + os.urandom(2).hex())

    def run(self, fetch: Fetch) -> Synced:
        """Do the sync, and return its summary. Raises NodeError or OSError."""
        with self._locked_with_staging():
            before, last_project = ledger.read(self._root)
            changes = Changes(self._root, self._items, before, set(self._project.left_out))
            self._check(changes)
            files = [item for item in changes.write if item.kind != "folder"]
            self._stage(files, fetch)
            if changes.disturbs:  # sending takes time, in which someone may have edited a file or started a job
                self._look_again(changes, before)
                self._check(changes)
            if files:
                ledger.write(self._root, Ledger(_accepting_both(before, changes.after), last_project))
            # If the last sync came from another folder, the files to replace may be another project's, so keep them.
            of_another_project = changes.replaced if last_project != self._project.folder else []
            self._apply(changes, [path for path in of_another_project if path not in changes.conflicts])
            if (after := Ledger(changes.after, self._project.folder)) != (before, last_project) or files:
                ledger.write(self._root, after)
        aside = [*changes.older, *changes.conflicts, *(of_another_project if last_project else ())]
        size = sum(item.size for item in files)
        return Synced(len(files), size, len(changes.remove), aside[:3], len(aside), self._aside if aside else "")

    def _look_again(self, changes: Changes, before: dict[str, LedgerEntry]) -> None:
        """Update the plan for those files to replace or remove that were edited after it was made."""
        paths = {*changes.replaced, *changes.remove}
        items = [item for item in changes.write if item.path in paths]
        again = Changes(self._root, items, {path: before[path] for path in paths})
        changes.conflicts.update(again.conflicts)
        changes.remove = again.remove

    @contextlib.contextmanager
    def _locked_with_staging(self) -> Iterator[None]:
        """Hold the folder's sync lock, and provide an empty staging folder.

        Hosts that share the folder thus take turns, and the later ones find nothing to do.
        """
        os.makedirs(self._root, exist_ok=True)
        for folder in (os.path.dirname(self._state), self._state):
            if os.path.islink(folder):
                raise NodeError(f"{folder} is a link, and --sync stays inside the working folder", "Remove it.")
            os.makedirs(folder, exist_ok=True)
        with open(os.path.join(self._state, "lock"), "ab") as lock:
            # With the lock held, any other staging folder is the leftover of a sync that was cut short.
            with contextlib.suppress(OSError):  # not every file system has locks
                fcntl.flock(lock, fcntl.LOCK_EX)
                for left in glob.glob(glob.escape(self._state) + "/staging-*"):
                    shutil.rmtree(left)
            if not os.path.exists(ignore := os.path.join(self._state, ".gitignore")):
                write_whole(ignore, b"*\n")
            os.mkdir(self._staging)
            try:
                yield
            finally:
                shutil.rmtree(self._staging, ignore_errors=True)

    def _check(self, changes: Changes) -> None:
        """Raise NodeError if the plan has conflicts, or would change files under another job that runs here."""
        if changes.conflicts and not self._force:
            (path, why), *rest = changes.conflicts.items()
            more = f". Also in the way: {first_few([each for each, _ in rest], 3)}" if rest else ""
            fix = "To keep it, copy it here (launch fetch) or list it in .launchignore. --sync-force sets it aside."
            raise NodeError(f"--sync stopped, and changed nothing: {path} {why}{more}", fix)
        folders = {folder for path in changes.disturbs for folder in ("", *folders_above(path))}
        deadline = time.monotonic() + _FOLDER_RELEASE_TIMEOUT
        while any(folder_use.is_held(os.path.join(self._root, folder)) for folder in folders):
            if time.monotonic() > deadline:
                files = first_few(changes.disturbs, 3)
                cause = f"another job runs in {self._root}, and --sync would change {files} under it"
                raise NodeError(cause, "Stop that job (launch ps), or give this one its own folder with --cwd.")
            time.sleep(0.05)

    def _stage(self, files: list[Item], fetch: Fetch) -> None:
        """Fetch the files into the staging folder, each named by its place in the list."""
        space = os.statvfs(self._staging)
        if space.f_blocks and sum(item.size for item in files) > space.f_bfree * space.f_frsize:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        contents = fetch([item for item in files if item.kind == "file"])
        for number, item in enumerate(files):
            path = f"{self._staging}/{number}"
            if item.kind == "link":
                os.symlink(item.digest, path)
                continue
            content = next(contents)
            with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb", 1 << 12) as file:
                file.write(content)
                file.flush()
                os.fchmod(file.fileno(), item.mode)
                os.utime(file.fileno(), ns=(item.modified, item.modified))

    def _set_aside(self, path: str) -> None:
        os.makedirs(os.path.dirname(os.path.join(self._aside, path)), exist_ok=True)
        shutil.move(os.path.join(self._root, path), os.path.join(self._aside, path))

    def _apply(self, changes: Changes, of_another_project: list[str]) -> None:
        for path in (*changes.older, *changes.conflicts, *of_another_project):
            self._set_aside(path)
        for path in changes.disturbs:
            self._drop_bytecode(path)
        self._remove([path for path in changes.remove if not changes.conflicts.keys() & folders_above(path)])
        number = 0
        for item in changes.write:
            path = os.path.join(self._root, item.path)
            if item.kind == "folder":
                os.makedirs(path, item.mode | 0o700, exist_ok=True)
            else:
                _put_in_place(f"{self._staging}/{number}", path)
                number += 1
        for item in changes.chmod:
            os.chmod(os.path.join(self._root, item.path), item.mode)

    def _drop_bytecode(self, path: str) -> None:
        """Remove the cached bytecode of a file that is about to change.

        Python would take it for current if the new file has the old one's size and, to the second, its time: see
        _validate_timestamp_pyc in importlib/_bootstrap_external.py.
        """
        folder, name = os.path.split(os.path.join(self._root, path))
        cache = os.path.join(folder, "__pycache__")
        if name.endswith(".py") and not os.path.islink(cache):
            with contextlib.suppress(OSError):
                for compiled in glob.glob(glob.escape(f"{cache}/{name[:-3]}") + ".*.pyc"):
                    os.unlink(compiled)
                os.rmdir(cache)

    def _remove(self, paths: list[str]) -> None:
        """Set aside files that the project has dropped, and remove the folders that this empties."""
        for path in paths:
            self._set_aside(path)
        emptied = {folder for path in paths for folder in folders_above(path)}
        wanted = {item.path for item in self._items if item.kind == "folder"}
        for folder in sorted(emptied - wanted, reverse=True):
            with contextlib.suppress(OSError):  # a folder that still holds outputs stays
                os.rmdir(os.path.join(self._root, folder))


def _put_in_place(staged: str, path: str) -> None:
    try:
        os.replace(staged, path)
    except IsADirectoryError:  # `Changes` has checked that it holds only empty folders and bytecode
        shutil.rmtree(path)
        os.replace(staged, path)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        # Another disk is mounted there, so copy the file to that disk first, and then rename it.
        draft = os.path.join(os.path.dirname(path), f".launch-{os.urandom(6).hex()}")
        os.replace(shutil.copy2(staged, draft, follow_symlinks=False), path)


def _accepting_both(before: dict[str, LedgerEntry], after: dict[str, LedgerEntry]) -> dict[str, LedgerEntry]:
    """Return a ledger that accepts each file's old and new version, and so stays true if the sync is cut short."""
    both = {**before, **after}
    for path in before.keys() & after.keys():
        both[path] = LedgerEntry(sorted({*before[path].versions, *after[path].versions}), after[path].ours)
    return both
