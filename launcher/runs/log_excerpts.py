"""Each rank's first and last lines, kept in memory for the day when a part of the log has to be left out."""

from __future__ import annotations

import threading
from collections import deque
from typing import NamedTuple

_FOR_ALL, _MOST_FOR_ONE, _LEAST_FOR_ONE = 4 << 20, 64 << 10, 1 << 10  # bytes at either end


class Piece(NamedTuple):
    """Whole lines of one rank, or of launch's own."""

    moment: float
    prefix: bytes
    lines: bytes


class _Ends:
    """One rank's. Each piece has its place in the log: the number of its member, and its own in that."""

    def __init__(self) -> None:
        self.first: list[tuple[int, int, Piece]] = []
        self.last: deque[tuple[int, int, Piece]] = deque()
        self.first_size = self.last_size = 0


class Excerpts:
    def __init__(self) -> None:
        self._by_prefix: dict[bytes, _Ends] = {}
        self._lock = threading.Lock()

    def note(self, member: int, pieces: list[Piece]) -> None:
        share = max(min(_FOR_ALL // (len(self._by_prefix) + 1), _MOST_FOR_ONE), _LEAST_FOR_ONE)
        with self._lock:
            for place, piece in enumerate(pieces):
                ends, lines = self._by_prefix.setdefault(piece.prefix, _Ends()), piece.lines
                if ends.first_size < share:
                    cut = lines.rfind(b"\n", 0, share) + 1
                    ends.first.append(
                        (member, 2 * place, piece._replace(lines=lines[:cut] or _shortened(lines, share)))
                    )
                    ends.first_size += min(len(lines), share)
                    lines = lines[cut or lines.find(b"\n") + 1 :]
                if len(lines) > share:
                    lines = lines[lines.find(b"\n", -share - 1) + 1 :] or _shortened(lines[-share:], share)
                if lines:
                    ends.last.append((member, 2 * place + 1, piece._replace(lines=lines)))
                    ends.last_size += len(lines)
                    while ends.last_size - len(ends.last[0][2].lines) >= share:
                        ends.last_size -= len(ends.last.popleft()[2].lines)

    def within(self, members: range) -> list[Piece]:
        """List those that lie in these members, in their order."""
        with self._lock:
            found = [each for ends in self._by_prefix.values() for each in (*ends.first, *ends.last)]
        return [piece for member, _, piece in sorted(found, key=lambda each: each[:2]) if member in members]


def _shortened(line: bytes, size: int) -> bytes:
    return line[:size].rstrip(b"\n") + b" [part of a longer line]\n"
