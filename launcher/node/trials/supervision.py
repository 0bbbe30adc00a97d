"""The agent's end of the deep check, which tests a node's GPUs and network under load.

The agent never imports torch, so it starts runner.py in the ranks' interpreter, and sends it requests over a socket.
That process ends with the next stop, as any other does.
"""

from __future__ import annotations

import contextlib
import os
import socket

from ..checks.survey import Survey
from ..processes.command import Command, python_command
from ..system import network
from ..wire.records import dumps, loads
from ..wire.trials import LONGEST, AllReducePart, Request, Trials

_IMPORT_TIMEOUT = 180.0
# The trials get the job's environment, with these changes. The meanings of torch's variables are in
# c10d/ProcessGroupNCCL.hpp.
_SET = {
    # NCCL logs which network it uses, and what goes wrong.
    "NCCL_DEBUG": "INFO",
    "NCCL_DEBUG_SUBSYS": "INIT",
    # At an error, torch's watchdog ends the process. It does not first abort the communicator, which may hang.
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "3",
    # It does so within a second or two and not a minute, and writes no dump over that of the job's last failure.
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "200",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
}
_UNSET = ("NCCL_DEBUG_FILE", "TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT")  # a blocking wait has no watchdog


class Runner:
    """The process that runs the tests, as the agent sees it."""

    def __init__(self, survey: Survey, env: dict[str, str]) -> None:
        """Start the process.

        Call this on the event loop's thread, not a short-lived one: the process is killed when the thread that forked
        it ends (PR_SET_PDEATHSIG, prctl(2)).
        """
        self._survey = survey
        self._socket, theirs = socket.socketpair()
        self._socket.settimeout(_IMPORT_TIMEOUT + LONGEST)
        self._answers = self._socket.makefile("rb")
        env = {name: value for name, value in {**env, **_SET}.items() if name not in _UNSET}
        gpus = len(survey.devices) if survey.facts.gpus else 0
        command = Command(python_command(survey.python, "trials", str(gpus)), env)
        with theirs, open(os.devnull, "wb") as nowhere, contextlib.suppress(OSError):
            command.start({"stdin": theirs.fileno(), "stdout": nowhere.fileno(), "stderr": nowhere.fileno()}, False)

    def ask(self, meeting: AllReducePart | None) -> Trials:
        """Run one trial on each device, and block until all have ended.

        A `meeting` describes this node's part in an all-reduce. Without one, the trial is of matrix products.
        """
        interface = network.gloo_interface(meeting.own_addr, self._survey.own_addresses) if meeting else ""
        try:
            self._socket.sendall(dumps(Request(meeting, interface)).encode() + b"\n")
            return loads(Trials, self._answers.readline())
        except (OSError, ValueError):
            return Trials([], "its Python did not get as far as importing torch, or did not answer")

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # not `close`, since another thread may still be reading the socket
