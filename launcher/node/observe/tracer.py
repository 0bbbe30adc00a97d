"""The tracer: the loop that follows a command and all its descendants from stop to stop, and fills in a `Uses`.

On a network file system a call is noted when it returns. The process has then waited for the server itself, beside its
siblings, and the tracer's own look at the path is answered from the kernel's cache. Nothing has been read by then.
"""

from __future__ import annotations

import contextlib
import os
import re
import signal
import time
from typing import Callable

from . import stand_in, system_calls, tracee
from .connections import Connections
from .file_calls import AtReturn, FileCalls
from .pythons import Pythons
from .rings import Rings
from .tracee import Tracee
from .uses import Uses

_EXEC, _SECCOMP, _STOP = 4, 7, 128  # PTRACE_EVENT_...
_AT_A_CALL = signal.SIGTRAP | 0x80
_WAIT_FOR_THREADS_TOO = 0x40000000  # __WALL
_BUSY_WAIT = 0.0003  # seconds
_CHANGE_WHAT_PATHS_MEAN = ("mount", "move_mount", "chroot", "pivot_root", "setns")


def why_impossible() -> str:
    """Say why no process can be watched on this machine, or return ""."""
    system = os.uname()
    if system.machine not in system_calls.MACHINES:
        return f"launch cannot trace programs on {system.machine}"
    # Before that, the stops at a call came in another order: see "PTRACE_EVENT_SECCOMP stops" in ptrace(2).
    if [int(number) for number in re.findall(r"\d+", system.release)[:2]] < [4, 8]:
        return "Linux is older than 4.8"
    if not (child := os.fork()):
        with contextlib.suppress(OSError):
            system_calls.install_filter()
            os._exit(0)
        os._exit(1)
    return "seccomp is not allowed here" if os.waitpid(child, 0)[1] else ""


def _next_event() -> tuple[int, int]:
    """Wait for a stop or an exit. Stops come in bursts, and waking an idle CPU for each would double their cost."""
    deadline = time.perf_counter() + _BUSY_WAIT
    while time.perf_counter() < deadline:
        if (event := os.waitpid(-1, _WAIT_FOR_THREADS_TOO | os.WNOHANG))[0]:
            return event
        os.sched_yield()
    return os.waitpid(-1, _WAIT_FOR_THREADS_TOO)


class Tracer:
    """Follows the processes that have been seized, and their descendants.

    `on_obstructed` is called if a process is about to do what a traced one cannot. That process is then never resumed,
    and the caller has to end the command. With `redo_maps`, see hook/_launch_datasets.py.
    """

    def __init__(self, uses: Uses, env: dict[str, str], redo_maps: bool, on_obstructed: Callable[[], object]) -> None:
        self._uses, self._on_obstructed = uses, on_obstructed
        self._pythons = Pythons(uses, redo_maps)
        self._files = FileCalls(uses, self._pythons)
        self._connections = Connections(uses, env)
        self._rings = Rings()
        self._at_return: dict[int, AtReturn] = {}  # by thread
        self._has_own_view = False  # the command has mounted something, so its paths may not be ours

    def run(self) -> None:
        """Return once no traced process is left."""
        while True:
            try:
                tid, status = _next_event()
            except ChildProcessError:
                self._pythons.finish()
                return
            if os.WIFSTOPPED(status):
                with contextlib.suppress(ProcessLookupError):
                    self._on_stop(Tracee(tid), status >> 16, os.WSTOPSIG(status))
            else:
                self._at_return.pop(tid, None)
                self._connections.forget(tid)

    def _on_stop(self, thread: Tracee, event: int, number: int) -> None:
        if event == _STOP and number != signal.SIGTRAP:  # it was stopped by a signal, and waits for SIGCONT
            thread.resume(tracee.STAY_STOPPED)
            return
        try:
            if event == _SECCOMP and not self._on_call(thread):
                self._on_obstructed()
                return
            if event == _EXEC:
                self._on_new_program(thread)
            elif number == _AT_A_CALL:
                self._on_step(thread)
        except (ProcessLookupError, FileNotFoundError):
            pass  # it has been killed
        except PermissionError:
            self._uses.cannot_see("one of its programs does not let itself be looked into")
        except Exception as error:  # the command must go on, whatever is wrong here
            self._uses.cannot_see(f"launch failed to follow it ({type(error).__name__}: {error})")
        is_awaited = thread.tid in self._at_return or self._connections.follows(thread.tid)
        is_a_signal = not event and number != _AT_A_CALL
        thread.resume(tracee.TO_NEXT_CALL if is_awaited else tracee.CONTINUE, number if is_a_signal else 0)

    def _on_call(self, thread: Tracee) -> bool:
        """Take in a call that the filter has stopped. Return False if it cannot be made while the thread is traced."""
        if thread.message() == system_calls.FOREIGN_CALL:
            self._uses.cannot_see("it runs a 32-bit program")
            return True
        number, arguments = thread.call()
        name = system_calls.NAMES.get(number, "")
        if name in ("ptrace", "clone"):  # the filter stops only at a clone that would escape the tracer
            self._uses.cannot_see("it traces another process")
            return False
        if name.startswith("io_uring"):
            if not self._uses.unseen and self._rings.hides_something(thread, name, arguments):
                self._uses.cannot_see("it opens files through io_uring")
        elif name in _CHANGE_WHAT_PATHS_MEAN:
            # Its paths are left alone from now on. One could lead to a FUSE server that is stopped, waiting for us.
            self._uses.cannot_see("it mounts a file system, or enters a container")
            self._has_own_view = True
        elif name in ("connect", "listen"):
            self._connections.on_call(thread, name, arguments)
        elif self._has_own_view:
            pass
        elif name in ("execve", "execveat"):
            return self._on_exec(thread, name, arguments)
        elif at_return := self._files.on_call(thread, name, arguments):
            self._at_return[thread.tid] = at_return
        return True

    def _on_exec(self, thread: Tracee, name: str, arguments: list[int]) -> bool:
        path, is_whole = thread.path(arguments[0]) if name == "execve" else thread.path(arguments[1], arguments[0])
        if not path or not self._uses.seen.get(self._uses.look(path, False, is_whole), (0,))[0]:
            return True
        if self._uses.was_traced:
            self._uses.programs.add(path)
        if not (why := stand_in.why_needed(thread, path)):
            return True
        self._uses.cannot_see(f"it runs {os.path.basename(path)}, which {why}")
        return name == "execve" and stand_in.take_over(thread, path, *arguments[1:3])

    def _on_new_program(self, thread: Tracee) -> None:
        self._at_return.pop(thread.tid, None)
        self._uses.was_traced = True
        if self._has_own_view:
            return
        program = self._uses.look(thread.program(), True, True)
        if not self._pythons.hook_into(thread, program):
            self._uses.opened_by(program, program)
            with open(f"/proc/{thread.tid}/cmdline", "rb") as file:
                self._uses.command_lines.add(file.read(1 << 16))

    def _on_step(self, thread: Tracee) -> None:
        """Take in a stop at the entry or the return of a call, which only a thread that is awaited makes."""
        if at_return := self._at_return.pop(thread.tid, None):
            at_return(thread.result())
        elif self._connections.follows(thread.tid):
            self._connections.on_step(thread)
