"""The agent's end of the socket to a rank's responder.

The responder (rank/responder.py) is a thread inside each Python rank. The agent sends it requests of one byte, for the
rank's stacks or for a trace of its latest collectives. The responder also sends samples of its progress, unasked.
"""

from __future__ import annotations

import contextlib
import os
import socket

from ..rank import responder
from ..system import procs, signal_masks, writes
from .answers import Answers
from .pipes import Pipes, socket_pair


class ResponderLink:
    """Sends requests to one rank's responder, and keeps what comes back in `answers`.

    For a process that is not Python it is never opened, and requests go nowhere.
    """

    def __init__(self, pipes: Pipes) -> None:
        self.answers = Answers()
        self.has_said_goodbye = False  # the rank's exit handlers have run, and Python drops its signal handlers next
        self.is_holding_still = False  # it has confirmed a HOLD_STILL
        self.has_traced_a_timeout = False  # it has sent its trace since NCCL's watchdog timed out, in any rank
        self._pipes, self._fd = pipes, -1
        self._their_end = ""  # the rank's end of the socket, as /proc/PID/fd names it

    def open(self) -> None:
        self._fd = self._pipes.attach("stacks", socket_pair(), self._on_data)
        self.ask(responder.WATCH if self.answers.on_sample else responder.NO_WATCH)
        self._their_end = procs.read_link(f"/proc/self/fd/{self._pipes.theirs['stacks']}")

    def ask(self, request: bytes) -> bool:
        """Send a request, and return whether there is a responder to hear it."""
        return self._pipes.write(self._fd, request)

    def ask_for_a_trace(self, ending: bool) -> None:
        """If the rank is watched, ask for its latest collectives. `answers.trace` is None until they come."""
        if self.answers.on_sample and self.ask(responder.TRACE_AT_THE_END if ending else responder.TRACE):
            self.answers.trace = None

    def ask_for_a_profile(self, steps: int, path: str) -> bool:
        """Have a rank trace its next steps into that file. Return False if it is not watched."""
        return bool(self.answers.on_sample) and self.ask(responder.profile_request(steps, path))

    def can_dump(self, pid: int) -> bool:
        """Tell whether the rank still catches STACK_SIGNAL, and still has the socket that faulthandler dumps to."""
        return self._their_end in writes.descriptors(pid).values() and signal_masks.catches(pid, responder.STACK_SIGNAL)

    def _on_data(self, data: bytes) -> None:
        if responder.GOODBYE in data:
            self.has_said_goodbye = True
            with socket.socket(fileno=os.dup(self._fd)) as duplicate, contextlib.suppress(OSError):
                duplicate.shutdown(socket.SHUT_WR)  # the responder's threads end when they read end of file
        self.is_holding_still |= responder.STILL in data
        self.answers.feed(data.translate(None, responder.GOODBYE + responder.STILL))
