"""Parsing what a rank's responder sends to the agent: stacks, traces of collectives, and samples of progress.

The responder (rank/responder.py) is our thread inside a Python rank. Each of its answers ends with END_OF_ANSWER, and
one that is not a stack begins with MARK. faulthandler writes to the same socket, with no framing at all.
"""

from __future__ import annotations

import contextlib
from typing import Callable

from ..rank import exceptions, responder
from ..wire.progress import Sample
from ..wire.records import load

_MAX_STACK_BYTES, _MAX_TRACE_BYTES = 64 << 10, 512 << 10


class Answers:
    """The latest answer of each kind from one rank. Samples are not kept, but passed to `on_sample`."""

    def __init__(self) -> None:
        self.stack = b""  # the last complete answer with stacks
        self.dumped = b""  # what faulthandler wrote, and then perhaps the start of the next stack
        self.trace: str | None = ""  # None while one is awaited
        self.on_sample: Callable[[Sample], object] | None = None
        self._after_mark: bytes | None = None  # the trace or sample received so far, or None outside of one

    def feed(self, data: bytes) -> None:
        """Take the next bytes from the socket, which may end anywhere in an answer."""
        *whole, rest = data.split(responder.END_OF_ANSWER)
        for piece in whole:
            self._gather(piece)
            self._finish()
        self._gather(rest)

    def _gather(self, piece: bytes) -> None:
        if self._after_mark is None:
            plain, mark, piece = piece.partition(responder.MARK)
            self.dumped = (self.dumped + plain)[-_MAX_STACK_BYTES:]
            self._after_mark = b"" if mark else None
        if self._after_mark is not None:
            self._after_mark = (self._after_mark + piece)[:_MAX_TRACE_BYTES]

    def _finish(self) -> None:
        marked, self._after_mark = self._after_mark, None
        if marked is None:
            self.dumped, _, self.stack = self.dumped.rpartition(responder.START_OF_STACK)
        elif marked.startswith(responder.TRACE):
            self.trace = marked[1:].decode(errors="replace")
        elif self.on_sample:
            with contextlib.suppress(ValueError, TypeError):  # garbage, if the script itself wrote to the socket
                self.on_sample(load(Sample, exceptions.unpack(marked[1:].decode())))
