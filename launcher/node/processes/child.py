"""One supervised process, a rank or the preprocessing: its start, its pipes, and the evidence of how it ended."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import os
import re
import signal
import socket
from typing import Callable

from ..rank import exceptions, responder, store
from ..system import forensics, procs, writes
from ..wire import from_agent
from ..wire.evidence import Evidence, MappedFile, Report, ShmReading
from ..wire.frames import PREPARE, STDERR, STDOUT, VALUE
from ..wire.outbox import Outbox
from ..wire.records import load
from ..wire.spec import Terminal
from . import dumps, terminals
from .answers import Answers
from .command import Command

_F_SETPIPE_SZ = 1031
_PIPE_SIZE = 1 << 18
_TAIL = 16 << 10
_MAY_BE_SIGBUS = r"(?i)bus error|sigbus|-7\b|\b135\b|signal:? 7|terminated abruptly|unexpectedly|abruptly died"
_MAY_BE_A_MISMATCH = r"torch/distributed/|torch/nn/parallel/|gloo|NCCL"
_FOR_A_TRACE, _TO_HOLD_STILL = 2.0, 0.1


def _socket_pair() -> tuple[int, int]:
    ours, theirs = socket.socketpair()
    return ours.detach(), theirs.detach()


class Child:
    def __init__(
        self, outbox: Outbox, rank: int, *, shimmed: bool, payload: int | None = None,
        terminal: Terminal | None = None, on_exit: Callable[[Child], object] | None = None,
    ) -> None:  # fmt: skip
        self.rank, self.shimmed = rank, shimmed
        self.pid = 0
        self.returncode: int | None = None
        self.stopped = False  # we signalled it before it had failed
        self.raised, self.raised_at = False, 0.0
        self.shuts_down = False  # its exit handlers have run, and Python drops its signal handlers next
        self.reported = False  # its exit has been
        self.keeps_store = False  # it counts as exited, and lives on until `release`
        self._cut_short = False
        self.answers = Answers()
        self.on_output: Callable[[int, bytes], object] | None = None
        self.error_file = ""
        self._outbox, self._loop, self._on_exit = outbox, outbox.loop, on_exit
        self._debugged = False
        self._terminal = terminal or Terminal()
        self._ptys: set[int] = set()
        self._redraws = terminals.Redraws()
        self._tails = {STDOUT: b"", STDERR: b""}
        self._stderr_at, self._mid_line = 0.0, False
        self._writing: list[str] = []
        self._cut_files: list[str] = []
        self._logged = 0  # the size of the logs that it had open
        self._evidence = Evidence(shimmed=shimmed)
        self._report = b""
        self._dump, self._is_still = dumps.Dump(), False
        self._measured_at = -1e9
        self._readers: dict[int, Callable[[bytes], object]] = {}
        self._theirs: dict[str, int] = {}
        self._payload = payload
        self._stdout_fd = self._stderr_fd = self._report_fd = self._stacks_fd = self._crash_fd = -1
        self._stacks_link = ""

    def open_stdin(self) -> int:
        """Return where to write what the process is to read. Line editing takes one terminal for stdin and stdout."""
        self._debugged = True
        self._open_pipes()
        if self._terminal.stdin and self._stdout_fd in self._ptys:
            self._theirs["stdin"] = os.dup(self._theirs["stdout"])
            return os.dup(self._stdout_fd)
        self._theirs["stdin"], ours = os.pipe()
        return ours

    def _open_pipes(self) -> None:
        """Not before they are needed: until the process has started, each takes two descriptors."""
        if self._stdout_fd < 0:
            self._stdout_fd = self._stream("stdout", STDOUT, self._terminal.stdout)
            self._stderr_fd = self._stream("stderr", STDERR, self._terminal.stderr)
            if self._payload is not None:
                self._theirs["payload"] = os.dup(self._payload)
                self._stream("value", VALUE)
            if self.shimmed:
                self._open_shim_pipes()

    def spawn(self, command: Command) -> None:
        self._open_pipes()
        self.pid = command.start(self._theirs, self.shimmed)
        self._close_theirs()

    def delegate(self, hand_over: Callable[[dict[str, int]], bool]) -> bool:
        """Let the zygote start the process, which then reports its own pid."""
        self._open_pipes()
        if not hand_over(self._theirs):
            return False
        self._close_theirs()
        return True

    def signal(self, number: int, *, whole_group: bool = False) -> None:
        if self.pid and self.returncode is None:
            try:
                os.kill(-self.pid if whole_group else self.pid, number)
            except OSError:
                procs.send([self.pid], number)  # it has not called setsid yet

    def is_leaving(self) -> bool:
        """Tell whether the script is over, so that only its hooks, threads and exit handlers still run."""
        if self._report_fd in self._readers:
            self._read(self._report_fd)
        return self._evidence.report is not None and not self._debugged

    def last_output(self, size: int) -> str:
        """A wrapper may have sent stderr to stdout."""
        tails = [self._tails[STDERR]] if self.shimmed else self._tails.values()
        return "\n".join(tail[-size:].decode(errors="replace") for tail in tails)

    def writers(self, whole_group: bool = False) -> list[int]:
        """List the processes that are the rank itself, or that a signal to its group may reach."""
        if not self.pid or self.returncode is not None:
            return []
        return [self.pid] if self.shimmed and not whole_group else [self.pid, *procs.descendants(self.pid)]

    def note_files_being_written(self, are_cut: bool, whole_group: bool = False) -> None:
        """Call it before a signal. They `are_cut` if that leaves it no chance to finish them."""
        if pids := self.writers(whole_group):
            files = writes.open_files(pids)
            self._note_logs(files)
            files = [file for file in files if not file.appends][-20:]
            self._writing = [file.path for file in files]
            self._cut_files = [file.path for file in files if are_cut and file.may_be_a_checkpoint]

    def _note_logs(self, files: list[writes.OpenFile]) -> None:
        self._logged = max(self._logged, writes.size_of_logs(files))

    def cut_short(self) -> None:
        if not self._cut_short:
            self.note_files_being_written(are_cut=True)
        self._cut_short = True
        self.signal(signal.SIGKILL)

    def ask_responder(self, request: bytes) -> bool:
        """Return whether there is a responder to hear it."""
        try:
            return self._stacks_fd in self._readers and bool(os.write(self._stacks_fd, request))
        except OSError:
            return False

    def ask_for_a_trace(self, ending: bool) -> None:
        if self.answers.on_sample and self.ask_responder(responder.TRACE_AT_THE_END if ending else responder.TRACE):
            self.answers.trace = None

    def can_dump(self) -> bool:
        """Tell whether the stack signal would reach faulthandler, and that write into our socket."""
        is_ours = self._stacks_link in writes.descriptors(self.pid).values()
        return is_ours and procs.catches(self.pid, responder.STACK_SIGNAL)

    def ended(self, returncode: int, peak: int = 0, written: int = 0) -> None:
        """Report the exit, after all that the process wrote. A child of its own that holds a pipe delays nothing."""
        self.returncode = returncode
        self._evidence.peak = peak
        self._close_theirs()
        self._drain()
        returncode = self.returncode = self._dump.settle(returncode)
        self._evidence.crash = self._dump.text
        for stream in self._tails if self.on_output else ():
            self._pass_on(stream, b"\n")  # its last line may have none
        evidence = self._gather() if returncode != 0 and not self.stopped and not self.raised else None

        def report(record: str | None = None) -> None:
            if evidence and record:
                evidence.record = record
            if self.rank >= PREPARE:
                cut_short = self._cut_short and returncode == -signal.SIGKILL
                writing, cut_files = (self._writing, self._cut_files) if returncode else ((), ())
                ending = self.rank, returncode, self.stopped, cut_short, evidence
                self._outbox.send(from_agent.Exited(*ending, writing, cut_files, written > self._logged + (1 << 20)))
            self.reported = True
            if self._on_exit:
                self._on_exit(self)

        if evidence and self.error_file and returncode > 0:  # a record explains no signal
            self._loop.background_within(1, lambda: procs.read_text(self.error_file)[: 128 << 10], report)
        else:
            report()

    def release(self) -> None:
        if self.keeps_store:
            self._acknowledge()

    def close(self) -> None:
        self._drain()
        for fd in list(self._readers):
            self._discard(fd)

    def _close_theirs(self) -> None:
        while self._theirs:
            os.close(self._theirs.popitem()[1])

    def _attach(self, name: str, ends: tuple[int, int], reader: Callable[[bytes], object]) -> int:
        ours, self._theirs[name] = ends
        os.set_blocking(ours, False)
        self._readers[ours] = reader
        self._loop.watch(ours, lambda: self._read(ours))
        return ours

    def _read(self, fd: int, size: int = _PIPE_SIZE) -> int:
        try:
            data = terminals.read_all(fd, size) if fd in self._ptys else os.read(fd, size)
        except BlockingIOError:
            return 0
        except OSError:
            data = b""
        if data:
            self._readers[fd](data)
        else:
            self._discard(fd)
        return len(data)

    def _discard(self, fd: int) -> None:
        del self._readers[fd]
        self._loop.discard(fd)
        if fd == self._report_fd and not self.pid and self.returncode is None:
            self.ended(127)  # the zygote died with our request
        elif fd == self._crash_fd and self.returncode is None:
            self.ask_responder(responder.RECHECK)  # the script may have closed it, and faulthandler must let go

    def _drain(self) -> None:
        for fd in list(self._readers):
            budget = 4 * _PIPE_SIZE  # a surviving child may write for ever
            while budget > 0 and fd in self._readers and (count := self._read(fd)):
                budget -= count

    def _stream(self, name: str, kind: int, is_a_terminal: bool = False) -> int:
        ends = terminals.open_pair(self._terminal) if is_a_terminal else os.pipe()
        fd = self._attach(name, ends, functools.partial(self._forward, kind))
        if os.isatty(fd):
            self._ptys.add(fd)
        with contextlib.suppress(OSError):
            fcntl.fcntl(fd, _F_SETPIPE_SZ, _PIPE_SIZE)

        def resume() -> None:
            if fd in self._readers:
                self._loop.watch(fd, pump)

        def pump() -> None:
            if self._outbox.room <= 0:
                self._loop.watch(fd)
                self._outbox.when_room(resume)
            elif 0 < self._read(fd, self._outbox.room) < (2048 if fd in self._ptys else 32768):
                # Unbuffered Python writes a line in two calls. Let them pile up rather than wake for each.
                self._loop.watch(fd)
                self._loop.later(0.004, resume)

        resume()
        return fd

    def _forward(self, kind: int, data: bytes) -> None:
        self._show(kind, data)
        if kind in self._tails:
            self._tails[kind] = (self._tails[kind] + data[-_TAIL:])[-_TAIL:]
            self._pass_on(kind, data)
        if kind == STDOUT:
            self._evidence.lines_after += data[-4096:].count(b"\n")
        elif kind == STDERR:
            self._evidence.lines_after, self._stderr_at = 0, self._loop.now

    def _pass_on(self, stream: int, data: bytes) -> None:
        if self.on_output and not self.stopped:
            self.on_output(stream, data)

    def _show(self, kind: int, data: bytes) -> None:
        if kind == STDERR:
            # Steps that still wait in stdout came before this, and must not look like progress after an error.
            if self._stdout_fd in self._readers and self._outbox.room > 0:
                self._read(self._stdout_fd)
            self._mid_line = not data.endswith(b"\n")
        self._outbox.output(kind, self.rank, data, is_news=not self._ptys or self._redraws.has_news(data))

    def _open_shim_pipes(self) -> None:
        self._report_fd = self._attach("report", _socket_pair(), self._on_report)
        self._stacks_fd = self._attach("stacks", _socket_pair(), self._on_stack)
        self.ask_responder(responder.WATCH if self.answers.on_sample else responder.NO_WATCH)
        self._stacks_link = procs.read_link(f"/proc/self/fd/{self._theirs['stacks']}")
        # A packet-mode pipe of one page holds one write, so a crashing process blocks on its second.
        try:
            ends = os.pipe2(os.O_DIRECT | os.O_CLOEXEC)
            fcntl.fcntl(ends[1], _F_SETPIPE_SZ, 1)
        except OSError:
            ends = os.pipe()
        self._crash_fd = self._attach("crash", ends, self._on_crash)

    def _on_stack(self, data: bytes) -> None:
        if responder.GOODBYE in data:
            self.shuts_down = True
            with socket.socket(fileno=os.dup(self._stacks_fd)) as twin, contextlib.suppress(OSError):
                twin.shutdown(socket.SHUT_WR)
        self._is_still |= responder.STILL in data
        self.answers.feed(data.translate(None, responder.GOODBYE + responder.STILL))

    def _on_crash(self, data: bytes) -> None:
        if data.startswith(dumps.START):
            if self._stderr_fd in self._readers:
                self._read(self._stderr_fd)  # its last words come first
            if self.returncode is None and self._loop.now > self._measured_at + 0.5:
                self._loop.watch(self._crash_fd)
                if b"terminate called" in self._tails[STDERR]:  # as gloo and NCCL end a rank
                    self._measure(lambda: self._take_trace(self._still_our_threads))
                else:
                    self._measure(self._still_our_threads)
        lines, self._evidence.crash = self._dump.feed(data), self._dump.text
        if lines:  # they join stderr, but not its tail, where they would push out the reason
            self._show(STDERR, (b"\n" if self._mid_line else b"") + lines)

    def _still_our_threads(self) -> None:
        """No answer comes if the crashing thread holds the GIL, and then they are still anyway."""
        self._is_still = not self.ask_responder(responder.HOLD_STILL)
        began = self._loop.now

        def check() -> None:
            waited = self._loop.now - began
            may_come = waited < _TO_HOLD_STILL or (waited < _FOR_A_TRACE and procs.wants_a_cpu(self.pid))
            if not self._is_still and self.returncode is None and may_come:
                self._loop.later(0.005, check)
            else:
                self._release_crash()
                self._loop.later(1, lambda: self.ask_responder(responder.GO_ON))  # it may have been a child's crash

        check()

    def _release_crash(self) -> None:
        if self._crash_fd in self._readers:
            self._loop.watch(self._crash_fd, lambda: self._read(self._crash_fd))

    def _measure(self, then: Callable[[], object], held: bool = True) -> None:
        """Unless the crashing process is `held`, it is gone, and the samples say more about /dev/shm."""

        def finish(found: tuple[ShmReading | None, list[MappedFile]] | None) -> None:
            self._measured_at = self._loop.now
            if found:
                self._evidence.shm, self._evidence.files = found
            if not held:
                self._evidence.shm = None
            then()

        self._loop.background_within(3, lambda: forensics.examine(self.pid), finish)  # a file server may be dead

    def _take_trace(self, then: Callable[[], object]) -> None:
        """The rank is held meanwhile, and its responder still answers."""
        self.ask_for_a_trace(ending=True)
        deadline = self._loop.now + _FOR_A_TRACE

        def check() -> None:
            if self.answers.trace is None and self.returncode is None and self._loop.now < deadline:
                self._loop.later(0.005, check)
            else:
                self._evidence.trace = self.answers.trace or ""
                then()

        check()

    def _on_report(self, data: bytes) -> None:
        self._report += data
        if not data.endswith(b"\0"):
            return
        report, self._report = self._report[:-1], b""
        if report == store.FINISHED:
            self._finish_early()
            return
        kind, _, detail = report.decode(errors="replace").partition(" ")
        if kind == "pid":
            self.pid = int(detail)
            self._acknowledge()
            return
        with contextlib.suppress(ValueError, TypeError):  # the script wrote to the descriptor
            self._evidence.report = load(Report, exceptions.unpack(detail))
        self._drain()
        self._note_logs(writes.open_files(self.writers()))
        self._evidence.stderr_age = self._loop.now - self._stderr_at
        traceback = self._evidence.report.traceback if self._evidence.report and self.returncode is None else ""
        if re.search(_MAY_BE_SIGBUS, traceback) and "Bus error" not in self._evidence.crash:
            self._measure(functools.partial(self._take_trace, self._acknowledge), held=False)
        elif re.search(_MAY_BE_A_MISMATCH, traceback) and not self.stopped:
            self._take_trace(self._acknowledge)
        else:
            self._acknowledge()

    def _finish_early(self) -> None:
        self.keeps_store = True
        if self.stopped:
            self.release()
        elif self.returncode is None:
            self.ended(0)

    def _acknowledge(self) -> None:
        # A debugged rank may stay in a post-mortem session, so only its exit counts.
        report = self._evidence.report
        if report and not report.exiting and not (self.stopped or self._debugged) and self.returncode is None:
            self.raised, self.raised_at = True, self._loop.now
            self._drain()
            self._outbox.send(from_agent.Raised(self.rank, self._gather()))
        if self._report_fd in self._readers:
            with contextlib.suppress(OSError):
                os.write(self._report_fd, b"k")

    def _gather(self) -> Evidence:
        evidence = Evidence(**vars(self._evidence))  # a copy, since its children may go on writing
        evidence.oom = forensics.gauges.oom()
        evidence.shm = evidence.shm or forensics.gauges.lowest_shm()
        evidence.stdout = self._tails[STDOUT].decode(errors="replace")
        evidence.stderr = self._tails[STDERR].decode(errors="replace")
        return evidence
