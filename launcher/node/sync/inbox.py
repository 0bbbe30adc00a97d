"""The queue that takes the frames of `--sync` from an agent's event loop to the thread that writes the files.

It lies apart from `receiver.py` because every agent imports it, and the receiver loads OpenSSL, which takes memory.
"""

from __future__ import annotations

import threading
from collections import deque

from ..system.private_dir import NodeError


class Inbox:
    """A queue of frame bodies, with one reader. None in it means that the sync is called off."""

    def __init__(self) -> None:
        self.reading = threading.Lock()  # the reader holds this until it has removed its half-written files
        self._pieces: deque[bytes | None] = deque()
        self._count = threading.Semaphore(0)

    def put(self, piece: bytes | None) -> None:
        self._pieces.append(piece)
        self._count.release()

    def get(self) -> bytes:
        """Wait for the next frame's body. Raises NodeError once the inbox is closed."""
        self._count.acquire()
        if (piece := self._pieces.popleft()) is None:
            raise NodeError("--sync was interrupted")
        return piece

    def close(self) -> None:
        """Interrupt the reader, and give it a moment to remove its half-written files."""
        self.put(None)
        self.reading.acquire(timeout=2)
