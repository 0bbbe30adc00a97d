"""Keeps each rank's first and last lines in memory, in case a part of the run's log has to be left out.

That happens when the log reaches its size limit, or its disk is full or hung. log_writer.py then writes these lines in
place of the missing part. The log is a series of numbered gzip members, so a part of it is a range of those numbers.
"""

from __future__ import annotations

import threading
from collections import deque
from typing import NamedTuple

# These limit the bytes that are kept of the ranks' first lines. The same limits apply to their last lines.
_BYTES_FOR_ALL_RANKS, _MOST_BYTES_PER_RANK, _LEAST_BYTES_PER_RANK = 4 << 20, 64 << 10, 1 << 10


class Piece(NamedTuple):
    """Whole lines of one rank, or of launch's own, that arrived at one `moment`. `prefix` goes in front of each."""

    moment: float
    prefix: bytes
    lines: bytes


class _RankExcerpt:
    """One rank's first and last lines. Each piece comes with its member's number and its position in that member."""

    def __init__(self) -> None:
        self.first: list[tuple[int, int, Piece]] = []
        self.last: deque[tuple[int, int, Piece]] = deque()
        self.first_size = self.last_size = 0


class Excerpts:
    """The first and last lines of all ranks, which it tells apart by their prefixes. Any thread may use it."""

    def __init__(self) -> None:
        self._by_prefix: dict[bytes, _RankExcerpt] = {}
        self._lock = threading.Lock()

    def note(self, member: int, pieces: list[Piece]) -> None:
        """Take in the pieces of one member, and keep what is among a rank's first or latest lines."""
        bytes_per_rank = max(
            min(_BYTES_FOR_ALL_RANKS // (len(self._by_prefix) + 1), _MOST_BYTES_PER_RANK), _LEAST_BYTES_PER_RANK
        )
        with self._lock:
            # A piece may be split between `first` and `last`. The positions 2n and 2n + 1 keep its parts in order.
            for place, piece in enumerate(pieces):
                excerpt, lines = self._by_prefix.setdefault(piece.prefix, _RankExcerpt()), piece.lines
                if excerpt.first_size < bytes_per_rank:
                    cut = lines.rfind(b"\n", 0, bytes_per_rank) + 1
                    excerpt.first.append(
                        (member, 2 * place, piece._replace(lines=lines[:cut] or _shortened(lines, bytes_per_rank)))
                    )
                    excerpt.first_size += min(len(lines), bytes_per_rank)
                    lines = lines[cut or lines.find(b"\n") + 1 :]
                if len(lines) > bytes_per_rank:
                    lines = lines[lines.find(b"\n", -bytes_per_rank - 1) + 1 :] or _shortened(
                        lines[-bytes_per_rank:], bytes_per_rank
                    )
                if lines:
                    excerpt.last.append((member, 2 * place + 1, piece._replace(lines=lines)))
                    excerpt.last_size += len(lines)
                    while excerpt.last_size - len(excerpt.last[0][2].lines) >= bytes_per_rank:
                        excerpt.last_size -= len(excerpt.last.popleft()[2].lines)

    def within(self, members: range) -> list[Piece]:
        """List the pieces that were kept of these members, in the log's order."""
        with self._lock:
            found = [each for ends in self._by_prefix.values() for each in (*ends.first, *ends.last)]
        return [piece for member, _, piece in sorted(found, key=lambda each: each[:2]) if member in members]


def _shortened(line: bytes, size: int) -> bytes:
    return line[:size].rstrip(b"\n") + b" [part of a longer line]\n"
