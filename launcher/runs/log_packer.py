"""Turning a run's lines into compressed members of its log, on a thread that touches no disk."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator

from ..text.secrets import Secrets
from . import log_format
from .log_excerpts import Excerpts, Piece
from .log_format import Block

_PAUSE = 0.4  # longer would compress better, and show `launch logs -f` less promptly
_BLOCK, _MOST_WAITING, _OVERHEAD = 1 << 20, 8 << 20, 100
_SAME_TIME = 0.01


class Packer:
    """`take` gets each member with its number, and the size of its text."""

    def __init__(self, excerpts: Excerpts, secrets: Secrets, take: Callable[[int, bytes, int], object]) -> None:
        self._excerpts, self._secrets, self._take = excerpts, secrets, take
        self._waiting: list[Piece] = []
        self._backlog = self._count = 0
        self._changed = threading.Condition()
        self._packing = threading.Lock()
        self._closed = False
        self._thread = threading.Thread(target=self._work, daemon=True, name="launch-log")

    def start(self) -> None:
        self._thread.start()

    def add(self, prefix: bytes, lines: bytes) -> None:
        """In a flood it waits a moment for the compression, which is all that the log ever costs the job."""
        with self._changed:
            while self._backlog > _MOST_WAITING and self._thread.is_alive():
                self._changed.wait(_PAUSE)
            self._waiting.append(Piece(time.time(), prefix, lines))
            self._backlog += len(lines) + _OVERHEAD
            if self._backlog > _BLOCK:
                self._changed.notify_all()

    def flush(self) -> None:
        with self._packing:
            with self._changed:
                pieces, self._waiting = self._waiting, []
            for batch in _batches(pieces):
                self._count += 1
                masked = [Piece(moment, prefix, self._secrets.mask_lines(lines)) for moment, prefix, lines in batch]
                self._excerpts.note(self._count, masked)
                block = block_of(masked)
                self._take(self._count, log_format.encode(block), len(block.text))
                with self._changed:
                    self._backlog -= sum(len(piece.lines) + _OVERHEAD for piece in batch)
                    self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _work(self) -> None:
        while not self._closed:
            with self._changed:
                self._changed.wait_for(lambda: self._closed or (self._waiting and self._backlog > _BLOCK), _PAUSE)
            self.flush()


def _batches(pieces: list[Piece]) -> Iterator[list[Piece]]:
    batch: list[Piece] = []
    size = 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece.lines)
        if size >= _BLOCK or len(batch) == log_format.MOST_TIMES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def block_of(pieces: list[Piece]) -> Block:
    parts: list[bytes | memoryview] = []
    times: list[tuple[int, float]] = []
    size = 0
    for moment, prefix, lines in pieces:
        if not times or abs(moment - times[-1][1]) >= _SAME_TIME:
            times.append((size, moment))
        is_one_line = not prefix or lines.find(b"\n") == len(lines) - 1  # it may be of 16 MiB, and is then not copied
        rest = lines if is_one_line else memoryview(lines.replace(b"\n", b"\n" + prefix))[: -len(prefix)]
        parts += prefix, rest
        size += len(prefix) + len(rest)
    return Block(b"".join(parts), times)
