"""Extending a rank's crash reporting to the workers that multiprocessing starts afresh, by spawn or a fork server.

From Python 3.14 on, multiprocessing does so by default. A forked worker inherits the pipe through which the agent holds
and examines a crashing process (crashes.py). A fresh one has to be told of it, so an object that sets it up is added to
the data that multiprocessing sends it: see `get_preparation_data` in multiprocessing/spawn.py. Under Slurm, the same
object has the worker survive SIGTERM (loader_workers.py). It also has the worker run the frozen code (frozen.py).
"""

from __future__ import annotations

import os
import sys

from ..location import NODE_FOLDER
from . import descriptors, frozen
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
    pipe and spawned_workers.join(pipe, known_as)
except Exception:
    pass
"""


class _WorkerSetUp:
    """An object whose unpickling, in the worker, runs `_IN_THE_WORKER`."""

    def __init__(self, reports_crashes: bool, shielded_by: int) -> None:
        self._reports_crashes = reports_crashes
        self._shielded_by = shielded_by  # the rank's pid if workers are to survive SIGTERM, or else 0

    def __reduce__(self) -> tuple[object, ...]:
        fd = descriptors.find("crash") if self._reports_crashes else None
        pipe, known_as = ("", "") if fd is None else (f"/proc/{os.getpid()}/fd/{fd}", descriptors.identity(fd))
        variables = {"folder": NODE_FOLDER, "pipe": pipe, "known_as": known_as, "shielded_by": self._shielded_by}
        script = getattr(sys.modules.get("__main__"), "__file__", None) or ""  # which the worker runs again
        return exec, (_IN_THE_WORKER, {**variables, "table": frozen.table_path(), "script": script})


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


def join(pipe: str, known_as: str) -> None:
    """In a worker: open the rank's crash pipe by its path in /proc, and send faulthandler's dumps there.

    `known_as` is the pipe's `descriptors.identity`. Nothing is done if the path leads to another file by now.
    """
    import faulthandler
    import fcntl

    found = os.stat(pipe)
    if f"{found.st_dev}.{found.st_ino}" != known_as or faulthandler.is_enabled():
        return
    fd = os.open(pipe, os.O_WRONLY | os.O_NONBLOCK)  # a blocking open would hang if the agent has gone
    fcntl.fcntl(fd, fcntl.F_SETFL, os.O_DIRECT)  # blocking, and in packets, like the rank's own end
    os.environ[descriptors.VARIABLE] = descriptors.hand_over({"crash": fd})
    descriptors.take_over()
    crashes = CrashReporter()
    crashes.arm()
    descriptors.guard(crashes.recheck)
    once_imported(LOADER_SIGNALS_MODULE, lambda _: crashes.run_before_loader_handlers())
