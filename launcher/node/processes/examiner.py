"""Examining a rank that is about to die, for the evidence that will be gone with it.

The agent holds a rank at two moments: when it crashes (crash_handshake.py), and when its script raises (child.py).
Meanwhile it can look at /dev/shm and the rank's mapped files, which explain a SIGBUS, and fetch a trace of the rank's
latest collectives, which shows whether the ranks disagreed about them.
"""

from __future__ import annotations

from typing import Callable, Protocol

from ..system import forensics
from ..wire.evidence import Evidence, MappedFile, ShmReading
from ..wire.loop import Loop
from .polling import poll_until
from .responder_link import ResponderLink

_MEASURING_TIMEOUT = 3.0  # a file server may be dead
_TRACE_TIMEOUT = 2.0


class Process(Protocol):
    """The part of a `Child` that its helpers read."""

    pid: int
    returncode: int | None


class Examiner:
    """Adds its findings about one process to `evidence`. Each method returns at once, and calls `then` when done."""

    def __init__(self, loop: Loop, process: Process, responder: ResponderLink, evidence: Evidence) -> None:
        self.measured_at = float("-inf")
        self._loop, self._process, self._responder, self._evidence = loop, process, responder, evidence

    def measure_mappings(self, then: Callable[[], object], crash_is_held: bool = True) -> None:
        """Look at /dev/shm, and at the files that the process and its children have mapped.

        `crash_is_held` is false when the process that crashed was a worker, and is gone already. The reading of
        /dev/shm is then dropped, since the agent's earlier samples say more.
        """

        def finish(found: tuple[ShmReading | None, list[MappedFile]] | None) -> None:
            self.measured_at = self._loop.now
            if found:
                self._evidence.shm, self._evidence.files = found
            if not crash_is_held:
                self._evidence.shm = None
            then()

        self._loop.background_within(_MEASURING_TIMEOUT, lambda: forensics.examine(self._process.pid), finish)

    def take_trace(self, then: Callable[[], object]) -> None:
        """Fetch the rank's latest collectives from its responder, a thread that answers even while the rank is held."""
        answers = self._responder.answers

        def is_over() -> bool:
            return answers.trace is not None or self._process.returncode is not None

        def finish() -> None:
            self._evidence.trace = answers.trace or ""
            then()

        self._responder.ask_for_a_trace(ending=True)
        poll_until(self._loop, is_over, finish, _TRACE_TIMEOUT, period=0.005)
