"""TLS for a channel. A detached job's links use it, since they carry the ranks' output over plain TCP.

The lead, which is that job's controller, shows a certificate that was made for this run, and that each agent got over
SSH. Agents have no certificates: the seals on their frames (`seal.py`) show the lead which agent it is.
"""

from __future__ import annotations

import contextlib
import socket
import ssl

from .frames import ProtocolError


class Tunnel:
    """One end of a TLS session, in memory. Its owner moves the encrypted bytes, with `take_outgoing` and `receive`."""

    def __init__(self, context: ssl.SSLContext, is_the_server: bool) -> None:
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side=is_the_server)
        self._is_open = False
        self._early: list[bytes] = []  # to be sent once the handshake is done

    @classmethod
    def to_the_holder_of(cls, certificate: str, connection: socket.socket) -> Tunnel:
        """Open a tunnel to the server that has this certificate, on a socket that blocks. Raises OSError."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = False  # not needed, since this is the only certificate that is trusted
        context.load_verify_locations(cadata=certificate)
        tunnel = cls(context, is_the_server=False)
        tunnel._shake_hands()
        while not tunnel._is_open:
            connection.sendall(tunnel.take_outgoing())
            if not (data := connection.recv(1 << 16)):
                raise ConnectionResetError("it closed the connection")
            tunnel._incoming.write(data)
            tunnel._shake_hands()
        connection.sendall(tunnel.take_outgoing())
        return tunnel

    def send(self, data: bytes | memoryview) -> None:
        if not self._is_open:
            self._early.append(bytes(data))
        elif data:
            self._tls.write(data)

    def take_outgoing(self) -> bytes:
        return self._outgoing.read()

    def receive(self, data: bytes) -> bytes:
        """Take encrypted bytes from the other end, and return the plain bytes that are complete with them."""
        self._incoming.write(data)
        pieces = []
        try:
            self._shake_hands()
            with contextlib.suppress(ssl.SSLWantReadError):
                while self._is_open and (piece := self._tls.read(1 << 16)):
                    pieces.append(piece)
        except ssl.SSLError as error:
            raise ProtocolError(f"what is no TLS of this run ({error.reason})") from None
        return b"".join(pieces)

    def _shake_hands(self) -> None:
        if not self._is_open:
            with contextlib.suppress(ssl.SSLWantReadError):
                self._tls.do_handshake()
                self._is_open = True
                while self._early:
                    self.send(self._early.pop(0))
