"""A command line, and how the agent turns it into a process that has its own session and dies with the agent.

Ranks, preprocessing and helpers all start this way, by a plain fork and exec.
"""

from __future__ import annotations

import os
import signal
from typing import Callable, Sequence

from ..location import ENTRY
from ..rank import arguments, descriptors
from ..system import procs
from ..system.private_dir import anonymous_file

# A child must start with default handling of the signals that the agent catches, or that Python or nohup ignore.
_SIGNALS_TO_RESET = (*procs.STOP_SIGNALS, signal.SIGUSR1, signal.SIGUSR2, signal.SIGPIPE, signal.SIGXFSZ)


def python_command(python: str, *words: str) -> list[str]:
    """Return the command that runs one of entry.py's programs in that interpreter."""
    return [python, "-u", ENTRY, *words]


def memory_file(content: bytes = b"") -> int:
    """Return the descriptor of a file in memory for a child to read. A full or hung disk cannot block it."""
    # Pythons built for old systems lack os.memfd_create, so call glibc's. If that is missing too, use a real file.
    fd: int = procs.libc.memfd_create(b"launch", 1) if hasattr(procs.libc, "memfd_create") else -1  # MFD_CLOEXEC
    if fd < 0:
        return anonymous_file(content)
    os.pwrite(fd, content, 0)
    return fd


class Command:
    """What to run, with which variables and on which CPUs.

    `args` are the script's own, and follow `argv`. `inherit` lists descriptors to leave open. `secret_words` are
    arguments that `ps` is not to show.
    """

    def __init__(
        self, argv: list[str], env: dict[str, str], args: Sequence[str] = (), cpus: Sequence[int] = (),
        inherit: Sequence[int] = (), secret_words: Sequence[str] = (),
    ) -> None:  # fmt: skip
        self.argv, self.env, self.args, self.cpus, self.inherit = argv, env, list(args), list(cpus), inherit
        self._secret_words = secret_words
        self.before_exec: Callable[[], object] | None = None  # is called in the new process

    def start(self, fds: dict[str, int], shimmed: bool) -> int:
        """Fork the process and return its pid. Do not wait for the exec, which may block on a hung file system.

        `fds` has the process's ends of the pipes, by name. `shimmed` says that the command runs rank/shim.py, which is
        then handed all of them but stdout and stderr.
        """
        parent = os.getpid()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS_TO_RESET)  # until the child has dropped our handlers
        try:
            pid = os.fork()
            if pid == 0:
                self._exec_in_child(fds, shimmed, parent)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return pid

    def _exec_in_child(self, fds: dict[str, int], shimmed: bool, parent: int) -> None:
        """In the forked child, set the process up and exec. It never returns."""
        try:
            words = self.argv + self.args
            os.setsid()
            procs.die_with(parent)
            procs.allow_tracing_by(parent)
            signal.set_wakeup_fd(-1)
            for number in _SIGNALS_TO_RESET:
                signal.signal(number, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_SETMASK, ())
            for fd, name in enumerate(("stdin", "stdout", "stderr")):
                if name in fds:
                    os.dup2(fds[name], fd)
            for fd in self.inherit:
                os.set_inheritable(fd, True)
            if shimmed:
                for_shim = {name: fd for name, fd in fds.items() if name not in ("stdout", "stderr")}
                self.env[descriptors.VARIABLE] = descriptors.hand_over(for_shim)
                words = arguments.hide(words, self._secret_words, self.env)
            if self.cpus:
                os.sched_setaffinity(0, self.cpus)
            if self.before_exec:
                self.before_exec()
            os.execvpe(self.argv[0], words, self.env)
        except BaseException as error:
            os.write(2, os.fsencode(f"cannot run {self.argv[0]}: {getattr(error, 'strerror', error)}\n"))
        finally:
            os._exit(127)
