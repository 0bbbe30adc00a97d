"""The agent's side of `--preload`, which saves each rank the time of importing large modules.

The agent starts one *zygote* (rank/zygote.py): a Python that imports those modules once, and then forks a rank for each
request. If the zygote objects to being forked, or dies, the user is warned and ranks start as fresh interpreters.
"""

from __future__ import annotations

import array
import os
import socket
from typing import Callable

from ..rank.fork_request import ForkRequest
from ..wire.frames import PRELOAD
from ..wire.records import dumps
from ..wire.spec import Spec
from .child import Child
from .command import Command, memory_file, python_command
from .supervisor import Supervisor


class Preloader:
    """Starts the zygote, and has it fork ranks. Ranks that are asked for before its imports are done wait for it."""

    def __init__(self, supervisor: Supervisor, spec: Spec, python: str, env: dict[str, str]) -> None:
        self._supervisor = supervisor
        self._usable: bool | None = None  # None while the zygote is importing
        self._waiting: list[tuple[Child, Command]] = []
        self._control, theirs = socket.socketpair()
        with theirs:
            argv = python_command(python, "zygote", str(theirs.fileno()), spec.mode, spec.target)
            zygote = Child(
                supervisor.outbox,
                PRELOAD,
                shimmed=False,
                terminal=spec.terminal,
                on_exit=lambda _: self._give_up("its process died"),
            )
            zygote.spawn(Command(argv + spec.preload, env, inherit=(theirs.fileno(),)))
        supervisor.keep(zygote)
        supervisor.outbox.loop.watch(self._control.fileno(), self._read_readiness)

    def start(self, child: Child, command: Command) -> None:
        self._waiting.append((child, command))
        if self._usable is not None:
            self._start_waiting_ranks()

    def _read_readiness(self) -> None:
        """Read the zygote's one message: a lone NUL if it is ready, or else why it cannot fork ranks."""
        try:
            objection = self._control.recv(4096)
        except OSError:
            objection = b""
        self._supervisor.outbox.loop.watch(self._control.fileno())
        if objection == b"\0":
            self._usable = True
            self._start_waiting_ranks()
        else:
            self._give_up(objection.rstrip(b"\0").decode(errors="replace") or "its process died")

    def _give_up(self, reason: str) -> None:
        if self._usable is not False:
            self._usable = False
            self._supervisor.outbox.note(
                f"--preload is off, and ranks start as fresh interpreters: {reason}", warning=True
            )
            self._start_waiting_ranks()

    def _start_waiting_ranks(self) -> None:
        waiting, self._waiting = self._waiting, []
        for child, command in waiting:
            if child.returncode is None and not (self._usable and child.delegate(self._request_sender(command))):
                child.spawn(command)

    def _request_sender(self, command: Command) -> Callable[[dict[str, int]], bool]:
        """Return the function that sends the zygote a request for this command, with the rank's descriptors."""

        def send(fds: dict[str, int]) -> bool:
            request = ForkRequest(command.args, command.env, command.cpus, list(fds))
            file = memory_file(dumps(request).encode())
            try:
                rights = array.array("i", [file, *fds.values()])
                return bool(self._control.sendmsg([b"r"], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, rights)]))
            except OSError:
                return False
            finally:
                os.close(file)

        return send
