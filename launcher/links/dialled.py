"""The connector of a detached job's lead, the controller that runs on the job's first host.

The lead cannot log in anywhere. The launching machine has already started and checked an agent on each host, and tells
those to dial the lead. They prove that they have the job's token, and their links then go on under TLS.
"""

from __future__ import annotations

import functools
import ssl

from ..diagnosis import kinds
from ..diagnosis.hosts import Problem, closed_link
from ..node.system import network
from ..node.system.private_dir import anonymous_file
from ..node.wire import frames, from_agent, to_agent
from ..node.wire.channel import Channel
from ..node.wire.handshake import Introduction
from ..node.wire.loop import Loop
from ..node.wire.tunnel import Tunnel
from .connector import PARTING_TIMEOUT, Arrival, Connector
from .listener import Admit, Listener

_LOST_FIX = "Check that host and its network. It ends its own ranks."


class _WaitingAgent:
    """An agent that has dialled in, and is not in use yet. What it says is kept for the controller.

    Of its heartbeats, only the latest is kept.
    """

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.frames: list[tuple[int, int, bytes]] = []
        self.last_beat: list[tuple[int, int, bytes]] = []
        channel.on_frame = self._keep

    def _keep(self, kind: int, rank: int, body: bytes) -> None:
        if kind == frames.MESSAGE and isinstance(from_agent.decode(body), from_agent.Beat):
            self.last_beat = [(kind, rank, body)]
        else:
            self.frames.append((kind, rank, body))


class Dialled(Connector):
    """Listens on `port` for the agents, and keeps each alive with heartbeats until the controller opens its link."""

    def __init__(self, loop: Loop, hosts: int, token: str, key_and_certificate: str, beat_period: float) -> None:
        super().__init__(loop, hosts)
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        with open(anonymous_file(key_and_certificate.encode()), "rb") as file:  # ssl reads them only from a file
            self._tls.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
        self._absent = set(range(hosts))  # the hosts whose agents have not dialled in yet
        self._channels: dict[int, Channel] = {}
        self._waiting: dict[int, _WaitingAgent] = {}
        self._listener: Listener | None = Listener(loop, network.bind(0), token, self._rule_on_caller)
        self.port = self._listener.port
        loop.every(beat_period, self._beat)

    @property
    def complete(self) -> bool:
        """Tell whether every agent has dialled in, and has either sent a heartbeat or been lost."""
        return not self._absent and all(each.last_beat or each.channel.closed for each in self._waiting.values())

    def stop_listening(self) -> None:
        """Close the port. Nobody joins later, so the job runs with no port of ours open."""
        if self._listener:
            self._listener.close()
            self._listener = None

    def _rule_on_caller(self, introduction: Introduction) -> str | Admit:
        index = introduction.node_rank
        if index is None or index not in self._absent:
            return "that node is not expected"
        return functools.partial(self._admit, index)

    def _admit(self, index: int, channel: Channel) -> None:
        self._absent.discard(index)
        channel.tunnel = Tunnel(self._tls, is_the_server=True)
        self._channels[index], self._waiting[index] = channel, _WaitingAgent(channel)
        channel.on_close = lambda _: None

    def _beat(self) -> None:
        for each in self._waiting.values():
            if not each.channel.backed_up:
                each.channel.send(to_agent.Beat(until=0))

    def open(self, index: int) -> None:
        waiting = self._waiting.pop(index, None)
        if not waiting or waiting.channel.closed:
            self.on_failure(index, Problem(kinds.HOST_LOST, "its link closed while it waited", _LOST_FIX))
            return
        channel = waiting.channel
        channel.on_close = lambda error: self.on_failure(index, closed_link(error))
        self.on_arrival(Arrival(index, channel, briefed=True))
        for frame in waiting.last_beat + waiting.frames:
            channel.on_frame(*frame)

    def drop(self, index: int) -> None:
        if channel := self._channels.get(index):
            channel.close()

    def close(self) -> None:
        self.stop_listening()
        for channel in self._channels.values():
            channel.send(to_agent.Bye())
        self._loop.run_until(lambda: all(channel.closed for channel in self._channels.values()), PARTING_TIMEOUT)
        for channel in self._channels.values():
            channel.close()
