"""The processes of one stage on one node: reaping them, and ending every last one."""

from __future__ import annotations

import os
import signal
from typing import Callable

from ..system import procs
from ..wire.outbox import Outbox
from .child import Child

_LEFTOVER_GRACE = 2.0  # for what a rank leaves behind, such as a logger's uploader


class Supervisor:
    def __init__(self, outbox: Outbox) -> None:
        self.outbox = outbox
        self.children: list[Child] = []
        self.already_told = False  # the scheduler has sent SIGTERM to every process itself
        self._loop = outbox.loop
        self._kept: list[Child] = []
        self._skipped: set[int] = set()
        self._when_clear: list[Callable[[list[int]], object]] = []
        self._kill_at = self._tidy_until = 0.0
        self._swept = False

    def begin(self) -> None:
        """Take over all reaping. What `--setup` left running stays until the agent ends."""
        self._skipped = set(procs.offspring())
        self._loop.on_signal(signal.SIGCHLD, lambda _: self._reap())
        self._reap()

    def keep(self, child: Child) -> None:
        """Let a helper live through stops."""
        self._kept.append(child)
        self._skipped.add(child.pid)

    def running(self) -> list[Child]:
        return [child for child in self.children if child.returncode is None]

    def expects_output(self) -> bool:
        """Silence is no hang while ranks wait for --preload's imports, or one that raised is saving."""
        return bool(self.children) and all(child.pid and not child.raised for child in self.running())

    def pass_on(self, number: int, rank: int | None, to_checkpoint: bool) -> None:
        """Signal one rank or all. A request to checkpoint must not kill one that is saving, or closing its files."""
        if number == signal.SIGTERM and self.already_told:
            return
        for child in self.running():
            if child.rank >= 0 and rank in (None, child.rank):
                only_hurts = child.shuts_down or (self.already_told and procs.would_die_of(child.pid, number))
                if not (to_checkpoint and only_hurts):
                    child.signal(number)

    def stop(
        self, done: Callable[[list[int]], object], grace: float, number: int = signal.SIGTERM,
        term_if_handled: bool = False,
    ) -> None:  # fmt: skip
        """End everything, then call `done` with the pids that cannot be killed.

        A child that is already on its way out gets no signal until the grace is over.
        """
        first = not self._when_clear
        self._when_clear.append(done)
        self._kill_at = self._loop.now + grace if first else min(self._kill_at, self._loop.now + grace)
        if not first:
            return
        self._reap()
        self._swept = False
        leaving = [child for child in self.running() if child.is_leaving()]
        for child in self.children:
            child.release()
        if not self.running():
            self._kill_at = self._loop.now + _LEFTOVER_GRACE
        for child in self.running():
            child.stopped = child not in leaving
            if not child.pid:
                child.ended(-number)  # still waiting for the zygote
            elif child.stopped and not self.already_told:
                chosen = (
                    signal.SIGTERM if term_if_handled and number != signal.SIGTERM and _wants_term(child) else number
                )
                child.note_files_being_written()
                # A Python rank needs its DataLoader workers while it checkpoints; a shell passes nothing on.
                # SIGINT goes where a terminal sends it.
                child.signal(chosen, whole_group=not child.shimmed or chosen == signal.SIGINT)
                child.signal(signal.SIGCONT, whole_group=True)
        self._advance(0.002)

    def _reap(self) -> None:
        while True:
            try:
                pid, status, usage = os.wait4(-1, os.WNOHANG)
            except ChildProcessError:
                return
            if not pid:
                return
            self._skipped.discard(pid)
            for child in (*self.children, *self._kept):
                if child.pid == pid and child.returncode is None:
                    child.ended(procs.returncode(status), usage.ru_maxrss * 1024)

    def _advance(self, pause: float) -> None:
        self._reap()
        now = self._loop.now
        if not self.running() or now >= self._kill_at:
            everyone = procs.offspring(self._skipped)
            released = [child.pid for child in self.children if child.keeps_store]
            left = [pid for pid in everyone if not (pid in released or procs.tidies_up(pid))]
            if left or not self._swept:
                self._tidy_until = now + procs.TIDY_PATIENCE
            elif everyone and now >= self._tidy_until:
                procs.send(everyone, signal.SIGKILL)
            if not everyone and self._swept and all(child.reported for child in self.children):
                return self._finish([])
            if now >= (self._kill_at if left or self.running() else self._tidy_until) + procs.KILL_PATIENCE:
                return self._finish(left or everyone)
            if now >= self._kill_at:
                for child in self.running():
                    child.cut_short()
                procs.send(left, signal.SIGKILL)
                pause = min(pause, 0.02)
            elif not self._swept and (not self.children or any(c.shimmed or not c.stopped for c in self.children)):
                procs.send(left, signal.SIGTERM)
                self._kill_at = min(self._kill_at, now + _LEFTOVER_GRACE)
            elif not self._swept:
                # Behind a shell wrapper the real rank has had its signal, and keeps its grace.
                groups = {str(child.pid) for child in self.children}
                procs.send((pid for pid in left if groups.isdisjoint(procs.stat_fields(pid)[2:3])), signal.SIGTERM)
            self._swept = True
            if not everyone:
                pause = 0  # look twice: a scan of /proc can miss a process that forks and exits
        return self._loop.later(pause, lambda: self._advance(min(pause * 1.5 + 0.001, 0.05)))

    def _finish(self, survivors: list[int]) -> None:
        for child in self.children:
            child.close()
        self.children = []
        waiting, self._when_clear = self._when_clear, []
        for done in waiting:
            done(survivors)


def _wants_term(child: Child) -> bool:
    """Tell whether the script has a SIGTERM handler. Behind a wrapper, the script is the first Python below it."""
    if child.shimmed:
        return procs.catches(child.pid, signal.SIGTERM)
    for pid in (child.pid, *procs.descendants(child.pid)):
        # A shell starts `python train.py &` with SIGINT ignored.
        if procs.catches(pid, signal.SIGTERM) or procs.ignores(pid, signal.SIGINT):
            return True
        if "python" in os.path.basename(procs.read_link(f"/proc/{pid}/exe")):
            break  # what lies below are its workers, and torch gives those a handler
    return False
