"""Extending a rank's crash reporting to the workers that multiprocessing starts afresh, by spawn or a fork server.

From Python 3.14 on, multiprocessing does so by default. A forked worker inherits the pipe through which the agent holds
and examines a crashing process (crashes.py). A fresh one has to be told of it, so an object that sets it up is added to
the data that multiprocessing sends it: see `get_preparation_data` in multiprocessing/spawn.py. Under Slurm, the same
object has the worker survive SIGTERM (loader_workers.py). It also has the worker run the frozen code (frozen.py),
and has it watched (worker_watch.py).
"""

from __future__ import annotations

import os
import sys

from ..location import NODE_FOLDER
from . import descriptors, frozen, worker_watch
from .crashes import LOADER_SIGNALS_MODULE, CrashReporter
from .importing import once_imported

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# The worker cannot import our package by name, so this code makes one from the folder's path. It ignores all errors,
# since the worker must start even if this fails.
_IN_THE_WORKER = """
import _signal, sys
try:
    shielded_by and _signal.pthread_sigmask(_signal.SIG_UNBLOCK, [_signal.SIGTERM])
    sys.modules.setdefault("_launch_node", type(sys)("_launch_node")).__path__ = [folder]
    from _launch_node.rank import frozen, loader_workers, spawned_workers
    table and frozen.join(script, table)
    shielded_by and loader_workers.join(shielded_by)
    glances and spawned_workers.have_it_watched(*glances)
    crashes and spawned_workers.join(*crashes)
except Exception:
    pass
"""


class _WorkerSetUp:
    """An object whose unpickling, in the worker, runs `_IN_THE_WORKER`."""

    def __init__(self, reports_crashes: bool, shielded_by: int) -> None:
        self._reports_crashes = reports_crashes
        self._shielded_by = shielded_by  # the rank's pid if workers are to survive SIGTERM, or else 0

    def __reduce__(self) -> tuple[object, ...]:
        crashes, glances = _way_to("crash") if self._reports_crashes else None, _way_to(worker_watch.PIPE)
        variables = {"folder": NODE_FOLDER, "crashes": crashes, "glances": glances, "shielded_by": self._shielded_by}
        script = getattr(sys.modules.get("__main__"), "__file__", None) or ""  # which the worker runs again
        return exec, (_IN_THE_WORKER, {**variables, "table": frozen.table_path(), "script": script})


def _way_to(name: str) -> tuple[str, str] | None:
    """Return the path by which a worker can open one of the rank's pipes, and the pipe's `descriptors.identity`."""
    fd = descriptors.find(name)
    return None if fd is None else (f"/proc/{os.getpid()}/fd/{fd}", descriptors.identity(fd))


def _open(pipe: str, known_as: str) -> int | None:
    """Open a pipe that `_way_to` has named, unless the path leads to another file by now."""
    found = os.stat(pipe)
    # A blocking open would hang if the agent has gone.
    return os.open(pipe, os.O_WRONLY | os.O_NONBLOCK) if f"{found.st_dev}.{found.st_ino}" == known_as else None


def set_up_when_spawned(reports_crashes: bool, shields: bool) -> None:
    """In a rank: set up each worker that starts afresh.

    With `reports_crashes` it calls `join`, and with `shields`, `loader_workers.join`.
    """
    set_up = _WorkerSetUp(reports_crashes, shielded_by=os.getpid() if shields else 0)

    def extend_what_is_sent(spawn: Any) -> None:
        plain = spawn.get_preparation_data

        def get_preparation_data(name: str) -> dict[str, object]:
            return {**plain(name), "launch": set_up}

        descriptors.replace(spawn, get_preparation_data)

    once_imported("multiprocessing.spawn", extend_what_is_sent)


def have_it_watched(pipe: str, known_as: str) -> None:
    """In a new process: once it turns out to be a DataLoader's worker, open the pipe for the glances at it."""

    def open_the_pipe() -> None:
        if (fd := _open(pipe, known_as)) is not None:
            descriptors.adopt(worker_watch.PIPE, fd)

    worker_watch.hook_in(os.environ.get("RANK", "0"), open_the_pipe)


def join(pipe: str, known_as: str) -> None:
    """In a worker: open the rank's crash pipe, and send faulthandler's dumps there."""
    import faulthandler
    import fcntl

    if faulthandler.is_enabled() or (fd := _open(pipe, known_as)) is None:
        return
    fcntl.fcntl(fd, fcntl.F_SETFL, os.O_DIRECT)  # blocking, and in packets, like the rank's own end
    descriptors.adopt("crash", fd)
    crashes = CrashReporter()
    crashes.arm()
    descriptors.guard(crashes.recheck)
    once_imported(LOADER_SIGNALS_MODULE, lambda _: crashes.run_before_loader_handlers())
