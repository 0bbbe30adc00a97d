"""The connector that starts each host's agent by a process of its own.

That process is the agent itself on this machine. For another host it is OpenSSH's client, fabric, or a scheduler's
remote shell. The agent's code goes over its stdin, which then carries the link.
"""

from __future__ import annotations

import contextlib
import errno
import os
import signal
import sys
from collections import deque
from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

from ..config.hosts.hostfile import Host
from ..config.hosts.selection import is_this_machine
from ..config.job import Job
from ..config.plan import Plan
from ..diagnosis import kinds
from ..diagnosis.hosts import Problem
from ..node.location import ENTRY
from ..node.system.programs import which
from ..node.wire import to_agent
from ..node.wire.channel import Channel
from ..node.wire.frames import NO_SPEC
from ..node.wire.loop import Loop
from . import bundle, ssh
from .connector import PARTING_TIMEOUT, Arrival, Connector, LinkProcess

_LOCAL_COMMAND = [sys.executable, "-I", "-S", ENTRY, "guardian"]
_MOST_LOGINS_AT_ONCE = 32  # a bastion's sshd starts dropping logins at 10, and dropped ones are tried again
_SLOT_SECONDS = 3.0  # a login counts towards that limit only this long, so that a dead host holds up no others
_MOST_TRIES = 6


class RemoteShell(NamedTuple):
    """A scheduler's way to run a command on a host, in place of plain ssh."""

    command: Callable[[Host], list[str]]  # returns the command that has `sh` run `bundle.REMOTE_SCRIPT` on a host
    env: Mapping[str, str]
    how_to_test: str  # advice for when it fails in a way that is not known
    is_fragile: bool = False  # killing it has the scheduler kill the whole job, so it is left to end with its stdin
    speaks_first: bool = False  # it prints a line once it runs on the host, and must be sent nothing before that


class Transport(Protocol):
    """What carries a link: a `LinkProcess`, or fabric's stand-in for one."""

    fd: int

    @property
    def ended(self) -> bool: ...
    @property
    def said(self) -> str: ...
    def end(self, number: int = ...) -> None: ...


class _Link:
    """One try at a link to a host. Its channel awaits the *marker*, the bytes by which an agent shows that it runs."""

    def __init__(self, loop: Loop, index: int, transport: Transport, local: bool, tries: int) -> None:
        self.index, self.transport, self.local, self.tries = index, transport, local, tries
        self.channel = Channel(loop, transport.fd, await_marker=True)
        self.over = False  # the link's end has been reported, or needs no report


class Direct(Connector):
    """Logs in to the hosts, a limited number at a time, and tries again where a busy sshd has dropped a login.

    With `local`, every host is this machine. `settings` go into each agent's environment, and a `plan` names
    the variables that a local agent is denied, and its CPUs. ssh runs in `folder`, unless a `shell` replaces it.
    """

    def __init__(
        self, job: Job, hosts: list[Host], loop: Loop, local: bool = False, settings: dict[str, str] | None = None,
        folder: str | None = None, plan: Plan | None = None, shell: RemoteShell | None = None,
    ) -> None:  # fmt: skip
        super().__init__(loop, len(hosts))
        self._settings, self._folder, self._shell = settings or {}, folder, shell
        self._withheld, self._cpus = (plan.withheld, plan.cpus) if plan else ((), ())
        self._job, self._hosts, self._all_local = job, hosts, local
        self._timeout = job.connect_timeout or ssh.CONNECT_TIMEOUT
        # The logins yet to start: each host's index, and which try this is.
        self._queue: deque[tuple[int, int]] = deque()
        self._logging_in: set[_Link] = set()
        self._links: dict[int, _Link] = {}
        self._closed = False
        self._options = ssh.user_options(job.ssh_option)
        self._sweeps: list[_Link] = []  # the logins that only clean up after a lost agent
        # Find ssh and read the agent's code at once, since the disk may hang by the time that a spare is needed.
        self._ssh = None if local else which("ssh", dict(os.environ)) or None
        self._bundle = None if all(map(self._is_local, hosts)) else bundle.Bundle(job)
        self._fabric = None
        if not (local or shell) and (job.transport == "fabric" or (job.transport == "auto" and not self._ssh)):
            from .fabric_link import Fabric  # here, since a lead has only the standard library

            self._fabric = Fabric(self._options, self._timeout)

    def open(self, index: int, tries: int = 1) -> None:
        earlier = self._links.get(index)
        if earlier and earlier.over and isinstance(earlier.transport, LinkProcess) and not earlier.transport.ended:
            earlier.transport.let_go()
        if not earlier or earlier.over:  # otherwise `open_early` has opened it already
            self._queue.append((index, tries))
            self._start_queued()

    def open_early(self, count: int) -> None:
        """Begin the logins to the first hosts. Nothing is heard of them until the loop runs."""
        for index in range(min(count, _MOST_LOGINS_AT_ONCE)):
            self.open(index)

    def _start_queued(self, finished: _Link | None = None) -> None:
        """Start as many queued logins as there is room for. One that has `finished` gives up its place first."""
        if finished:
            self._logging_in.discard(finished)
        while self._queue and len(self._logging_in) < _MOST_LOGINS_AT_ONCE and not self._closed:
            self._start(*self._queue.popleft())

    def _is_local(self, host: Host) -> bool:
        plain = self._job.transport == "auto" and not (host.user or host.port)
        return self._all_local or (plain and is_this_machine(host.name))

    def _connect(self, index: int, tries: int, settings: dict[str, str]) -> _Link:
        """Start the process that carries a link, and send the agent's code if the host is another machine."""
        host, local = self._hosts[index], self._is_local(self._hosts[index])
        if local:
            env = {name: value for name, value in os.environ.items() if name not in self._withheld}
            transport: Transport = LinkProcess(self._loop, _LOCAL_COMMAND, {**env, **settings}, cpus=self._cpus)
        else:
            transport = self._remote(host)
        link = _Link(self._loop, index, transport, local, tries)
        if self._bundle and not local:
            self._send_code(link, self._bundle.preamble({**settings, "LAUNCH_PATIENCE": str(self._job.node_timeout)}))
        return link

    def _send_code(self, link: _Link, preamble: tuple[bytes, ...]) -> None:
        """Send the agent's code, but not before a shell that `speaks_first` has printed something."""
        if self._shell and self._shell.speaks_first and not (link.channel.noise or link.channel.closed):
            self._loop.later(0.02, lambda: self._send_code(link, preamble))
        else:
            link.channel.write(*preamble)

    def _remote(self, host: Host) -> Transport:
        if self._shell:
            return LinkProcess(self._loop, self._shell.command(host), self._shell.env)
        if self._fabric:
            return self._fabric.start(host)
        argv = ssh.command(host, self._options, self._timeout, self._job.node_timeout)
        return LinkProcess(self._loop, argv, {**os.environ, "SSH_ASKPASS_REQUIRE": "never"}, self._ssh, self._folder)

    def sweep(self, index: int, agent_id: str, swept: Callable[[], object]) -> None:
        with contextlib.suppress(OSError):
            if agent_id:
                self._sweeps.append(self._connect(index, 1, {"LAUNCH_SWEEP": agent_id}))
                self._sweeps[-1].channel.on_marker = swept

    def _start(self, index: int, tries: int) -> None:
        try:
            link = self._links[index] = self._connect(index, tries, self._settings)
        except OSError as error:
            fix = self._shell.how_to_test if self._shell else "Install the OpenSSH client, or use --transport fabric."
            fix = "Raise `ulimit -n`." if error.errno == errno.EMFILE else fix
            self.on_failure(index, Problem(kinds.HOST_UNREACHABLE, f"cannot start its link: {error}", fix))
            return
        self._logging_in.add(link)
        link.channel.on_marker = lambda: self._arrived(link)
        link.channel.on_close = lambda error: self._closing(link, error, self._loop.now + (0 if error else 1))
        self._loop.later(_SLOT_SECONDS, lambda: self._start_queued(link))
        self._loop.later(2 * self._timeout + 5, lambda: self._overdue(link))

    def _arrived(self, link: _Link) -> None:
        self.on_arrival(Arrival(link.index, link.channel, {} if link.local else None))
        self._start_queued(link)

    def _overdue(self, link: _Link) -> None:
        """Give up on a login that has not started its agent in time."""
        if link.channel.awaiting_marker and not link.over:
            self.drop(link.index)
            fix = "Try `ssh HOST true`: a login script or the home folder may hang. Or raise --connect-timeout."
            fix = self._shell.how_to_test if self._shell else fix
            self.on_failure(link.index, Problem(kinds.HOST_UNREACHABLE, "the login timed out", fix))

    def _closing(self, link: _Link, error: str, deadline: float) -> None:
        """Deal with a link that has closed: try again, or report why it failed.

        First wait, until the deadline, for the transport to end, since the last of its stderr says why.
        """
        if link.over:
            return
        if not link.transport.ended and self._loop.now < deadline:
            self._loop.later(0.01, lambda: self._closing(link, error, deadline))
            return
        said = link.transport.said
        self.drop(link.index)
        if NO_SPEC in said and link.tries < _MOST_TRIES:  # the agent gave up waiting, as when the launcher is suspended
            self.open(link.index, link.tries + 1)
        elif not link.channel.awaiting_marker:
            words = error or ssh.last_words(said)
            # The line "Connection closed" from ssh names no cause: sshd may have died too.
            unexplained = not words or words.startswith("Connection ")
            self.on_failure(link.index, Problem(kinds.HOST_LOST, words or "its link closed", sudden=unexplained))
        elif ssh.was_dropped(said) and link.tries < _MOST_TRIES:
            pause = 0.1 * 2**link.tries * (0.5 + os.urandom(1)[0] / 255)  # exponential back-off, with jitter
            self._loop.later(pause, lambda: self.open(link.index, link.tries + 1))
        else:
            printed = link.channel.noise.decode(errors="replace")
            how_to_test = self._shell.how_to_test if self._shell else ssh.HOW_TO_TEST
            self.on_failure(link.index, ssh.explain(said, printed, self._job.interpreter, how_to_test))

    def drop(self, index: int) -> None:
        if (link := self._links.get(index)) and not link.over:
            link.over = True
            link.channel.close()
            if not link.local:  # a local guardian has its clean-up to finish
                self._end(link, signal.SIGKILL)
            self._start_queued(link)

    def _end(self, link: _Link, number: int) -> None:
        if self._shell and self._shell.is_fragile and not link.local and isinstance(link.transport, LinkProcess):
            link.transport.let_go()
        else:
            link.transport.end(number)

    def release(self, index: int) -> None:
        """End the login, and leave what it has started to itself."""
        self.drop(index)
        if (link := self._links.pop(index, None)) and isinstance(link.transport, LinkProcess):
            link.transport.let_go()

    def close(self) -> None:
        self._closed = True
        links = list(self._links.values())
        for link in links:
            if link.channel.awaiting_marker:
                self.drop(link.index)
            link.over = True
            link.channel.send(to_agent.Bye())
        links += self._sweeps
        leaving = list(links)

        def all_gone() -> bool:
            while leaving and leaving[-1].channel.closed and leaving[-1].transport.ended:
                leaving.pop()
            if leaving and leaving[-1].channel.closed:
                self._loop.later(0.002, lambda: None)  # a process's exit does not wake the loop
            return not leaving

        self._loop.run_until(all_gone, PARTING_TIMEOUT)
        for link in links:
            link.channel.close()
            self._end(link, signal.SIGTERM if link.local else signal.SIGKILL)
