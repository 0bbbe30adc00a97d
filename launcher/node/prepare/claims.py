"""Claims: files by which jobs show each other that they preprocess in a folder, or use what is there.

A held lock cannot be the only guard, since NFS and Lustre can be mounted with no locks, or with locks that only one
client sees (`local_lock` in nfs(5)). So a job keeps its claim locked, and also touches it every second. Other jobs go
by the lock where they can trust it, and by the time otherwise. Everything here may block.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import socket
import threading
import time
from typing import Callable

from ..system import nfs
from ..system.procs import boot_id
from ..wire.records import dumps
from . import markers
from .markers import Claim

CLAIM_TIMEOUT = 15.0  # seconds untouched after which a claim is dead, unless its lock shows otherwise
_LOCKS_FAIL = "file locks do not work in {}, so jobs take turns by files that expire after {:.0f} s"


def server_time(folder: str) -> float:
    """Read the file server's clock by making a file.

    Making the file also has an NFS client list the folder anew: see "Directory entry caching" in nfs(5).
    """
    path = os.path.join(folder, f".launch-{os.urandom(6).hex()}")
    try:
        fd = os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600)
    except OSError:
        return time.time()
    try:
        return os.fstat(fd).st_mtime
    finally:
        os.close(fd)
        with contextlib.suppress(OSError):
            os.unlink(path)


def list_afresh(folder: str) -> tuple[list[str], float]:
    """List a folder as the file server has it, and return the time there too."""
    now = server_time(folder)
    try:
        return os.listdir(folder), now
    except OSError:
        return [], now


def try_lock(fd: int, how: int) -> bool | None:
    """Return whether we got the lock, or None where the file system has none."""
    try:
        fcntl.flock(fd, how | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    except OSError:
        return None
    return True


def locks_outlive_hosts(folder: str) -> bool:
    """Tell whether the folder's file server keeps the locks of a host that has died, as NFS 3 does."""
    mount = nfs.mount_of(folder)
    return bool(mount and mount.is_stateless)


class Claims:
    """This job's claims in the folder `path`, and its view of other jobs' claims there.

    `patience` is for how many seconds our claims may go untouched before other jobs take this host for dead. `tell`
    shows the user a line, and its second argument says whether that is a warning. `shown` is the folder's name in those
    lines.
    """

    def __init__(self, path: str, shown: str, owner: str, tell: Callable[[str, bool], object], patience: float) -> None:
        self._shown = shown
        self._path, self._owner, self._tell, self._patience = path, owner, tell, patience
        self._own: dict[str, tuple[str, int]] = {}  # by role: our claim's path, and its locked descriptor
        # By the path of another job's claim: its modification time, and when we first saw that time.
        self._first_seen: dict[str, tuple[float, float]] = {}
        self._own_lock = threading.Lock()  # keeps `withdraw` from closing a claim while its thread touches it

    def is_in_place(self, role: str) -> bool:
        """Tell whether our claim's file still exists."""
        nfs.revalidate(self._path)
        return os.path.exists(self._own[role][0])

    def make(self, role: str) -> None:
        """Show other jobs that this one is at "work" here, or makes "use" of the result."""
        path = os.path.join(self._path, f"{role}-{os.urandom(6).hex()}.claim")
        fd = os.open(path + ".tmp", os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
        # Locks work here if we get one, and a second one on the same file is then refused.
        with open(path + ".tmp", "r+b") as again:
            locks_work = bool(try_lock(fd, fcntl.LOCK_EX)) and try_lock(again.fileno(), fcntl.LOCK_EX) is False
        if not locks_work:
            self._tell(_LOCKS_FAIL.format(self._shown, CLAIM_TIMEOUT), True)
        claim = Claim(self._owner, socket.gethostname(), os.getpid(), locks_work and _lock_domain(fd), self._patience)
        os.write(fd, dumps(claim).encode())
        os.fsync(fd)
        os.rename(path + ".tmp", path)
        self._own[role] = path, fd
        threading.Thread(target=self._keep_fresh, args=(role, path), daemon=True).start()

    def withdraw(self, role: str) -> None:
        with self._own_lock:
            if role in self._own:
                path, fd = self._own.pop(role)
                # Close before unlinking, or NFS keeps the file under another name: "silly renamed" in unlink(2).
                os.close(fd)
                with contextlib.suppress(OSError):
                    os.unlink(path)

    def of_others(self, role: str) -> list[Claim]:
        """Return other jobs' live claims in this role, and remove the dead ones."""
        own = {path for path, _ in self._own.values()}
        names, now = list_afresh(self._path)
        paths = (os.path.join(self._path, name) for name in names if name.startswith(role) and name.endswith(".claim"))
        claims = ((path, markers.read(Claim, path)) for path in paths if path not in own)
        return [claim for path, claim in claims if claim and self._is_alive(path, claim, now)]

    def _is_alive(self, path: str, claim: Claim, now: float) -> bool:
        try:
            while (alive := self._look_at(path, claim, now)) is None:
                time.sleep(0.25)
            if not alive:
                with contextlib.suppress(PermissionError):
                    os.unlink(path)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ESTALE):  # its owner has just removed it
                raise
            return False
        return alive

    def _look_at(self, path: str, claim: Claim, now: float) -> bool | None:
        """Tell whether a claim's owner is alive, or return None while that cannot be told.

        `now` is by the server's clock.
        """
        with open(path, "rb") as file:  # this makes NFS fetch the attributes anew: "close-to-open" in nfs(5)
            is_unlocked = try_lock(file.fileno(), fcntl.LOCK_SH)
            touched = os.fstat(file.fileno()).st_mtime
            is_lock_reliable = claim.locks == _lock_domain(file.fileno())
        if is_unlocked is False:
            return is_lock_reliable or self._is_remote_holder_alive(claim, now - touched)
        if (is_unlocked and is_lock_reliable) or now - touched > CLAIM_TIMEOUT:
            return False
        # The lock tells nothing, so watch whether the owner still touches the file.
        before, since = self._first_seen.setdefault(path, (touched, time.monotonic()))
        if touched != before:
            self._first_seen[path] = touched, time.monotonic()
            self._tell(_LOCKS_FAIL.format(self._shown, CLAIM_TIMEOUT), True)
            return True
        if time.monotonic() > since + 2:
            self._tell(f"waiting up to {CLAIM_TIMEOUT:.0f} s to see whether {claim} is still alive", False)
        return False if time.monotonic() > since + CLAIM_TIMEOUT else None

    def _is_remote_holder_alive(self, claim: Claim, untouched_for: float) -> bool:
        """Judge a claim that is locked from another host. That host may have died and left its lock behind."""
        if untouched_for > claim.patience and locks_outlive_hosts(self._path):
            self._tell(f"{claim} has been silent for over {claim.patience:.0f} s, and counts as dead", True)
            return False
        if untouched_for > CLAIM_TIMEOUT:
            self._tell(f"{claim} has fallen silent. If its host is dead, its lock in {self._shown} will expire", False)
        return True

    def _keep_fresh(self, role: str, path: str) -> None:
        """Touch one of our claims every second, until it is withdrawn. This runs on a thread of its own."""
        while True:
            time.sleep(1)
            with self._own_lock, contextlib.suppress(OSError):
                current, fd = self._own.get(role, ("", -1))
                if current != path:
                    return
                os.utime(fd)


def _lock_domain(fd: int) -> str:
    """Name the kernel and the mount through which a file is open.

    A lock that was taken in the same domain as ours is reliable: it is held for just as long as its holder lives.
    """
    return f"{boot_id()}:{os.fstat(fd).st_dev}"
