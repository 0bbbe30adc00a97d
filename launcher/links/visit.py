"""A short login to one host, for a command that looks at a run or brings its files. Every call blocks.

The login starts no agent. It serves errands instead: one-off requests, such as for a piece of a log, which
`node/wire/errands.py` defines. --detach starts its lead, the launcher on the job's first host, this way too.
"""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Iterator
from typing import Any

from ..archive.record import Login, LoginSettings
from ..config.hosts.hostfile import Host
from ..config.job import Job
from ..diagnosis import kinds
from ..diagnosis.hosts import Problem
from ..errors import LaunchError
from ..node.wire import frames, messages
from ..node.wire.channel import Channel
from ..node.wire.errands import Refusal
from ..node.wire.loop import Loop
from ..node.wire.records import Record
from .connector import Arrival
from .direct import Direct, RemoteShell

_SILENCE_TIMEOUT = 45.0
_CONNECT_TIMEOUT = 10.0
_FRAME_BYTES = 1 << 20


class Unreachable(LaunchError):
    def __init__(self, host: str, problem: Problem) -> None:
        super().__init__(f"{host} could not be reached: {problem.cause}. {problem.own_fix}".strip())
        self.problem = problem


class Visit:
    """Puts questions to one host. It logs in for the first question, and again whenever the link has been lost.

    `shell` is a scheduler's way into a job that runs there, for nodes that allow no ssh.
    """

    def __init__(
        self, login: Login, route: LoginSettings, shell: RemoteShell | None = None, loop: Loop | None = None
    ) -> None:
        self._host = Host(login.label, login.name, login.user, login.port)
        self._route, self._shell = route, shell
        self._loop, self._owns_loop = loop or Loop(), loop is None
        self._direct: Direct | None = None
        self._channel: Channel | None = None
        self._problem: Problem | None = None
        self._heard: deque[tuple[int, bytes]] = deque()

    def ask(self, request: Record, expected: object) -> Any:
        self.send(request)
        return self.receive(expected)

    def send(self, request: Record, log_in: bool = True) -> None:
        """Send a request. If the link has closed, log in again first, unless `log_in` is false."""
        self._loop.turn(0)  # notice if the login has ended while it was idle
        if not self._channel or (self._channel.closed and log_in):
            self._log_in()
        assert self._channel
        self._channel.heard = self._loop.now
        self._channel.send(request)

    def send_bytes(self, data: bytes) -> None:
        """Send data in frames over the current login. An empty frame marks the end."""
        assert self._channel
        for start in [*range(0, len(data), _FRAME_BYTES), len(data)]:
            self._channel.send_frame(frames.PAYLOAD, 0, data[start : start + _FRAME_BYTES])

    def receive(self, expected: Any) -> Any:
        """Return the next message, of that class or union."""
        return self.decode(next(self.frames())[1], expected)

    def decode(self, body: bytes, expected: Any) -> Any:
        """Decode a message of the expected class. The host's refusal is raised as a LaunchError."""
        try:
            message = messages.decode(body, expected | Refusal)
        except frames.ProtocolError as error:
            raise self._fail(Problem(kinds.HOST_LOST, f"it sent {error}")) from None
        if isinstance(message, Refusal):
            raise LaunchError(f"on {self._host.label}: {message.reason}")
        return message

    def frames(self) -> Iterator[tuple[int, bytes]]:
        """Yield each frame's kind and body. The link is read only as fast as these are taken."""
        channel = self._channel
        assert channel
        while True:
            if self._heard:
                yield self._heard.popleft()
            elif self._problem:
                raise self._fail(self._problem)
            elif self._loop.now - channel.heard > _SILENCE_TIMEOUT and not channel.backed_up:
                raise self._fail(Problem(kinds.HOST_LOST, "it stopped answering"))
            else:
                self._loop.turn()

    def _fail(self, problem: Problem) -> Unreachable:
        self._leave()
        return Unreachable(self._host.label, problem)

    def _log_in(self) -> None:
        self._leave()
        route = self._route
        job = Job(
            transport="ssh" if self._shell else route.transport, ssh_option=tuple(route.ssh_options),
            python=route.python, connect_timeout=_CONNECT_TIMEOUT,
        )  # fmt: skip
        settings = {frames.ERRAND: "1", "LAUNCH_NODE_DIR": route.node_dir or ""}
        folder = route.folder if os.path.isdir(route.folder) else None
        direct = self._direct = Direct(
            job, [self._host], self._loop, settings=settings, folder=folder, shell=self._shell
        )
        direct.on_arrival, direct.on_failure = self._arrived, self._lost
        direct.open(0)
        self._loop.run_until(lambda: self._channel or self._problem)
        if self._problem:
            raise self._fail(self._problem)

    def _arrived(self, arrival: Arrival) -> None:
        self._channel = arrival.channel
        arrival.channel.on_frame = lambda kind, _, body: self._heard.append((kind, body))

    def _lost(self, _: int, problem: Problem) -> None:
        self._problem = problem

    def _leave(self) -> None:
        if self._direct:
            self._direct.release(0)
        self._direct = self._channel = self._problem = None
        self._heard.clear()

    def close(self) -> None:
        self._leave()
        if self._owns_loop:
            self._loop.close()
