"""Authentication of the frames on a TCP connection that a node has dialled to its controller.

Each frame ends in a seal: a message authentication code over the frame's number and its bytes. `handshake.py` makes the
keys. A seal does not encrypt.
"""

from __future__ import annotations

import hmac


class Seal:
    """Makes or checks the seals for one direction of one connection.

    A frame's number is counted at both ends and not sent, so a frame that is replayed or left out fails the next check.
    """

    SIZE = 16

    def __init__(self, key: bytes) -> None:
        self._keyed = hmac.new(key, digestmod="sha256")
        self._count = 0

    def next(self, *pieces: bytes | memoryview) -> bytes:
        """Return the seal of the next frame, which consists of these pieces."""
        mac = self._keyed.copy()
        for piece in (self._count.to_bytes(8, "big"), *pieces):
            mac.update(piece)
        self._count += 1
        return mac.digest()[: self.SIZE]

    def accepts(self, given: bytes, *pieces: bytes) -> bool:
        return hmac.compare_digest(given, self.next(*pieces))
