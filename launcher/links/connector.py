"""What all ways of reaching agents have in common.

An agent is launch's process on a host, and a link is the connection to it. A `Connector` opens the links of a job.
`LinkProcess` is the child process, such as ssh, whose stdin and stdout carry a link.
"""

from __future__ import annotations

import abc
import contextlib
import os
import resource
import signal
import socket
import subprocess
import threading
from collections.abc import Callable, Collection, Iterator, Mapping

from ..diagnosis.hosts import Problem
from ..node.wire.channel import Channel
from ..node.wire.loop import Loop
from ..node.wire.records import Record

PARTING_TIMEOUT = 6.0  # how long an agent may take to clean up and close its link
_SEND_BUFFER = 1 << 20  # the default buffer holds one frame, so agent and controller would keep waiting for each other


class Arrival(Record):
    """The news that a host's agent has been reached."""

    node: int
    channel: Channel
    # None unless the agent inherits our environment. Then, the variables that were lost on the way.
    missing: dict[str, str] | None = None
    label: str | None = None  # the host's name, if the plan could not know it
    briefed: bool = False  # the agent already has its spec, the message that says what it may run
    trusted: bool = True  # that spec came from this launcher, and not from a launcher on its own node


class Connector(abc.ABC):
    """One way of reaching the agents of a job's hosts, which it knows by their index in the plan.

    Each `open` is answered by a call of `on_arrival` or of `on_failure`. If a link is lost after its arrival,
    `on_failure` is called too.
    """

    def __init__(self, loop: Loop, hosts: int) -> None:
        self.on_arrival: Callable[[Arrival], object] = lambda _: None
        self.on_failure: Callable[[int, Problem], object] = lambda *_: None
        self.is_stopping: Callable[[], bool] = lambda: False
        self._loop = loop
        # Each link takes several file descriptors, so raise their limit if need be.
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < (needed := 4 * hosts + 256):
            resource.setrlimit(resource.RLIMIT_NOFILE, (needed if hard < 0 else min(needed, hard), hard))

    @property
    def scheduler_said(self) -> str:
        """What a scheduler's program has printed while it carried the links. That may tell why a job was ended."""
        return ""

    @abc.abstractmethod
    def open(self, index: int) -> None:
        """Begin to reach a host's agent, without waiting for it."""

    @abc.abstractmethod
    def drop(self, index: int) -> None:
        """Close the link to a host, or give up opening it."""

    def release(self, index: int) -> None:
        """End a link, and leave its agent running."""
        self.drop(index)

    def sweep(self, index: int, agent_id: str, swept: Callable[[], object]) -> None:  # noqa: B027
        """Reach a lost agent's host again, if there is a way, and call `swept` once nothing of that agent is left."""

    @abc.abstractmethod
    def close(self) -> None:
        """Tell every agent to leave, and wait until all have."""


@contextlib.contextmanager
def _running_on(cpus: Collection[int]) -> Iterator[None]:
    """Move this thread to these CPUs for a while, if any are given. A process that it starts stays on them."""
    with contextlib.ExitStack() as undo:
        if cpus:
            undo.callback(os.sched_setaffinity, 0, os.sched_getaffinity(0))
            os.sched_setaffinity(0, cpus)
        yield


class LinkProcess:
    """A child process that carries a link: the agent itself, or a remote shell. `fd` is its stdin and stdout."""

    def __init__(
        self,
        loop: Loop,
        argv: list[str],
        env: Mapping[str, str] | None = None,
        program: str | None = None,
        folder: str | None = None,
        cpus: Collection[int] = (),
    ) -> None:
        self._loop = loop
        self._said = b""  # the end of its stderr
        ours, theirs = socket.socketpair()
        with ours, theirs, _running_on(cpus):
            theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER)
            # In a session of its own, so that Ctrl-C leaves the link up for an orderly stop, and nothing can prompt.
            self._process = subprocess.Popen(
                argv, executable=program, stdin=theirs.fileno(), stdout=theirs.fileno(), stderr=subprocess.PIPE,
                env=env, cwd=folder, start_new_session=True,
            )  # fmt: skip
            self.fd = ours.detach()
        assert self._process.stderr
        self._stderr = self._process.stderr
        os.set_blocking(self._stderr.fileno(), False)
        loop.watch(self._stderr.fileno(), self._listen)

    @property
    def ended(self) -> bool:
        return self._process.poll() is not None

    @property
    def said(self) -> str:
        """The end of its stderr."""
        self._listen()
        if (self._process.returncode or 0) < 0:
            return f"{self._said.decode(errors='replace')}\nits link was killed by signal {-self._process.returncode}"
        return self._said.decode(errors="replace")

    def _listen(self) -> None:
        with contextlib.suppress(BlockingIOError):
            if not self._stderr.closed:
                data = os.read(self._stderr.fileno(), 1 << 16)
                self._said = (self._said + data)[-(1 << 15) :]
                if not data:
                    self._close_stderr()

    def _close_stderr(self) -> None:
        if not self._stderr.closed:
            self._loop.watch(self._stderr.fileno())
            self._stderr.close()

    def let_go(self) -> None:
        """Leave the process running. A thread reaps it, so that it stays no zombie in a program that goes on."""
        self._close_stderr()
        threading.Thread(target=self._process.wait, daemon=True).start()

    def end(self, number: int = signal.SIGKILL) -> None:
        """Signal the process and whatever it has started, such as a ProxyCommand."""
        if not self.ended:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, number)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(1)
        self._listen()
        self._close_stderr()
