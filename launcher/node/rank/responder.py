"""A thread in each Python rank that says where the rank is, so that looking needs no signal.

A signal interrupts native calls, and faulthandler walks the frames of threads that may be exiting. This thread holds
the GIL while it looks. It takes no signals, and `threading` does not know of it.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _thread
import _warnings
import atexit
import faulthandler
import gc
import os
import sys
from os import getpid, read, write  # a script may patch the module

from . import descriptors

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Callable

STACK_SIGNAL = 41  # only for a rank that is about to be killed. A real-time one: USR1 and USR2 belong to the script
ASK, RECHECK = b"s", b"r"  # from the agent
END_OF_ANSWER, GOODBYE = b"\0", b"\1"  # to the agent
_DEEPEST = 100


def start(recheck: Callable[[], None]) -> None:
    fd = descriptors.find("stacks")
    if fd is None:
        return
    faulthandler.register(STACK_SIGNAL, fd)
    running = _thread.allocate_lock()
    running.acquire()
    mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())  # a new thread inherits it
    try:
        _thread.start_new_thread(_serve, (_thread.get_ident(), recheck, running))
    except RuntimeError:
        return  # the script may need no thread, and should not fail for want of ours
    finally:
        _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)
    atexit.register(_stop, getpid(), running)  # the first to be registered is the last to run
    if sys.version_info >= (3, 12):
        os.register_at_fork(before=_hide_from_the_fork_warning)


def _serve(main: int, recheck: Callable[[], None], running: _thread.LockType) -> None:
    try:
        while (fd := descriptors.find("stacks")) is not None and (requests := read(fd, 4096)):
            if RECHECK in requests:
                recheck()
            answer = _describe(main).encode(errors="backslashreplace") + END_OF_ANSWER if ASK in requests else b""
            while answer and descriptors.find("stacks") is not None:
                answer = answer[write(fd, answer) :]
    except Exception:
        pass  # the agent says that it got no answer; the script's stderr is no place for this
    finally:
        running.release()


def _stop(pid: int, running: _thread.LockType) -> None:
    """Have the agent hang up, so that the thread is gone before the interpreter is taken apart."""
    if getpid() == pid and (fd := descriptors.find("stacks")) is not None:
        try:
            write(fd, GOODBYE)
            running.acquire(timeout=1)
        except (OSError, KeyboardInterrupt):
            pass


def _describe(main: int) -> str:
    """Write the stacks as faulthandler would, the main thread's last."""
    # A collection would run the script's finalizers on this thread, and before 3.11.9 could deadlock in this call.
    collecting = gc.isenabled()
    gc.disable()
    try:
        frames = sys._current_frames()
        del frames[_thread.get_ident()]
        return "\n".join(_one_thread(ident, frames[ident]) for ident in sorted(frames, key=main.__eq__))
    finally:
        if collecting:
            gc.enable()


def _one_thread(ident: int, frame: FrameType | None) -> str:
    lines = [f"Thread 0x{ident:016x} (most recent call first):\n"]
    while frame and len(lines) <= _DEEPEST:
        lines.append(f'  File "{frame.f_code.co_filename}", line {frame.f_lineno or "???"} in {frame.f_code.co_name}\n')
        frame = frame.f_back
    return "".join(lines)


def _hide_from_the_fork_warning() -> None:
    """Python warns of a fork beside other threads. Ours alone is no reason to."""
    text = f"This process (pid={getpid()}) is multi-threaded, use of fork() may lead to deadlocks in the child."
    rule = ("ignore", text, DeprecationWarning, None, 0)
    filters = getattr(sys.modules.get("warnings", _warnings), "filters", [])
    if rule in filters:
        filters.remove(rule)
    if _thread._count() <= 1:
        filters.insert(0, rule)
