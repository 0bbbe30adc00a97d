"""Glancing at a rank's DataLoader workers, so that a wait for data can be followed to the line that causes it.

Each worker gets a thread, which glances at it a few times a second. If the worker is making a batch, the thread writes
one line to a pipe that the agent reads: see watch/workers.py. A line that finds no room there is dropped.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _thread
import os
import sys
from os import write  # bound now, since a script may patch `os`
from time import clock_gettime, monotonic, pthread_getcpuclockid, sleep

from . import descriptors
from .gc_pause import CollectorPause
from .importing import once_imported
from .phases import StackReader

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

PIPE = "workers"  # the descriptor's name
_WORKER_MODULE = "torch.utils.data._utils.worker"
# All workers of a loader together are glanced at once in the first of these times, and each at least in the second.
_PERIOD, _LONGEST_PERIOD = 0.1, 2.0
_GOLDEN_RATIO = 0.618034
_LONGEST_LINE = 4096  # PIPE_BUF: a longer write might be mixed with another worker's


def hook_in(rank: str, open_the_pipe: Callable[[], None] = lambda: None) -> None:
    """Have each worker start its thread. Call it in the rank, and in a process that may become a worker afresh."""
    once_imported(_WORKER_MODULE, lambda module: _start_with_the_watchdog(module, rank, open_the_pipe))


def _start_with_the_watchdog(module: Any, rank: str, open_the_pipe: Callable[[], None]) -> None:
    """Wrap the constructor of the object that each worker makes once, just before its first batch."""
    if not (watchdog := getattr(module, "ManagerWatchdog", None)):
        return
    plain = watchdog.__init__

    def __init__(self: object) -> None:
        plain(self)
        mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())  # a new thread inherits it
        try:
            if info := module.get_worker_info():
                open_the_pipe()
                _thread.start_new_thread(_WorkerWatch(rank, info.id, info.num_workers).run, ())
        except Exception:
            pass  # the worker needs no such thread
        finally:
            _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)

    watchdog.__init__ = __init__


class _WorkerWatch:
    """Watches the thread that makes it, which is that of a rank's worker `number` of `count`."""

    def __init__(self, rank: str, number: int, count: int) -> None:
        self._who, self._main = f"{rank}\t{number}", _thread.get_ident()
        self._period = min(_PERIOD * count, _LONGEST_PERIOD)
        self._reader, self._no_collection = StackReader(), CollectorPause()
        self._cpu_clock = pthread_getcpuclockid(self._main)
        self._cpu_so_far, self._glanced_at = clock_gettime(self._cpu_clock), monotonic()

    def run(self) -> None:
        spread = os.getpid() * _GOLDEN_RATIO
        while True:
            spread = (spread + _GOLDEN_RATIO) % 1
            sleep(self._period * (0.5 + spread))
            self._no_collection.begin()
            try:
                self._glance()
            except Exception:
                return  # the worker's stderr is no place for this
            finally:
                self._no_collection.end()

    def _glance(self) -> None:
        before, self._glanced_at = self._glanced_at, monotonic()
        frames = sys._current_frames()
        del frames[_thread.get_ident()]  # or a reference cycle would keep this frame and all the others alive
        seen = self._reader.read(frames.pop(self._main), below="_worker_loop")
        if "/fetch.py" not in seen.stack.partition(";")[0] or (fd := descriptors.find(PIPE)) is None:
            return
        cpu_before, self._cpu_so_far = self._cpu_so_far, clock_gettime(self._cpu_clock)
        times = f"{self._glanced_at - before:.4f}\t{self._cpu_so_far - cpu_before:.4f}"
        line = f"{self._who}\t{times}\t{seen.at}\t{seen.stack}".encode()[: _LONGEST_LINE - 1] + b"\n"
        try:  # noqa: SIM105  (contextlib is not ours to import)
            write(fd, line)
        except BlockingIOError:
            pass
