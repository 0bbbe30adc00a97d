"""What every way of reaching agents has in common."""

from __future__ import annotations

import abc
import contextlib
import os
import resource
import signal
import subprocess
import threading
from collections.abc import Callable, Mapping

from ..diagnosis.hosts import Problem
from ..node.wire.channel import Channel
from ..node.wire.loop import Loop
from ..node.wire.records import Record
from .spawning import spawn

PARTING = 6.0  # how long an agent may take to clean up and close its link


class Arrival(Record):
    """`missing` is as in `Briefing.send`. A `briefed` agent has its spec already: ours, if it is `trusted`."""

    node: int
    channel: Channel
    missing: dict[str, str] | None = None
    label: str | None = None
    briefed: bool = False
    trusted: bool = True


class Connector(abc.ABC):
    """For each `open` it reports an arrival or a failure, and after an arrival, perhaps the link's loss."""

    def __init__(self, loop: Loop, hosts: int) -> None:
        self.on_arrival: Callable[[Arrival], object] = lambda _: None
        self.on_failure: Callable[[int, Problem], object] = lambda *_: None
        self.is_stopping: Callable[[], bool] = lambda: False
        self._loop = loop
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < (needed := 4 * hosts + 256):
            resource.setrlimit(resource.RLIMIT_NOFILE, (needed if hard < 0 else min(needed, hard), hard))

    @property
    def scheduler_said(self) -> str:
        return ""

    @abc.abstractmethod
    def open(self, index: int) -> None: ...

    @abc.abstractmethod
    def drop(self, index: int) -> None: ...

    def sweep(self, index: int, agent_id: str, swept: Callable[[], object]) -> None:  # noqa: B027
        """Reach a lost agent's host again, if there is a way, and call `swept` once nothing of that agent is left."""

    @abc.abstractmethod
    def close(self) -> None:
        """Let every agent go, and wait until it has."""


class LinkProcess:
    """A child process that carries a link: the agent itself, ssh or srun. `fd` is its stdin and stdout."""

    def __init__(
        self,
        loop: Loop,
        argv: list[str],
        env: Mapping[str, str] | None = None,
        program: str | None = None,
        folder: str | None = None,
    ) -> None:
        self._loop = loop
        self._said = b""
        self._process, self.fd = spawn(argv, env, program, folder)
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
        """It may outlive us. If it does not, it must not stay a zombie in a program that goes on."""
        self._close_stderr()
        threading.Thread(target=self._process.wait, daemon=True).start()

    def end(self, number: int = signal.SIGKILL) -> None:
        """Signal it, with whatever it started, such as a ProxyCommand."""
        if not self.ended:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, number)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(1)
        self._listen()
        self._close_stderr()
