"""`--dedup`: showing a line once, with a count, where several ranks print the same.

The console holds each line here until all ranks have printed it, or until a short wait is over.
"""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterator

_QUIET_SECONDS, _LONGEST_WAIT_SECONDS, _MOST_BYTES = 2.0, 10.0, 8 << 20
# What torch puts in front of the same message on each rank: its rank, the time and its pid.
_PER_RANK_LEAD = rb"(\[rank\d+\]: ?)?(\[?[IWEV]\d{3,4} [\d:.]+ (\d+ )?|\[?\d{4}-\d\d-\d\d[ T][\d:.,]+\]? )?"


class _Held:
    """A line that waits to be shown, with the number of ranks that have printed it so far."""

    __slots__ = ("first", "key", "last", "line", "prefix", "ranks")

    def __init__(self, key: bytes, prefix: bytes, line: bytes, now: float) -> None:
        self.key, self.prefix, self.line, self.first, self.last = key, prefix, line, now, now
        self.ranks = 0


class Dedup:
    """The held lines of one stream, in order. `everyone` is the number of ranks whose output is shown.

    If a rank prints a line twice, its second copy is counted with the other ranks' second copies.
    """

    def __init__(self) -> None:
        self.everyone = 1
        self._own = re.compile(_PER_RANK_LEAD)
        self._order: deque[_Held] = deque()
        # For each text: its held copies, how many have left, and how many each rank has printed.
        self._open: dict[bytes, tuple[deque[_Held], list[int], dict[int, int]]] = {}
        self._size = 0

    @property
    def holding(self) -> bool:
        return bool(self._order)

    def add(self, rank: int, prefix: bytes, block: bytes, now: float) -> None:
        for line in block[:-1].split(b"\n"):
            key = self._own.sub(b"", line, 1)
            copies, gone, printed = self._open.setdefault(key, (deque(), [0], {}))
            turn = max(printed.get(rank, 0), gone[0])
            printed[rank] = turn + 1
            if turn - gone[0] == len(copies):
                copies.append(_Held(key, prefix, line, now))
                self._order.append(copies[-1])
                self._size += len(line) + 400
            held = copies[turn - gone[0]]
            held.ranks += 1
            held.last = now

    def release(self, now: float) -> Iterator[bytes]:
        """Yield the lines whose wait is over."""
        while self._order:
            held = self._order[0]
            due = held.ranks >= self.everyone or now >= min(
                held.last + _QUIET_SECONDS, held.first + _LONGEST_WAIT_SECONDS
            )
            if not due and self._size < _MOST_BYTES:
                return
            self._order.popleft()
            self._size -= len(held.line) + 400
            copies, gone, _ = self._open[held.key]
            copies.popleft()
            gone[0] += 1
            if not copies:
                del self._open[held.key]
            count = b"  [x%d ranks]" % held.ranks if held.ranks > 1 and held.line.strip() else b""
            yield held.prefix + held.line + count + b"\n"
