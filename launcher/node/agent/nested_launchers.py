"""Keeps a job from running once for each rank, as it would if every rank started torchrun or another launcher.

The agent learns of such a launcher in two ways. One that is called inside a rank asks first, and so does launch itself
(rank/nesting.py). One that is a process of its own is seen during its imports (system/lookout.py). Either is reported
to the controller, which stops the job if other ranks start the same one. Meanwhile it is held for a moment. If nothing
comes of it, as when rank 0 alone starts an evaluation, it goes on.
"""

from __future__ import annotations

import contextlib
import json
import os
import select
import signal
import socket
import struct
import threading
import time
from typing import Mapping, NamedTuple

from ..processes.child import Child
from ..rank import nesting
from ..system import procs
from ..system.lookout import Lookout, Sighting, lineage
from ..wire.from_agent import StartsLauncher
from ..wire.outbox import Outbox
from . import nested_job

_HOLD_SECONDS = 3.0  # the time for the other ranks to get as far, and for the controller to answer
_SIGNAL_SECONDS = 0.5  # the time for a stop's signal to reach a rank
# Seconds between looks. A program without the shim may call torchrun as a function, which shows only very late.
# So such ranks get quick looks for their first minutes, when nearly all of those calls come.
_PERIOD, _QUICK_PERIOD, _QUICK_SECONDS = 0.5, 0.1, 120.0


class _Held(NamedTuple):
    """A launcher that waits: for an answer on `line`, or without one, stopped by SIGSTOP."""

    pid: int
    line: socket.socket | None
    rank: Child
    job: str
    until: float


class NestedLaunchers:
    """Follows one attempt, on a thread of its own, since reading another process's command line may block.

    `ranks` has the variables with which each rank starts. `folder` is the agent's own, and gets the socket.
    """

    def __init__(self, outbox: Outbox, ranks: Mapping[Child, Mapping[str, str]], folder: str) -> None:
        self._outbox, self._ranks, self._folder = outbox, ranks, folder
        self._lookout = Lookout()
        self._held: list[_Held] = []
        self._started_by: dict[str, set[int]] = {}  # by job, the ranks that have started it
        self._doubled: set[str] = set()  # the jobs that this host's ranks alone would run more than once
        self._stopped_at = float("inf")  # when a rank was first seen to be stopping
        self._is_over = False
        self._listener = socket.socket(socket.AF_UNIX)

    def begin(self) -> None:
        """Start listening and looking. It may block."""
        with contextlib.suppress(OSError):
            os.unlink(os.path.join(self._folder, nesting.SOCKET))
        with contextlib.suppress(OSError):  # then ranks cannot ask, and the looks still find most launchers
            folder = os.open(self._folder, os.O_RDONLY)
            try:
                self._listener.bind(f"/proc/self/fd/{folder}/{nesting.SOCKET}")  # its own path may be too long
                self._listener.listen(len(self._ranks))
            finally:
                os.close(folder)
        threading.Thread(target=self._follow, daemon=True).start()

    def end(self) -> None:
        self._is_over = True

    def _follow(self) -> None:
        quick_until = time.monotonic() + (0 if all(child.shimmed for child in self._ranks) else _QUICK_SECONDS)
        callers = select.poll()
        if self._listener.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
            callers.register(self._listener, select.POLLIN)
        with self._listener:
            while not self._is_over:
                period = _QUICK_PERIOD if self._held or time.monotonic() < quick_until else _PERIOD
                with contextlib.suppress(OSError, ValueError, TypeError):  # a caller that went away, or sent garbage
                    if callers.poll(1000 * period):
                        self._hear(self._listener.accept()[0])
                    for seen in [] if self._is_over else self._lookout.look():
                        pairs = (
                            each.partition("=") for each in procs.read_text(f"/proc/{seen.pid}/environ").split("\0")
                        )
                        self._hold(seen, {name: value for name, _, value in pairs}, None)
                self._held = [each for each in self._held if not self._settle(each)]

    def _hear(self, line: socket.socket) -> None:
        pid = struct.unpack("3i", line.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
        line.settimeout(5)
        with line.makefile("rb") as file:
            name, words, env = json.load(file)
        self._lookout.known.add(pid)
        if not self._hold(Sighting(pid, name, words, in_process=False), env, line):
            line.close()

    def _hold(self, seen: Sighting, env: Mapping[str, str], line: socket.socket | None) -> bool:
        """Report a launcher and make it wait. Return False if it is none of our concern."""
        by_pid = {child.pid: child for child in self._ranks}
        rank = next((by_pid[pid] for pid in lineage(seen.pid) if pid and pid in by_pid), None)
        # A rank that is being stopped may start whatever it needs to save its work.
        news = nested_job.describe(rank.rank, seen, env, self._ranks[rank]) if rank and not rank.stopped else None
        if not (rank and news):
            return False
        if not line:
            procs.send([seen.pid], signal.SIGSTOP)
        self._note(news)
        self._held.append(_Held(seen.pid, line, rank, news.job, time.monotonic() + _HOLD_SECONDS))
        return True

    def _note(self, news: StartsLauncher) -> None:
        ranks = self._started_by.setdefault(news.job, set())
        ranks.add(news.rank)
        if len(ranks) > max(news.copies_that_join, 1):
            self._doubled.add(news.job)
        self._outbox.post(news)

    def _settle(self, held: _Held) -> bool:
        """End a launcher or let it go on, if the time for either has come, and return whether it has."""
        has_rank_ended = held.rank.returncode is not None
        is_doubled = held.job in self._doubled
        now = time.monotonic()
        if held.rank.stopped:
            self._stopped_at = min(self._stopped_at, now)
        # Its rank has to have had the stop's signal first, or the rank's script would go on without it.
        is_unwanted = is_doubled or held.rank.stopped
        must_end = is_unwanted and (has_rank_ended or now > self._stopped_at + _SIGNAL_SECONDS)
        # What an ended rank has left behind would be taken for idle if it were held, and killed.
        may_go_on = not is_unwanted and (has_rank_ended or now > held.until)
        if not (must_end or may_go_on):
            return False
        if held.line:
            with held.line, contextlib.suppress(OSError):
                held.line.send(nesting.STOP if must_end else nesting.GO_ON)
        else:
            procs.send([held.pid], signal.SIGKILL if must_end else signal.SIGCONT)
        return True
