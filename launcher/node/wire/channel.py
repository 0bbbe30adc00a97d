"""Frames over a byte stream, without ever blocking."""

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
    """Owns its descriptors. `on_close` gets the protocol error, or "" for a plain end."""

    def __init__(self, loop: Loop, read_fd: int, write_fd: int | None = None, *, await_marker: bool = False) -> None:
        write_fd = read_fd if write_fd is None else write_fd  # a socket
        self.on_marker: Callable[[], object] = lambda: None
        self.on_frame: Callable[[int, int, bytes], object] = lambda *_: None
        self.on_close: Callable[[str], object] = lambda _: None
        self.decoder = Decoder()
        self.heard = loop.now
        self.closed = False
        self.tunnel: Tunnel | None = None  # all that is written and read from now on goes through it
        self.noise = b""  # the end of what came before the marker
        self.awaiting_marker = await_marker
        self._loop, self._read_fd, self._write_fd = loop, read_fd, write_fd
        self._unsent: deque[memoryview] = deque()
        self._seal: Seal | None = None
        os.set_blocking(read_fd, False)
        os.set_blocking(write_fd, False)
        loop.watch(read_fd, self._read)

    @property
    def backed_up(self) -> bool:
        return bool(self._unsent)

    def seal(self, outgoing: Seal, incoming: Seal) -> None:
        self._seal, self.decoder.seal = outgoing, incoming

    def send(self, message: Record) -> None:
        self._send_whole(encode(message))

    def send_frame(self, kind: int, rank: int, body: bytes | memoryview) -> None:
        self._send_whole(header(kind, rank, len(body)), body)

    def _send_whole(self, *frame: bytes | memoryview) -> None:
        self.write(*frame, self._seal.next(*frame) if self._seal else b"")

    def write(self, *pieces: bytes | memoryview) -> None:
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
        """Nothing more is heard from it."""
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
                self._unsent.clear()  # the read side reports the end, after what is still to be read
                return
            while self._unsent and count >= len(self._unsent[0]):
                count -= len(self._unsent.popleft())
            if count:
                self._unsent[0] = self._unsent[0][count:]

    def _take_in(self, data: bytes) -> None:
        if self.tunnel:
            data = self.tunnel.receive(data)
            self.write()  # its handshake may have an answer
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
            except Exception as error:  # the frames behind this one may be what stops the job
                self._loop.on_error(error)
