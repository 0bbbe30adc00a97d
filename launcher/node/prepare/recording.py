"""The agent's side of the recorder, the process that watches the `--prepare` command and then writes its facts."""

import contextlib
import os
import socket
import sys
from typing import Callable, Dict, List

from ..location import ENTRY
from ..observe import system_calls
from ..processes.child import Child
from ..processes.command import Command, memory_file
from ..processes.supervisor import Supervisor
from ..system import strays
from ..wire.frames import SETUP
from ..wire.records import Record, dumps

TRACED = b"t"  # to the command's process: put the filter on
OBSTRUCTED = b"\1"  # to the agent: the command cannot go on while it is traced
SUCCEEDED = b"\0"  # from the agent: the command has. To the agent: the facts are written. Anything else is an error


class Assignment(Record):
    """What the recorder needs to know."""

    state: str  # the folder of the facts
    output: str
    command: str  # these two go into the facts' heading
    program_folder: str
    words: List[str]
    env: Dict[str, str]
    inputs: List[str]
    cause: str  # in words: the edits that should lead to another result, if there are any
    is_forced: bool
    redo_maps: bool
    obstruction: str  # why the command is not to be traced, or ""


class Recording:
    """One recorder, which making this starts. `on_obstructed` has to end the command, and may start it unwatched."""

    def __init__(self, supervisor: Supervisor, assignment: Assignment, on_obstructed: Callable[[], object]) -> None:
        self._loop, self._on_obstructed = supervisor.outbox.loop, on_obstructed
        self._socket, for_recorder = socket.socketpair()
        self._for_command, to_command = socket.socketpair()
        with open(memory_file(dumps(assignment).encode()), "rb") as file, for_recorder, to_command:
            fds = file.fileno(), for_recorder.fileno(), to_command.fileno()
            argv = [sys.executable, "-I", "-S", ENTRY, "recorder", *map(str, fds)]
            env = {**os.environ, strays.VARIABLE: assignment.env[strays.VARIABLE]}
            recorder = Child(supervisor.outbox, SETUP, shimmed=False, on_exit=Child.close)
            recorder.spawn(Command(argv, env, inherit=fds))
        supervisor.keep(recorder)  # a stop must not end it before the command
        self._loop.watch(self._socket.fileno(), self._on_readable)

    def start(self, child: Child, command: Command) -> None:
        """Start the command's process, which waits for the recorder before it executes anything."""
        command.before_exec = self._wait_for_the_recorder
        with self._for_command:
            child.spawn(command)

    def _wait_for_the_recorder(self) -> None:
        with contextlib.suppress(ConnectionError):
            self._for_command.sendall(str(os.getpid()).encode())
            if self._for_command.recv(1) == TRACED:
                system_calls.install_filter()

    def _on_readable(self) -> None:
        self.stop_listening()
        with contextlib.suppress(OSError):
            if self._socket.recv(1, socket.MSG_PEEK) == OBSTRUCTED:
                self._on_obstructed()

    def stop_listening(self) -> None:
        """Call this on the loop, before `finish`."""
        if self._socket.fileno() >= 0:
            self._loop.watch(self._socket.fileno())

    def finish(self, has_succeeded: bool) -> str:
        """Have the facts written, and return why they were not, or "". The command's processes must be gone."""
        answer = b""
        with self._socket, contextlib.suppress(OSError):
            with contextlib.suppress(BrokenPipeError):
                self._socket.sendall(SUCCEEDED if has_succeeded else b"-")
            while more := self._socket.recv(4096):
                answer += more
        answer = answer.lstrip(OBSTRUCTED)
        return "" if answer == SUCCEEDED else answer.decode(errors="replace") or "the process that watched it has died"
