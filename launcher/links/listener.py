"""A port on which the controller admits this job's nodes, and turns all else away.

Every connector whose nodes dial in uses it. This is the server's side of `node/wire/handshake.py`: a caller knocks,
gets a challenge, and answers with an introduction and a proof that it has the job's token. Until it is admitted it is a
*stranger*, and has only a short time and small frames.
"""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Callable

from ..node.wire import frames, handshake, messages
from ..node.wire.channel import Channel
from ..node.wire.handshake import Introduction, Join, Knock, Occupied
from ..node.wire.loop import Loop
from ..node.wire.records import loads

_HANDSHAKE_TIMEOUT = 20.0
Admit = Callable[[Channel], object]
Ruling = str | Occupied | Admit  # why a caller is refused, that it should try again, or what to call with its channel


class Listener:
    """Takes each caller through the handshake, and then has `rule_on_caller` decide on its proven introduction."""

    def __init__(
        self, loop: Loop, server: socket.socket, token: str, rule_on_caller: Callable[[Introduction], Ruling]
    ) -> None:
        self._loop, self._server, self._token, self._rule_on_caller = loop, server, token, rule_on_caller
        self.port: int = server.getsockname()[1]
        self.refusals: dict[str, None] = {}  # the first few reasons for which callers were refused
        self._strangers: dict[Channel, None] = {}
        # How many strangers at most; the job needs the other descriptors.
        self._room = min(os.sysconf("SC_OPEN_MAX") // 4, 4096)
        self._knocked: set[Channel] = set()  # the strangers that have been sent a challenge
        server.setblocking(False)
        loop.watch(server.fileno(), self._accept)

    def close(self) -> None:
        if self._server.fileno() >= 0:
            self._loop.discard(self._server.detach())
        for channel in list(self._strangers):
            self._turn_away(channel)

    def _accept(self) -> None:
        try:
            connection = self._server.accept()[0]
        except OSError:
            if self._strangers:  # descriptors may have run out, so free that of the oldest stranger
                self._turn_away(next(iter(self._strangers)))
            return
        with contextlib.suppress(OSError):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        channel = Channel(self._loop, connection.detach())
        channel.decoder.limit = handshake.LIMIT
        nonces: list[str] = []
        channel.on_frame = lambda _kind, _rank, body: self._hear(channel, nonces, body)
        channel.on_close = lambda _: self._turn_away(channel)
        self._strangers[channel] = None
        self._loop.later(_HANDSHAKE_TIMEOUT, lambda: self._turn_away(channel))
        if len(self._strangers) > self._room:
            never_knocked = (each for each in self._strangers if each not in self._knocked and each is not channel)
            self._turn_away(next(never_knocked, None) or next(iter(self._strangers)))

    def _turn_away(self, channel: Channel, reason: str = "") -> None:
        if channel in self._strangers:
            del self._strangers[channel]
            self._knocked.discard(channel)
            if reason:
                channel.send(handshake.Refused(reason))
                if len(self.refusals) < 4:
                    self.refusals[reason] = None
            channel.close()

    def _hear(self, channel: Channel, nonces: list[str], body: bytes) -> None:
        """Take a stranger's next message.

        `nonces` is empty until the caller has knocked, and then holds its nonce and ours.
        """
        message: Knock | Join = messages.decode(body, Knock | Join)
        if isinstance(message, Join) != bool(nonces):
            raise messages.out_of_turn(message)
        if isinstance(message, Join):
            self._consider(channel, nonces, message)
        elif message.version != frames.VERSION:
            self._turn_away(channel, "the nodes have different versions of launch")
        else:
            self._knocked.add(channel)
            nonces += message.nonce, os.urandom(16).hex()
            channel.send(handshake.Challenge(nonces[1]))

    def _consider(self, channel: Channel, nonces: list[str], join: Join) -> None:
        """Check a caller's proof, and then refuse it, put it off or admit it."""
        if not handshake.proves(join.proof, self._token, "join", *nonces, join.introduction):
            self._turn_away(
                channel, "the nodes have different values of LAUNCH_TOKEN, or without it, different scripts"
            )
            return
        try:
            introduction = loads(Introduction, join.introduction)
        except ValueError:
            raise frames.ProtocolError("a malformed introduction") from None
        ruling = self._rule_on_caller(introduction)
        if isinstance(ruling, str):
            self._turn_away(channel, ruling)
            return
        if isinstance(ruling, Occupied):
            channel.send(ruling)
            self._turn_away(channel)
            return
        del self._strangers[channel]
        self._knocked.discard(channel)
        channel.decoder.limit = frames.MAX_FRAME
        channel.send(handshake.Welcome(handshake.proof(self._token, "welcome", *nonces)))
        incoming, outgoing = handshake.seals(self._token, *nonces)
        channel.seal(outgoing, incoming)
        ruling(channel)
