"""One end of a connection that carries frames, such as the link between the controller and an agent.

A channel reads and writes a socket or a pair of pipes on the event loop, and never blocks: what cannot be written at
once is queued. It may also authenticate each frame (`seal.py`) and encrypt the stream (`tunnel.py`).
"""

from __future__ import annotations

import os
from collections import deque
from typing import TYPE_CHECKING, Callable

from .frames import MARKER, Decoder, ProtocolError, header
from .loop import Loop
from .messages import encode
from .records import Record

if TYPE_CHECKING:  # these load OpenSSL, which would take a fifth of the memory of an agent that needs neither
    from .seal import Seal
    from .tunnel import Tunnel


class Channel:
    """A non-blocking connection that sends frames, and calls `on_frame(kind, rank, body)` for each that arrives.

    It owns its descriptors. `on_close` gets the protocol error, or "" for a plain end. With `await_marker`, it skips
    what a login script prints, up to the `MARKER` with which the other end begins, and then calls `on_marker`.
    """

    def __init__(self, loop: Loop, read_fd: int, write_fd: int | None = None, *, await_marker: bool = False) -> None:
        write_fd = read_fd if write_fd is None else write_fd  # a socket is both
        self.on_marker: Callable[[], object] = lambda: None
        self.on_frame: Callable[[int, int, bytes], object] = lambda *_: None
        self.on_close: Callable[[str], object] = lambda _: None
        self.decoder = Decoder()
        self.heard = loop.now  # when bytes last arrived
        self.closed = False
        self.tunnel: Tunnel | None = None  # all that is written and read from now on goes through it
        self.noise = b""  # the last 4 KiB of what came before the marker
        self.awaiting_marker = await_marker
        self._loop, self._read_fd, self._write_fd = loop, read_fd, write_fd
        self._unsent: deque[memoryview] = deque()
        self._seal: Seal | None = None
        os.set_blocking(read_fd, False)
        os.set_blocking(write_fd, False)
        loop.watch(read_fd, self._read)

    @property
    def backed_up(self) -> bool:
        """Tell whether bytes are queued because the other end reads too slowly."""
        return bool(self._unsent)

    def seal(self, outgoing: Seal, incoming: Seal) -> None:
        """Add an authentication code to each frame from here on, and demand one of each that arrives."""
        self._seal, self.decoder.seal = outgoing, incoming

    def send(self, message: Record) -> None:
        self._send_whole(encode(message))

    def send_frame(self, kind: int, rank: int, body: bytes | memoryview) -> None:
        self._send_whole(header(kind, rank, len(body)), body)

    def _send_whole(self, *frame: bytes | memoryview) -> None:
        self.write(*frame, self._seal.next(*frame) if self._seal else b"")

    def write(self, *pieces: bytes | memoryview) -> None:
        """Send bytes as they are, without making a frame of them."""
        if self.closed:
            return
        if self.tunnel:
            for piece in pieces:
                self.tunnel.send(piece)
            pieces = (self.tunnel.take_outgoing(),)
        was_idle = not self._unsent
        self._unsent.extend(memoryview(piece) for piece in pieces if piece)
        if was_idle:
            self._flush()
            if self._unsent:
                self._watch_writes(self._resume)

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._unsent.clear()
            for fd in {self._read_fd, self._write_fd}:
                self._loop.discard(fd)

    def close_when_sent(self) -> None:
        """Close once the queued bytes are written. `on_frame` and `on_close` are not called again."""
        self.on_frame, self.on_close = lambda *_: None, lambda _: None
        if self._unsent:
            self._loop.later(0.05, self.close_when_sent)
        else:
            self.close()

    def _watch_writes(self, callback: Callable[[], None] | None) -> None:
        self._loop.watch(self._write_fd, self._read if self._read_fd == self._write_fd else None, callback)

    def _resume(self) -> None:
        self._flush()
        if not self._unsent:
            self._watch_writes(None)

    def _flush(self) -> None:
        while self._unsent:
            try:
                count = os.writev(self._write_fd, [self._unsent[i] for i in range(min(len(self._unsent), 32))])
            except BlockingIOError:
                return
            except OSError:
                self._unsent.clear()  # `_read` reports the closing, once it has read all that has arrived
                return
            while self._unsent and count >= len(self._unsent[0]):
                count -= len(self._unsent.popleft())
            if count:
                self._unsent[0] = self._unsent[0][count:]

    def _take_in(self, data: bytes) -> None:
        if self.tunnel:
            data = self.tunnel.receive(data)
            self.write()  # the TLS handshake may have an answer to send
        self.decoder.feed(data)

    def _read(self) -> None:
        try:
            data = os.read(self._read_fd, 1 << 20)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self.close()
            self.on_close("")
            return
        self.heard = self._loop.now
        if self.awaiting_marker:
            noise, marker, data = (self.noise + data).partition(MARKER)
            self.noise = noise[-4096:]
            if not marker:
                return
            self.awaiting_marker = False
            self.on_marker()
        while not self.closed:
            try:
                if data:
                    fresh, data = data, b""
                    self._take_in(fresh)
                if not (frame := self.decoder.next()):
                    return
                self.on_frame(*frame)
            except ProtocolError as error:
                self.close()
                self.on_close(f"it sent {error}")
            except Exception as error:  # go on reading, since a later frame may be the one that stops the job
                self._loop.on_error(error)
