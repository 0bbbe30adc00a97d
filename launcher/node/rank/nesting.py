"""How a rank, or a process that it has started, asks the node's agent before it starts a launcher of its own.

If every rank did so, the job would run once for each. agent/nested_launchers.py answers.
"""

from __future__ import annotations

import os

from . import launcher_calls

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable, Sequence

    from ..system.launchers import Call

SOCKET = "launchers"  # its name in the agent's own folder
GO_ON, STOP = b"y", b"n"
_PATIENCE = 60.0  # seconds. An agent that takes longer to answer is taken to agree


def ask_before_each_launcher() -> None:
    """In a rank, have torchrun, deepspeed and accelerate ask first when they are called in this process."""
    under_way: list[object] = []  # accelerate goes on to call torchrun, which must not ask again

    def handle(describe: Callable[[], Call], start: Callable[[], object]) -> object:
        try:
            call = None if under_way else describe()
        except Exception:
            call = None  # the launcher itself will say what is wrong with its arguments
        if call and call.starts_a_job and not may_start(call.name, call.words):
            raise SystemExit(1)
        under_way.append(start)
        try:
            return start()
        finally:
            under_way.pop()

    launcher_calls.intercept(handle)


def may_start(name: str, words: Sequence[str]) -> bool:
    """Tell the agent which launcher this process is about to start, and return False if the job is stopping for that.

    It returns True at once if this process belongs to no job, or if no agent listens.
    """
    try:
        import json
        import socket

        from ..system.private_dir import node_dir

        agent = os.path.basename(os.environ["LAUNCH_AGENT_ID"])
        folder = os.open(os.path.join(node_dir(), "jobs", agent), os.O_RDONLY)
        with socket.socket(socket.AF_UNIX) as line:
            line.settimeout(_PATIENCE)
            try:
                line.connect(f"/proc/self/fd/{folder}/{SOCKET}")  # the folder's own path may be too long for a socket
            finally:
                os.close(folder)
            line.sendall(json.dumps([name, list(words), dict(os.environ)]).encode())
            line.shutdown(socket.SHUT_WR)
            return line.recv(1) != STOP
    except Exception:
        return True
