"""One supervised process, a rank or the preprocessing: its start, its pipes, and the evidence of how it ended."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import os
import re
import signal
import socket
from typing import Callable, Sequence

from . import forensics, procs, shim
from .home import node_dir
from .post import Post
from .protocol import STDERR, STDOUT, VALUE, Message

_F_SETPIPE_SZ = 1031
_PIPE_SIZE = 1 << 18
# What the agent catches, or Python and nohup ignore.
_OURS = [getattr(signal, "SIG" + name) for name in ("TERM", "INT", "HUP", "QUIT", "USR1", "USR2", "PIPE", "XFSZ")]
_TAILS = {STDOUT: 4 << 10, STDERR: 16 << 10}
_MAY_BE_SIGBUS = r"(?i)bus error|sigbus|-7\b|\b135\b|signal:? 7|terminated abruptly|unexpectedly|abruptly died"


class Command:
    def __init__(
        self, argv: list[str], env: dict[str, str], args: Sequence[str] = (), cpus: Sequence[int] = (),
        inherit: Sequence[int] = (),
    ) -> None:  # fmt: skip
        self.argv, self.env, self.args, self.cpus, self.inherit = argv, env, list(args), list(cpus), inherit


def python_command(python: str, *words: str) -> list[str]:
    return [python, "-u", os.path.join(shim.HERE, "entry.py"), *words]


def anonymous_file(content: bytes = b"") -> int:
    path = os.path.join(node_dir(), os.urandom(8).hex())
    fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    os.unlink(path)
    with open(fd, "wb", closefd=False) as file:
        file.write(content)
    os.lseek(fd, 0, os.SEEK_SET)
    return fd


class Child:
    def __init__(
        self, post: Post, rank: int, *, shimmed: bool, on_exit: Callable[[Child], object], payload: int | None = None,
        stdin: int | None = None,
    ) -> None:  # fmt: skip
        self.rank, self.shimmed = rank, shimmed
        self.pid = 0
        self.returncode: int | None = None
        self.stopped = False  # we signalled it before it had failed
        self.raised = False
        self.stack = b""
        self.error_file = ""
        self._post, self._loop, self._on_exit = post, post.loop, on_exit
        self._debugged = stdin is not None
        self._tails = dict.fromkeys(_TAILS, b"")
        self._evidence: Message = {
            "exception": "", "exit_site": "", "crash": "", "record": "", "lines_after": 0, "shimmed": shimmed,
            "torch": "", "shm": None, "files": [], "oom": None, "peak": 0,
        }  # fmt: skip
        self._report = self._crash_line = b""
        self._measured_at = -1e9
        self._readers: dict[int, Callable[[bytes], object]] = {}
        self._theirs: dict[str, int] = {} if stdin is None else {"stdin": stdin}
        self._stdout_fd, self._stderr_fd = self._stream("stdout", STDOUT), self._stream("stderr", STDERR)
        if payload is not None:
            self._theirs["payload"] = os.dup(payload)
            self._stream("value", VALUE)
        if shimmed:
            self._open_shim_pipes()

    def spawn(self, command: Command) -> None:
        parent = os.getpid()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _OURS)  # until the child has dropped our handlers
        self.pid = os.fork()
        if self.pid == 0:
            self._exec(command, parent)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self._close_theirs()

    def delegate(self, hand_over: Callable[[dict[str, int]], bool]) -> bool:
        """Let the zygote start the process, which then reports its own pid."""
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

    def ended(self, returncode: int, peak: int = 0) -> None:
        """Report the exit, after all that the process wrote. A child of its own that holds a pipe delays nothing."""
        self.returncode = returncode
        self._evidence["peak"] = peak
        self._close_theirs()
        self._drain()
        if self.rank >= -1:
            wanted = returncode != 0 and not self.stopped and not self.raised
            evidence = self._gather() if wanted else None
            self._post.send("exited", rank=self.rank, returncode=returncode, stopped=self.stopped, evidence=evidence)
        self._on_exit(self)

    def close(self) -> None:
        self._drain()
        for fd in list(self._readers):
            self._discard(fd)

    def _exec(self, command: Command, parent: int) -> None:
        try:
            os.setsid()
            procs.die_with(parent)
            signal.set_wakeup_fd(-1)
            for number in _OURS:
                signal.signal(number, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_SETMASK, ())
            for fd, name in enumerate(("stdin", "stdout", "stderr")):
                if name in self._theirs:
                    os.dup2(self._theirs[name], fd)
            passed = {
                name: fd for name, fd in self._theirs.items() if self.shimmed and name not in ("stdout", "stderr")
            }
            for fd in (*passed.values(), *command.inherit):
                os.set_inheritable(fd, True)
            if self.shimmed:
                command.env[shim.FDS] = " ".join(f"{name}={fd}" for name, fd in passed.items())
            if command.cpus:
                os.sched_setaffinity(0, command.cpus)
            os.execvpe(command.argv[0], command.argv + command.args, command.env)
        except BaseException as error:
            os.write(2, os.fsencode(f"cannot run {command.argv[0]}: {getattr(error, 'strerror', error)}\n"))
        finally:
            os._exit(127)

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
            data = os.read(fd, size)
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
        if self.shimmed and fd == self._report_fd and not self.pid and self.returncode is None:
            self.ended(127)  # the zygote died with our request

    def _drain(self) -> None:
        for fd in list(self._readers):
            budget = 4 * _PIPE_SIZE  # a surviving child may write for ever
            while budget > 0 and fd in self._readers and (count := self._read(fd)):
                budget -= count

    def _stream(self, name: str, kind: int) -> int:
        fd = self._attach(name, os.pipe(), functools.partial(self._forward, kind))
        with contextlib.suppress(OSError):
            fcntl.fcntl(fd, _F_SETPIPE_SZ, _PIPE_SIZE)

        def resume() -> None:
            if fd in self._readers:
                self._loop.watch(fd, pump)

        def pump() -> None:
            if self._post.room <= 0:
                self._loop.watch(fd)
                self._post.when_room(resume)
            elif 0 < self._read(fd, self._post.room) < 32768:
                # Unbuffered Python writes a line in two calls. Let them pile up rather than wake for each.
                self._loop.watch(fd)
                self._loop.later(0.004, resume)

        resume()
        return fd

    def _forward(self, kind: int, data: bytes) -> None:
        # Steps that still wait in stdout came before this, and must not look like progress after an error.
        if kind == STDERR and self._stdout_fd in self._readers and self._post.room > 0:
            self._read(self._stdout_fd)
        self._post.output(kind, self.rank, data)
        if kind in _TAILS:
            self._tails[kind] = (self._tails[kind] + data[-_TAILS[kind] :])[-_TAILS[kind] :]
            since = self._evidence["lines_after"] + data[-4096:].count(b"\n")
            self._evidence["lines_after"] = since if kind == STDOUT else 0

    def _open_shim_pipes(self) -> None:
        ours, theirs = socket.socketpair()
        self._report_fd = self._attach("report", (ours.detach(), theirs.detach()), self._on_report)
        self._attach("stacks", os.pipe(), self._on_stack)
        # A packet-mode pipe of one page holds one write, so a crashing process blocks on its second.
        try:
            ends = os.pipe2(os.O_DIRECT | os.O_CLOEXEC)
            fcntl.fcntl(ends[1], _F_SETPIPE_SZ, 1)
        except OSError:
            ends = os.pipe()
        self._crash_fd = self._attach("crash", ends, self._on_crash)

    def _on_stack(self, data: bytes) -> None:
        self.stack = (self.stack + data)[-(64 << 10) :]

    def _on_crash(self, data: bytes) -> None:
        text = self._evidence["crash"]
        if data.startswith(b"Fatal Python error"):
            text = ""
            if self._stderr_fd in self._readers:
                self._read(self._stderr_fd)  # its last words come first
            if self.returncode is None and self._loop.now > self._measured_at + 0.5:
                self._loop.watch(self._crash_fd)
                self._measure(self._release_crash)
        self._evidence["crash"] = (text + data.decode(errors="replace"))[: 32 << 10]
        # The dump comes a word at a time, and joins stderr in whole lines.
        lines, newline, rest = (self._crash_line + data).rpartition(b"\n")
        self._crash_line = rest[: 32 << 10]
        if newline:
            midline = self._tails[STDERR][-1:] not in (b"", b"\n")
            self._forward(STDERR, b"\n" * midline + lines + newline)

    def _release_crash(self) -> None:
        if self._crash_fd in self._readers:
            self._loop.watch(self._crash_fd, lambda: self._read(self._crash_fd))

    def _measure(self, then: Callable[[], object], held: bool = True) -> None:
        """Unless the crashing process is `held`, it is gone, and the samples say more about /dev/shm."""
        pending = [then]

        def finish(found: Message | None = None) -> None:
            if pending:
                self._measured_at = self._loop.now
                self._evidence.update(found or {})
                if not held:
                    self._evidence["shm"] = None
                pending.pop()()

        self._loop.background(lambda: forensics.examine(self.pid), finish)
        self._loop.later(3, finish)  # a dead file server must not hold the process

    def _on_report(self, data: bytes) -> None:
        self._report += data
        if not data.endswith(b"\0"):
            return
        head, _, text = self._report[:-1].decode(errors="replace").partition("\n")
        kind, _, detail = head.partition(" ")
        self._report = b""
        if kind == "pid":
            self.pid = int(detail)
            self._acknowledge()
            return
        self._evidence.update({"exception" if kind == "raise" else "exit_site": text, "torch": detail})
        if re.search(_MAY_BE_SIGBUS, text) and "Bus error" not in self._evidence["crash"] and self.returncode is None:
            self._measure(self._acknowledge, held=False)
        else:
            self._acknowledge()

    def _acknowledge(self) -> None:
        # A debugged rank may stay in a post-mortem session, so only its exit counts.
        if self._evidence["exception"] and not (self.stopped or self._debugged) and self.returncode is None:
            self.raised = True
            self._drain()
            self._post.send("raised", rank=self.rank, evidence=self._gather())
        if self._report_fd in self._readers:
            with contextlib.suppress(OSError):
                os.write(self._report_fd, b"k")

    def _gather(self) -> Message:
        evidence = dict(self._evidence, oom=forensics.gauges.oom())
        evidence["shm"] = evidence["shm"] or forensics.gauges.lowest_shm()
        evidence["record"] = procs.read_text(self.error_file)[: 128 << 10] if self.error_file else ""
        evidence["stdout"] = self._tails[STDOUT].decode(errors="replace")
        evidence["stderr"] = self._tails[STDERR].decode(errors="replace")
        return evidence
