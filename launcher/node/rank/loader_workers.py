"""Keeping DataLoader workers alive through the SIGTERM that Slurm sends to every process of a job.

A worker that dies of it fails its rank, which may have been about to save. So a worker survives SIGTERM if its rank
does. torch's handler, by which a rank ends its own workers, moves to another signal, and `terminate()` sends that one.
See handler_SIGTERM in https://github.com/pytorch/pytorch/blob/main/torch/csrc/DataLoader.cpp
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # as the shim, this imports only built-in modules at first
import os
import sys

from ..system.signal_masks import catches
from .crashes import LOADER_SIGNALS_MODULE
from .importing import once_imported

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_TERMINATE_SIGNAL = 42  # a real-time signal, which takes SIGTERM's place between a rank and its workers


def shield() -> None:
    """In a rank: patch multiprocessing and torch, once they are imported, so that its workers are protected."""
    rank = os.getpid()
    once_imported("multiprocessing.popen_fork", _redirect_terminate)
    once_imported("multiprocessing.forkserver", _shield_the_fork_server)
    os.register_at_fork(
        after_in_child=lambda: _shield_if_it_becomes_a_worker(sys.modules.get(LOADER_SIGNALS_MODULE), rank)
    )


def join(rank: int) -> None:
    """Protect this process if it becomes a DataLoader worker of the process `rank`.

    This is for a process that multiprocessing spawns, or that its fork server forks.
    """
    once_imported(LOADER_SIGNALS_MODULE, lambda module: _shield_if_it_becomes_a_worker(module, rank))


def _shield_if_it_becomes_a_worker(module: Any, rank: int) -> None:
    """Wrap torch's installer of a worker's signal handlers, so that ours go in after it. `rank` is a pid."""

    def on_sigterm(*_: object) -> None:
        # Die as usual in a process that the worker forked, or if the rank itself has no handler.
        if os.getpid() != worker or not catches(rank, _signal.SIGTERM):
            _signal.signal(_signal.SIGTERM, _signal.SIG_DFL)
            os.kill(os.getpid(), _signal.SIGTERM)

    def install_then_shield() -> None:
        import ctypes

        install()
        libc, action = ctypes.CDLL(None), ctypes.create_string_buffer(512)  # larger than any struct sigaction
        # Copy torch's native SIGTERM handler to the other signal.
        if libc.sigaction(_signal.SIGTERM, None, action) == 0 and libc.sigaction(_TERMINATE_SIGNAL, action, None) == 0:
            _signal.signal(_signal.SIGTERM, on_sigterm)
            _signal.siginterrupt(_signal.SIGTERM, False)

    worker, install = os.getpid(), getattr(module, "_set_worker_signal_handlers", lambda: None)
    if module:
        module._set_worker_signal_handlers = install_then_shield


def _redirect_terminate(popen_fork: Any) -> None:
    """Have `terminate()` send a protected worker _TERMINATE_SIGNAL. Every start method inherits from this `Popen`."""
    plain = popen_fork.Popen.terminate

    def terminate(self: Any) -> None:
        if self.returncode is None and catches(self.pid, _TERMINATE_SIGNAL):
            self._send_signal(_TERMINATE_SIGNAL)
        else:
            plain(self)

    popen_fork.Popen.terminate = terminate


def _shield_the_fork_server(forkserver: Any) -> None:
    """Start the fork server with SIGTERM blocked, since workers end when their parent does.

    Its children inherit the block, and spawned_workers.py unblocks the signal in them.
    """
    plain = forkserver.ForkServer.ensure_running

    def ensure_running(self: Any) -> None:
        forkserver.resource_tracker.ensure_running()  # start the tracker first, since starting it unblocks SIGTERM
        before = _signal.pthread_sigmask(_signal.SIG_BLOCK, [_signal.SIGTERM])
        try:
            plain(self)
        finally:
            _signal.pthread_sigmask(_signal.SIG_SETMASK, before)

    forkserver.ForkServer.ensure_running = ensure_running
