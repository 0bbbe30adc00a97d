"""The processes below `launch wrap`: its COMMAND and all that has started, and how they are brought to an end.

A launch among them ends its own ranks, and may take long over a checkpoint, so it is always waited for. The rest are
*others*. When COMMAND has ended, those are waited for while they work, since one may be about to start a launcher. Then
they get SIGTERM, and at last SIGKILL.
"""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Collection

from ...config.job import Job
from ...node.processes.leftovers import names_of
from ...node.system import procs, signal_masks, writes
from ...node.system.lookout import Lookout, lineage
from ...node.system.private_dir import write_whole
from . import environment

# Seconds without work after which the others count as idle. A shell may only be pausing before its next command.
_IDLE_AFTER, _SHELL_IDLE_AFTER = 2.0, 10.0
_SHELLS = ("sh\n", "bash\n", "dash\n", "zsh\n")  # as /proc/PID/comm has them
_LONGEST_WORK = 900.0  # how long the others are waited for once COMMAND and every launch have ended
_SAVE_PAUSE = 10.0  # a save that goes on past the grace may pause for this long
_BUSY_SHARE = 0.1  # of one CPU. A monitor that wakes now and then stays below it
_TIME_TO_TAKE_OVER = 10.0  # a launcher that is still itself after this many seconds was not replaced


def _say(text: str) -> None:
    with contextlib.suppress(OSError):
        os.write(2, os.fsencode(f"launch: {text}\n"))


class _Work:
    """When a set of processes last computed, and last wrote to a disk."""

    def __init__(self) -> None:
        self.busy_at = self._looked_at = time.monotonic()
        self.wrote_at = 0.0
        self._used: dict[int, tuple[int, int]] = {}  # by pid: its ticks of CPU time, and its bytes written

    def look(self, pids: list[int], now: float) -> None:
        if now < self._looked_at + 0.5:
            return
        stats = {pid: procs.stat_fields(pid) for pid in pids}
        used = {pid: (sum(map(int, stats[pid][11:13])), writes.counters(pid).to_disks) for pid in pids}
        ticks, written = (sum(used[pid][n] - self._used.get(pid, used[pid])[n] for pid in pids) for n in (0, 1))
        if written >= 1 << 16:
            self.wrote_at = self.busy_at = now
        computes = ticks > _BUSY_SHARE * os.sysconf("SC_CLK_TCK") * (now - self._looked_at)
        if computes or any(fields[:1] == ["D"] for fields in stats.values()):  # D: it waits for a disk
            self.busy_at = now
        self._used, self._looked_at = used, now


class Family:
    """The descendants of this process, apart from `skip`. `command` is the pid of COMMAND, or 0 if that is unknown."""

    def __init__(self, command: int, folder: str, job: Job, skip: Collection[int]) -> None:
        self._command, self._folder, self._job, self._skip = command, folder, job, skip
        self._returncode: int | None = None if command else 0
        self._stop_signal = self._interrupts = 0
        self._owed: set[int] = set()  # the others that get the stop's signal once no launch runs
        self._told: set[int] = set()  # those that have had SIGTERM
        self._work: _Work | None = None  # from when only others are left to wait for
        self._waiting_since = self._told_at = 0.0
        self._is_ending = self._has_explained = False
        self._lookout = Lookout()
        self._sighted: dict[
            int, tuple[str, float]
        ] = {}  # by pid: a launcher that is yet to be replaced, and since when
        self._has_missed_one = False

    @property
    def status(self) -> int:
        """COMMAND's exit status as a shell gives it. One that was stopped has not succeeded, whatever it says."""
        returncode = self._returncode or -self._stop_signal
        return 128 - returncode if returncode < 0 else returncode

    def stop(self, number: int, group: int | None = None) -> None:
        """Begin to stop everything, for a signal that the process group `group` has had already.

        The launches get it first, with the programs that wait for them. The others are spared until those have ended,
        since one may be the `tee` through which the verdict has to pass.
        """
        if number == signal.SIGINT and group and self._job.debug_rank is not None:
            return  # that Ctrl-C is for the debugger
        if self._job.is_warned_by(number):
            self.pass_on(number, group)
            return
        self._interrupts += number == signal.SIGINT
        self._stop_signal, self._work = self._stop_signal or number, None
        with contextlib.suppress(OSError):
            write_whole(os.path.join(self._folder, environment.STOPPING), b"%d" % self._stop_signal)
        launches, others = self._members()
        waiting = {pid for launch in launches for pid in lineage(launch)}.intersection(others)
        untold = {pid for pid in (*launches, *others) if procs.stat_fields(pid)[2:3] != [str(group)]}
        procs.send([pid for pid in (*others, *launches) if pid in untold & {*waiting, *launches}], number)
        procs.send([*launches, *others], signal.SIGCONT)  # after Ctrl-Z they could not act on it
        self._owed = untold - waiting - set(launches)

    def pass_on(self, number: int, group: int | None) -> None:
        """Give a signal such as SIGUSR1 to COMMAND if that has a handler for it, and else to each launch."""
        has_a_handler = self._returncode is None and signal_masks.catches(self._command, number)
        pids = [self._command] if has_a_handler else self._members()[0]
        procs.send([pid for pid in pids if procs.stat_fields(pid)[2:3] != [str(group)]], number)

    def tend(self) -> bool:
        """Do whatever is due, and return whether all processes are gone. Call this a few times a second."""
        self._reap()
        now = time.monotonic()
        self._look_for_launchers(now)
        if self._returncode is None and not self._stop_signal:
            return False
        launches, others = self._members()
        if launches or any(map(_is_a_guardian, others)):
            self._work = None
            if launches and not self._stop_signal:
                self._explain("the job that the command has left running")
            return False
        if not others:
            self._reap()
            return self._returncode is not None
        if not self._work:
            self._work, self._waiting_since, self._told_at, self._is_ending = _Work(), now, 0.0, False
            return False  # the pause until the next look lets a `tee` pass on the last lines
        self._work.look(others, now)
        self._end_the_others(others, self._work, now)
        return False

    def _end_the_others(self, others: list[int], work: _Work, now: float) -> None:
        """Take the next step with the others, now that no launch runs: wait, signal them, or kill them."""
        if not self._is_ending:
            if self._stop_signal:
                procs.send(self._owed.intersection(others), self._stop_signal)
                self._told |= self._owed if self._stop_signal == signal.SIGTERM else set()
            elif self._are_at_work(others, work, now):
                return
            else:
                _say(f"ending what the command has left running: {names_of(others)}")
            self._is_ending, self._waiting_since, self._owed = True, now, set()
        # While COMMAND runs, what it starts may be its answer to the signal.
        if self._returncode is not None and not self._told_at:
            procs.send(set(others) - self._told, signal.SIGTERM)
            self._told_at = now
        grace, is_saving = self._job.full_grace, now < work.wrote_at + _SAVE_PAUSE
        is_out_of_time = now > self._waiting_since + (grace.longest if is_saving else grace.seconds)
        is_idle = self._told_at and not is_saving and now > max(work.busy_at, self._told_at) + _IDLE_AFTER
        if is_out_of_time or is_idle or self._interrupts > 1:
            self._skip = {*self._skip, *procs.kill_all(self._alive)}  # what outlives SIGKILL is not waited for

    def _are_at_work(self, others: list[int], work: _Work, now: float) -> bool:
        has_a_shell = any(procs.read_text(f"/proc/{pid}/comm") in _SHELLS for pid in others)
        if now > min(
            work.busy_at + (_SHELL_IDLE_AFTER if has_a_shell else _IDLE_AFTER), self._waiting_since + _LONGEST_WORK
        ):
            return False
        if now > self._waiting_since + _IDLE_AFTER + 1:
            self._explain(f"what the command has left running: {names_of(others)}")
        return True

    def say_what_was_missed(self) -> None:
        """Once all is over, say so if launch has had no part in it."""
        self._look_for_launchers(float("inf"))
        if not (environment.has_seen_a_launch(self._folder) or self._has_missed_one or self._stop_signal):
            _say("warning: the command started no torchrun, deepspeed or accelerate that launch could replace")

    def _look_for_launchers(self, now: float) -> None:
        """Say so if a launcher runs as itself, because wrap's variables have not reached it."""
        launches = environment.launches_in(self._folder)
        for seen in self._lookout.look(skip=launches):
            if not any(map(_is_a_guardian, lineage(seen.pid))):  # else a rank of the library's has started it
                self._sighted[seen.pid] = seen.name, now
        for pid, (name, since) in list(self._sighted.items()):
            if pid in launches:
                del self._sighted[pid]
            elif now >= since + _TIME_TO_TAKE_OVER and not self._stop_signal:
                del self._sighted[pid]
                self._has_missed_one = True
                _say(
                    f"warning: {name} was started out of wrap's reach, as by `env -i` or `python -I`, so launch has"
                    f" not replaced it. Put launch in front of {name} there"
                )

    def _explain(self, what: str) -> None:
        if not (self._has_explained or self._job.quiet):
            self._has_explained = True
            _say(f"waiting for {what}")

    def _alive(self, skip: Collection[int] = ()) -> list[int]:
        pids = procs.offspring({*self._skip, *skip})
        return [pid for pid in pids if procs.stat_fields(pid)[:1] not in ([], ["Z"])]

    def _members(self) -> tuple[list[int], list[int]]:
        """List the launches that run, and the others. What a launch has started is in neither list."""
        launches = environment.launches_in(self._folder).intersection(everyone := self._alive())
        guardians = [pid for pid in everyone if _is_a_guardian(pid)]
        below = {pid for guardian in guardians for pid in procs.descendants(guardian)}
        return list(launches), [pid for pid in self._alive(launches) if pid not in below]

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._command:
                    self._returncode = procs.returncode(ended[1])


def _is_a_guardian(pid: int) -> bool:
    """Tell whether a process looks after a job's ranks on this machine. It does so even if its launch was killed."""
    if procs.stat_fields(pid)[:1] == ["D"]:  # reading its command line could block
        return False
    return procs.read_text(f"/proc/{pid}/cmdline").endswith("/node/entry.py\0guardian\0")
