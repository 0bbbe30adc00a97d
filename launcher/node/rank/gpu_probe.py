"""Asking a rank's GPU whether it still does any work, once the attempt has failed or hangs.

When a GPU sticks, every rank waits in the same collective, and NCCL's counts cannot tell whose GPU it is. But a GPU
that only waits for its peers still reaches an event on a new stream, and a stuck one does not. No kernel runs, and no
memory is taken. It calls the CUDA runtime that torch has loaded, through ctypes, which lets go of the GIL.
"""

from __future__ import annotations

import _thread
import os
import sys
from time import sleep

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# From CUDA's driver_types.h.
_NOT_READY, _NON_BLOCKING, _DISABLE_TIMING, _RELAXED_CAPTURE_MODE = 600, 1, 2, 2
# Streams share a few hardware queues, 8 unless CUDA_DEVICE_MAX_CONNECTIONS says otherwise, and a stream that waits for
# a collective holds up its queue. So the probe tries many streams, and is of no use where there are fewer queues.
_STREAMS, _QUEUES = 32, 8
_POLLS, _POLL_PERIOD, _TIMEOUT = 100, 0.01, 3.0


class GpuProbe:
    """One question to the GPU with this index, or to none if that is not known."""

    def __init__(self, device: int | None) -> None:
        self._device = device
        self._answers: bool | None = None
        self._error = ""

    def run(self) -> tuple[bool | None, str]:
        """Return whether the GPU answers, or None if that cannot be told, and the error that CUDA gives, if any.

        The calling thread is left on that GPU, so that its later calls make no context on GPU 0.
        """
        if self._device is None or not (ctypes := sys.modules.get("ctypes")):
            return None, ""
        is_over = _thread.allocate_lock()
        is_over.acquire()
        try:
            cuda = ctypes.CDLL(None)
            cuda.cudaGetErrorString.restype = ctypes.c_char_p
            # A call may block for good, behind one that the main thread is in. That says nothing about the GPU.
            _thread.start_new_thread(self._ask, (ctypes, cuda, is_over))
        except (AttributeError, OSError, RuntimeError):  # it is not CUDA, or no thread can be had
            return None, ""
        if is_over.acquire(timeout=_TIMEOUT):
            self._enter(ctypes, cuda)
        return self._answers, self._error

    def _enter(self, ctypes: Any, cuda: Any) -> int:
        """Move this thread to the GPU, and keep its calls from breaking a graph that another thread is capturing."""
        cuda.cudaThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(_RELAXED_CAPTURE_MODE)))
        return int(cuda.cudaSetDevice(self._device))

    def _ask(self, ctypes: Any, cuda: Any, is_over: _thread.LockType) -> None:
        try:
            status = self._enter(ctypes, cuda) or self._reach_an_event(ctypes, cuda)
            if status not in (0, _NOT_READY):
                self._error = cuda.cudaGetErrorString(status).decode()
            elif not status or int(os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS", _QUEUES)) >= _QUEUES:
                self._answers = not status
        except Exception:
            pass  # the script's stderr is no place for this
        finally:
            is_over.release()

    def _reach_an_event(self, ctypes: Any, cuda: Any) -> int:
        """Return 0 once the GPU has reached an event, or else CUDA's last status."""
        events: list[Any] = []
        status = _NOT_READY
        for _ in range(_POLLS):
            if len(events) < _STREAMS:  # they are never destroyed, since that may wait for the GPU
                stream, event = ctypes.c_void_p(), ctypes.c_void_p()
                if failure := (
                    cuda.cudaStreamCreateWithFlags(ctypes.byref(stream), _NON_BLOCKING)
                    or cuda.cudaEventCreateWithFlags(ctypes.byref(event), _DISABLE_TIMING)
                    or cuda.cudaEventRecord(event, stream)
                ):
                    return int(failure)
                events.append(event)
            sleep(_POLL_PERIOD)
            status = next((each for each in map(cuda.cudaEventQuery, events) if each != _NOT_READY), _NOT_READY)
            if status != _NOT_READY:
                break
        return status
