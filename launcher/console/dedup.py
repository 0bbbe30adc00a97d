"""`--dedup`: showing a line once, with a count, where several ranks print the same.

The console holds each line here until all ranks have printed it, or until a short wait is over.
"""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterator

# A line waits until no rank has repeated it for _QUIET_SECONDS, and at most _LONGEST_WAIT_SECONDS. Lines go early
# while they take more than _MOST_BYTES. Each counts as its length plus 400 bytes of overhead.
_QUIET_SECONDS, _LONGEST_WAIT_SECONDS, _MOST_BYTES = 2.0, 10.0, 8 << 20
# What torch puts in front of the same message on each rank: its rank, the time and its pid, as in "[rank3]:W0102
# 12:34:56.789 4242 ". Lines are compared without it.
_PER_RANK_LEAD = rb"(\[rank\d+\]: ?)?(\[?[IWEV]\d{3,4} [\d:.]+ (\d+ )?|\[?\d{4}-\d\d-\d\d[ T][\d:.,]+\]? )?"


class _Held:
    """A line that waits to be shown, with the number of ranks that have printed it so far.

    `key` is the text by which it is compared. `first` and `last` are the times at which it first and last came.
    """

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
        self._lead = re.compile(_PER_RANK_LEAD)
        self._order: deque[_Held] = deque()
        # For each key: its held copies, how many copies were released, and how many each rank has printed. The second
        # is a list of one number, so that it can be changed in place.
        self._by_key: dict[bytes, tuple[deque[_Held], list[int], dict[int, int]]] = {}
        self._held_bytes = 0

    @property
    def holding(self) -> bool:
        return bool(self._order)

    def add(self, rank: int, prefix: bytes, block: bytes, now: float) -> None:
        for line in block[:-1].split(b"\n"):
            key = self._lead.sub(b"", line, 1)
            copies, released, printed = self._by_key.setdefault(key, (deque(), [0], {}))
            turn = max(printed.get(rank, 0), released[0])  # which copy of the line this is, from 0
            printed[rank] = turn + 1
            if turn - released[0] == len(copies):
                copies.append(_Held(key, prefix, line, now))
                self._order.append(copies[-1])
                self._held_bytes += len(line) + 400
            held = copies[turn - released[0]]
            held.ranks += 1
            held.last = now

    def release(self, now: float) -> Iterator[bytes]:
        """Yield the lines whose wait is over."""
        while self._order:
            held = self._order[0]
            due = held.ranks >= self.everyone or now >= min(
                held.last + _QUIET_SECONDS, held.first + _LONGEST_WAIT_SECONDS
            )
            if not due and self._held_bytes < _MOST_BYTES:
                return
            self._order.popleft()
            self._held_bytes -= len(held.line) + 400
            copies, released, _ = self._by_key[held.key]
            copies.popleft()
            released[0] += 1
            if not copies:
                del self._by_key[held.key]
            count = b"  [x%d ranks]" % held.ranks if held.ranks > 1 and held.line.strip() else b""
            yield held.prefix + held.line + count + b"\n"
