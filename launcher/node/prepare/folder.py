"""Taking turns at preprocessing in a folder that several jobs and machines may share, and recording that it is done.

Both `--prepare` and `once_per_machine` use this. A job's turn is a file lock together with a claim, a file that shows
other jobs who is at work (`claims.py`). A free lock does not mean finished work, so success is recorded by a marker,
`done.json`, which is renamed into place. Every method may block.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import socket
import time
from typing import Callable

from ..system import nfs
from ..system.digests import digest
from ..system.private_dir import NodeError
from ..system.procs import boot_id, since_boot
from . import markers, visibility
from .claims import CLAIM_TIMEOUT, Claims, locks_outlive_hosts, try_lock
from .markers import MARKER_VERSION, Claim, Marker


def back_off(waited: float) -> None:
    """Sleep before the next try, for longer the more seconds have been `waited`.

    Short waits thus end promptly, and long ones ask little of the server. Up to a quarter is added at random, so that
    waiters do not all try at the same moment.
    """
    time.sleep(min(0.05 + waited / 10, 4) * (1 + os.urandom(1)[0] / 1024))


class SharedFolder:
    """One job's access to the lock, the claims and the marker of one piece of preprocessing.

    `path` holds those files, and `output` the user's, if that is known. `owner` names this job to others. A worker
    calls `lock`, `begin_work`, `end_work`, `mark` and `unlock`, in that order.
    """

    def __init__(
        self, path: str, output: str | None, owner: str, say: Callable[[str, bool], object],
        patience: float = Claim.patience,
    ) -> None:  # fmt: skip
        self.path, self._output, self._owner, self._say = path, output, owner, say
        self.claims = Claims(path, path, owner, self._tell, patience)
        # The work may begin by removing its output folder, and our claim with it. So a second claim lies beside that
        # folder, in `_beside`. That is "" if the output is unknown, or is a mount point.
        real = os.path.realpath(output or "/")
        parent, name = ("", "") if os.path.ismount(real) else os.path.split(real)
        self._beside = parent and os.path.join(parent, f".launch-work-{digest(name, os.path.basename(path))}")
        self._claims_beside = Claims(self._beside, path, owner, self._tell, patience)
        # Called with a description of what `lock` waits for, and with "" once the wait is over.
        self.on_waiting: Callable[[str], object] = lambda _: None
        self.lock_fd = -1
        self.waited = False  # whether `lock` has had to wait
        self._marker = os.path.join(path, "done.json")
        self._said: set[str] = set()  # each line is shown only once

    def marker(self) -> Marker | None:
        """Return the marker of finished work, or None if there is none. It may be another release's."""
        return markers.read(Marker, self._marker)

    def begin_work(self) -> None:
        """Remove the marker, since the old result is about to be overwritten, and put a claim beside the output."""
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._marker)
        if self._beside:
            with contextlib.suppress(OSError):  # the parent may be another user's
                os.makedirs(self._beside, exist_ok=True)
                self._claims_beside.make("work")

    def end_work(self) -> None:
        """Put our claim back, if the work has removed it.

        Raises NodeError if the result cannot be trusted after that.
        """
        if self.claims.is_in_place("work"):
            return
        self.claims.withdraw("work")
        if self._output and not os.path.isdir(self._output):
            cause = f"{self._output} vanished while this job was preprocessing into it"
            raise NodeError(cause, "Do not remove that folder meanwhile, and run the job again.")
        os.makedirs(self.path, exist_ok=True)
        self.claims.make("work")
        if self.marker() or self.claims.of_others("work"):
            cause = f"this job's claim in {self.path} vanished while it worked, and another job worked there too"
            raise NodeError(cause, "Keep that folder's .launch when you empty it, and redo the work.")

    def new_marker(self, fingerprint: str, signed: bool = False) -> Marker:
        """Make a marker with a new token. A `signed` one also says by which process the work was finished, and when."""
        marker = Marker(MARKER_VERSION, os.urandom(8).hex(), fingerprint, self._owner)
        if signed:
            marker.host, marker.pid, marker.boot, marker.at = socket.gethostname(), os.getpid(), boot_id(), since_boot()
        return marker

    def mark(self, marker: Marker) -> None:
        """Record that the work is finished."""
        if self._output:
            visibility.publish(self._output)
        markers.write(self._marker, marker)
        visibility.note_as_seen(self._marker, marker.token)

    def catch_up(self, token: str) -> None:
        """Wait until NFS's caches on this machine hide none of the work whose marker has this token."""
        if self._output:
            visibility.catch_up(self._output, self._marker, token, self._tell)

    def lock(self) -> None:
        """Wait until no other job works here, and take the turn.

        Claims are looked at first, since opening a dead host's lock file blocks on NFS 4.
        """
        self.on_waiting(f"the lock in {self.path}")
        began = claimed_at = time.monotonic()
        while (holders := self._holders()) or not self._take_turn(time.monotonic() - claimed_at):
            self.waited = True
            waited = time.monotonic() - began
            if holders:
                claimed_at = time.monotonic()
            # A job that holds the lock without a claim may only be reading the marker, so wait longer before saying so.
            if waited > (0.3 if holders else 3):
                who = ", ".join(map(str, holders)) or "another process"
                self.on_waiting(f"the preprocessing of {who}")
                self._tell(f"waiting for {who}, which is preprocessing in {self.path}")
            back_off(waited)
        self.on_waiting("")

    def _holders(self) -> list[Claim]:
        """Return the claims of other jobs that work here.

        The claims beside the output are checked first. Checking inside the output makes a temporary file there, and a
        worker that is just removing that folder could fail on it.
        """
        if self._beside:
            nfs.revalidate(os.path.dirname(self._beside))
            if os.path.isdir(self._beside) and (holders := self._claims_beside.of_others("work")):
                return holders
        return self.claims.of_others("work")

    def _take_turn(self, unclaimed_for: float) -> bool:
        """Try once to get the lock and make our claim. No other claim has been seen for `unclaimed_for` seconds."""
        os.makedirs(self.path, exist_ok=True)
        path = os.path.join(self.path, "lock")
        self.lock_fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        is_free = try_lock(self.lock_fd, fcntl.LOCK_EX) is not False
        if is_free:
            self.claims.make("work")
            if not self._holders():
                return True
        self.unlock()
        if not is_free and unclaimed_for > CLAIM_TIMEOUT and locks_outlive_hosts(self.path):
            # A dead host must have left the lock, and removing the file gets rid of it. Two jobs may then lock
            # different files of this name, but their claims still keep them apart.
            with contextlib.suppress(OSError):
                os.unlink(path)
        return False

    def unlock(self) -> None:
        self._withdraw_from_work()
        fd, self.lock_fd = self.lock_fd, -1
        if fd >= 0:
            try_lock(fd, fcntl.LOCK_UN)
            with contextlib.suppress(OSError):  # another host may have removed it
                os.close(fd)

    def release(self) -> None:
        """Withdraw all of this job's claims, as it ends."""
        self.claims.withdraw("use")
        self._withdraw_from_work()

    def _withdraw_from_work(self) -> None:
        self._claims_beside.withdraw("work")
        with contextlib.suppress(OSError):
            os.rmdir(self._beside)
        self.claims.withdraw("work")

    def _tell(self, text: str, warning: bool = False) -> None:
        if text not in self._said:
            self._said.add(text)
            self._say(text, warning)
