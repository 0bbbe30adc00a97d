"""Starting the process behind a link. It imports next to nothing, so that a local agent can start before all else."""

from __future__ import annotations

import _socket  # `socket` takes longer to import than an agent should wait
import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping

from ..node.location import ENTRY

LOCAL_COMMAND = [sys.executable, "-I", "-S", ENTRY, "guardian"]
Spawned = tuple["subprocess.Popen[bytes]", int]  # with our end of its stdin and stdout
_IN_FLIGHT = 1 << 20  # with the usual room for one frame, agent and controller would take turns
_early: list[Spawned] = []


def spawn(
    argv: list[str], env: Mapping[str, str] | None = None, program: str | None = None, folder: str | None = None
) -> Spawned:
    if _early and argv == LOCAL_COMMAND and env == os.environ:
        return _early.pop()
    _discard_the_early_one()
    ours, theirs = _socket.socketpair()
    with contextlib.closing(ours), contextlib.closing(theirs):
        theirs.setsockopt(_socket.SOL_SOCKET, _socket.SO_SNDBUF, _IN_FLIGHT)
        # In a session of its own, so that Ctrl-C leaves the link up for an orderly stop, and nothing can prompt.
        process = subprocess.Popen(
            argv, executable=program, stdin=theirs.fileno(), stdout=theirs.fileno(), stderr=subprocess.PIPE, env=env,
            cwd=folder, start_new_session=True,
        )  # fmt: skip
        return process, ours.detach()


@contextlib.contextmanager
def an_agent_ahead() -> Iterator[None]:
    """It boots while the options are read. It does nothing before it gets a spec, so one that is not used can go."""
    with contextlib.suppress(OSError):
        _early.append(spawn(LOCAL_COMMAND))
    try:
        yield
    finally:
        _discard_the_early_one()


def _discard_the_early_one() -> None:
    if _early:
        process, fd = _early.pop()
        os.killpg(process.pid, signal.SIGKILL)
        process.communicate()  # its stderr ends once the agent below it has gone too
        os.close(fd)
