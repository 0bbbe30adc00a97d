"""Locks, claims and the marker of finished work, in a folder that several jobs and machines may share.

A free lock does not mean finished work, so success is a marker renamed into place. A held lock is not the only
guard either, since NFS and Lustre can be mounted with none, or with one for each client. So each job also leaves
a claim: a file that it keeps locked and touches every second. Every method may block.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import socket
import threading
import time
from typing import Callable

from ..system.private_dir import NodeError
from ..system.procs import boot_id, since_boot
from ..wire.records import dumps
from . import markers
from .markers import MARKER_VERSION, Claim, Marker

LEASE = 15.0  # a claim that no lock vouches for is dead after this long untouched
_LOCKS_FAIL = "file locks do not work in {}, so jobs take turns by files that expire after {:.0f} s"


def refresh(folder: str) -> list[str]:
    """List a folder as the file server has it: a change of our own makes an NFS client drop what it has cached."""
    with contextlib.suppress(OSError):
        path = os.path.join(folder, f".launch-{os.urandom(6).hex()}")
        os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
        os.unlink(path)
    try:
        return os.listdir(folder)
    except OSError:
        return []


def _try_lock(fd: int, how: int) -> bool | None:
    """Return whether we got the lock, or None where the file system has none."""
    try:
        fcntl.flock(fd, how | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    except OSError:
        return None
    return True


class SharedFolder:
    def __init__(self, path: str, owner: str, say: Callable[[str, bool], object]) -> None:
        self.path, self._owner, self._say = path, owner, say
        self.lock_fd = -1
        self.waited = False
        self._claims: dict[str, tuple[str, int]] = {}
        self._said: set[str] = set()
        self._locks_work = True
        self._guard = threading.Lock()

    def marker(self) -> Marker | None:
        marker = markers.read(Marker, os.path.join(self.path, "done.json"))
        return marker if marker and marker.version == MARKER_VERSION else None

    def unmark(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(os.path.join(self.path, "done.json"))

    def mark(self, fingerprint: str, signed: bool = False) -> str:
        """Record that the work is finished. A `signed` marker also says by which process, and when."""
        if not os.path.exists(self._claims["work"][0]):
            cause = f"this job's claim in {self.path} vanished while it worked"
            raise NodeError(cause, "Do not remove that folder while preprocessing, and run the job again.")
        marker = Marker(MARKER_VERSION, os.urandom(8).hex(), fingerprint, self._owner)
        if signed:
            marker.host, marker.pid, marker.boot, marker.at = socket.gethostname(), os.getpid(), boot_id(), since_boot()
        markers.write(os.path.join(self.path, "done.json"), marker)
        return marker.token

    def lock(self) -> None:
        """Wait until no other job works here."""
        os.makedirs(self.path, exist_ok=True)
        self.lock_fd = os.open(os.path.join(self.path, "lock"), os.O_RDWR | os.O_CREAT, 0o666)
        began = time.monotonic()
        while True:
            if _try_lock(self.lock_fd, fcntl.LOCK_EX) is not False and not self.claimants("work"):
                self.claim("work")
                if not self.claimants("work"):
                    return
                self._withdraw("work")
            _try_lock(self.lock_fd, fcntl.LOCK_UN)
            self.waited = True
            if time.monotonic() > began + 0.3:  # a job that only reads the marker is not worth a word
                holders = ", ".join(map(str, self.claimants("work")))
                if holders or time.monotonic() > began + 3:
                    self._tell(f"waiting for {holders or 'another process'}, which is preprocessing in {self.path}")
            time.sleep(0.05 + os.urandom(1)[0] / 2000)

    def unlock(self) -> None:
        self._withdraw("work")
        if self.lock_fd >= 0:
            _try_lock(self.lock_fd, fcntl.LOCK_UN)
            os.close(self.lock_fd)
            self.lock_fd = -1

    def release(self) -> None:
        self._withdraw("use")
        self._withdraw("work")

    def claim(self, role: str) -> None:
        """Show other jobs that this one is at "work" here, or makes "use" of the result."""
        path = os.path.join(self.path, f"{role}-{os.urandom(6).hex()}.claim")
        fd = os.open(path + ".tmp", os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
        with open(path + ".tmp", "r+b") as again:
            self._locks_work = bool(_try_lock(fd, fcntl.LOCK_EX)) and _try_lock(again.fileno(), fcntl.LOCK_EX) is False
        if not self._locks_work:
            self._tell(_LOCKS_FAIL.format(self.path, LEASE), warning=True)
        claim = Claim(self._owner, socket.gethostname(), os.getpid(), self._locks_work and self._lock_domain(fd))
        os.write(fd, dumps(claim).encode())
        os.fsync(fd)
        os.rename(path + ".tmp", path)
        self._claims[role] = path, fd
        threading.Thread(target=self._keep_fresh, args=(role, path), daemon=True).start()

    def claimants(self, role: str) -> list[Claim]:
        """Return the live claims of others, and clear the dead ones away."""
        own = {path for path, _ in self._claims.values()}
        names = (name for name in refresh(self.path) if name.startswith(role) and name.endswith(".claim"))
        paths = (os.path.join(self.path, name) for name in names)
        claims = ((path, markers.read(Claim, path)) for path in paths if path not in own)
        return [claim for path, claim in claims if claim and self._alive(path, claim)]

    def _alive(self, path: str, claim: Claim) -> bool:
        first_seen = None
        with contextlib.suppress(FileNotFoundError):
            while True:
                with open(path, "rb") as file:  # opening makes NFS fetch the attributes anew
                    free = _try_lock(file.fileno(), fcntl.LOCK_SH)
                    touched = os.fstat(file.fileno()).st_mtime
                    conclusive = free and claim.locks == self._lock_domain(file.fileno())
                if free is False:
                    return True
                os.utime(self.lock_fd)  # the server's clock, not ours
                if conclusive or os.fstat(self.lock_fd).st_mtime - touched > LEASE:
                    break
                if first_seen is None:
                    first_seen = touched, time.monotonic()
                elif touched != first_seen[0]:
                    self._tell(_LOCKS_FAIL.format(self.path, LEASE), warning=True)
                    return True
                elif time.monotonic() > first_seen[1] + LEASE:
                    break
                elif time.monotonic() > first_seen[1] + 2:
                    self._tell(f"waiting up to {LEASE:.0f} s to see whether {claim} is still alive")
                time.sleep(0.1)
            with contextlib.suppress(PermissionError):
                os.unlink(path)
        return False

    @staticmethod
    def _lock_domain(fd: int) -> str:
        """Within one mount of one kernel, a free lock proves that its holder is gone."""
        return f"{boot_id()}:{os.fstat(fd).st_dev}"

    def _keep_fresh(self, role: str, path: str) -> None:
        while True:
            time.sleep(1)
            with self._guard, contextlib.suppress(OSError):
                current, fd = self._claims.get(role, ("", -1))
                if current != path:
                    return
                os.utime(fd)

    def _withdraw(self, role: str) -> None:
        with self._guard:
            if role in self._claims:
                path, fd = self._claims.pop(role)
                os.close(fd)  # first, or NFS would keep the file under another name
                with contextlib.suppress(OSError):
                    os.unlink(path)

    def _tell(self, text: str, warning: bool = False) -> None:
        if text not in self._said:
            self._said.add(text)
            self._say(text, warning)
