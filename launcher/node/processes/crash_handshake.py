"""Holding a Python rank that crashes, as of SIGBUS or SIGABRT, until the agent has examined it.

In the rank, faulthandler writes its dump into the crash pipe (see rank/crashes.py). That is a packet-mode pipe of one
page, which holds one write, so the crashing process blocks on its second. See O_DIRECT in pipe(2). Then:

1. The agent reads the dump's first words, and stops reading. The process is held.
2. It measures /dev/shm and the mapped files. If gloo or NCCL may have aborted, it fetches the latest collectives too.
   If it has those from NCCL's time-out, it does neither, since the rank's main thread is running on with garbage.
3. It asks the responder, our own thread in the rank, to hold still: faulthandler is about to walk all threads' frames.
4. It reads on. The dump is shown with the rank's stderr, and the process dies.
"""

from __future__ import annotations

import fcntl
import os
import re

from ..rank.responder import GO_ON, HOLD_STILL, RECHECK
from ..system import procs
from ..wire.frames import STDERR
from ..wire.loop import Loop
from . import dumps
from .examiner import Examiner, Process
from .output import Output
from .pipes import F_SETPIPE_SZ, Pipes
from .polling import poll_until
from .responder_link import ResponderLink

_REMEASURE_AFTER = 0.5  # seconds. A crash this soon after the last measurement is not measured again
_HOLD_STILL_TIMEOUT = 0.1
_HOLD_STILL_TIMEOUT_IF_BUSY = 2.0  # while a thread of the rank is running, or waits for a CPU


class CrashHandshake:
    """The agent's end of one rank's crash pipe. `dump` has what faulthandler wrote."""

    def __init__(
        self, loop: Loop, process: Process, pipes: Pipes, output: Output, responder: ResponderLink, examiner: Examiner
    ) -> None:
        self.dump = dumps.Dump()
        self._loop, self._process, self._pipes = loop, process, pipes
        self._output, self._responder, self._examiner = output, responder, examiner
        self._fd = -1

    def open(self) -> None:
        try:
            ends = os.pipe2(os.O_DIRECT | os.O_CLOEXEC)
            fcntl.fcntl(ends[1], F_SETPIPE_SZ, 1)  # the kernel rounds it up to a page
        except OSError:
            ends = os.pipe()  # a plain pipe cannot hold the crashing process, but still carries the dump
        self._fd = self._pipes.attach("crash", ends, self._on_data, self._on_close)

    def _on_data(self, data: bytes) -> None:
        if data.startswith(dumps.START):
            self._output.read_stderr()  # the rank's last words come before the dump
            if self._process.returncode is None and self._loop.now > self._examiner.measured_at + _REMEASURE_AFTER:
                self._hold_and_examine()
        if lines := self.dump.feed(data):
            self._output.add_to_stderr(lines)

    def _on_close(self) -> None:
        if self._process.returncode is None:
            # The script may have closed its end of the pipe, which faulthandler must then stop using.
            self._responder.ask(RECHECK)

    def _hold_and_examine(self) -> None:
        self._pipes.pause(self._fd)
        # This is C++'s message when gloo or NCCL aborts a rank. After an error on the GPU, a trace adds nothing.
        _, was_aborted, reason = self._output.tails[STDERR].rpartition(b"terminate called")
        if was_aborted and self._responder.has_traced_a_timeout:
            self._ask_to_hold_still()
        elif was_aborted and not re.search(rb"(CUDA|HIP) error", reason):
            self._examiner.measure_mappings(lambda: self._examiner.take_trace(self._ask_to_hold_still))
        else:
            self._examiner.measure_mappings(self._ask_to_hold_still)

    def _ask_to_hold_still(self) -> None:
        """Ask the responder to hold still, and let the crash go on once it confirms or the time is up.

        No answer comes if the crashing thread holds the GIL, but then the responder cannot run anyway.
        """
        responder, process, began = self._responder, self._process, self._loop.now
        responder.is_holding_still = not responder.ask(HOLD_STILL)  # with no responder, there is nothing to wait for

        def is_over() -> bool:
            if responder.is_holding_still or process.returncode is not None:
                return True
            return self._loop.now >= began + _HOLD_STILL_TIMEOUT and not procs.wants_a_cpu(process.pid)

        poll_until(self._loop, is_over, self._release, _HOLD_STILL_TIMEOUT_IF_BUSY, period=0.005)

    def _release(self) -> None:
        self._pipes.resume(self._fd)
        # If only a worker crashed, the rank lives on and needs its responder.
        self._loop.later(1, lambda: self._responder.ask(GO_ON))
