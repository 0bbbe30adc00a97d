"""On a connection that was dialled, each frame ends in a MAC over its number and its bytes."""

from __future__ import annotations

import hmac


class Seal:
    """One direction of one connection. The number is not sent: a frame that is replayed or left out fails the next."""

    SIZE = 16

    def __init__(self, key: bytes) -> None:
        self._keyed = hmac.new(key, digestmod="sha256")
        self._count = 0

    def next(self, *pieces: bytes | memoryview) -> bytes:
        mac = self._keyed.copy()
        for piece in (self._count.to_bytes(8, "big"), *pieces):
            mac.update(piece)
        self._count += 1
        return mac.digest()[: self.SIZE]

    def accepts(self, given: bytes, *pieces: bytes) -> bool:
        return hmac.compare_digest(given, self.next(*pieces))
