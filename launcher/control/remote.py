"""Reaching a running job from another terminal, through a socket in the user's private folder."""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import socket
import time

from ..node import protocol
from ..node.channel import Channel
from ..node.home import NodeError, node_dir
from ..node.protocol import Message
from .exchange import StopRequest
from .frontend import Frontend

_REQUESTS: dict[str, object] = {"status": {}, "stacks": {}, "stop": {}}


def _address(folder_fd: int, name: str) -> str:
    """A socket's path may have 107 bytes, and the folder's may be longer."""
    return (
        f"/proc/self/fd/{folder_fd}/{name}" if os.path.isdir("/proc/self/fd") else os.path.join(node_dir("runs"), name)
    )


class Switchboard:
    """A job that cannot have a socket still runs."""

    def __init__(self, frontend: Frontend) -> None:
        self._frontend, self._began = frontend, time.time()
        self._callers: set[Channel] = set()
        self._server = socket.socket(socket.AF_UNIX)
        self._path = ""
        with contextlib.suppress(OSError, NodeError):
            folder = os.open(node_dir("runs"), os.O_RDONLY)
            try:
                draft = _address(folder, frontend.run_id + ".new")
                self._server.bind(draft)
                os.chmod(draft, 0o600)
                self._server.listen(16)
                self._path = os.path.join(node_dir("runs"), frontend.run_id + ".sock")
                os.rename(draft, self._path)  # only now, since `ps` clears away a socket that refuses it
            finally:
                os.close(folder)
            self._server.setblocking(False)
            frontend.loop.watch(self._server.fileno(), self._accept)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self._path)
        self._frontend.loop.discard(self._server.detach())
        for channel in self._callers:
            channel.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            channel = Channel(self._frontend.loop, *[self._server.accept()[0].detach()] * 2)
            self._callers.add(channel)
            channel.on_close = lambda _: self._callers.discard(channel)
            channel.on_frame = lambda _kind, _rank, body: self._serve(channel, protocol.decode(body, _REQUESTS)["type"])

    def _serve(self, channel: Channel, request: str) -> None:
        frontend, job = self._frontend, self._frontend.job

        def reply(answer: object) -> None:
            channel.write(json.dumps(answer).encode() + b"\n")

        if request == "stacks":
            frontend.stacks(reply)
        elif request == "stop":
            frontend.stop(StopRequest(0))  # the caller waits for the socket to close
        else:
            command = shlex.join([job.title, *job.args]) if isinstance(job.target, str) else job.title
            reply({"pid": os.getpid(), "age": time.time() - self._began, "command": command, **frontend.status()})


def ask(run_id: str, request: str, timeout: float | None) -> object:
    """Return the job's answer, or None if it ends first. Raises OSError if it cannot be asked."""
    folder = os.open(node_dir("runs"), os.O_RDONLY)
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(timeout)
            connection.connect(_address(folder, run_id + ".sock"))
            connection.sendall(protocol.encode({"type": request}))
            with connection.makefile("rb") as answers:
                return json.loads(answers.readline() or "null")
    finally:
        os.close(folder)


def running() -> dict[str, Message]:
    """Return the status of each of this user's jobs that were started on this machine."""
    found = {}
    for name in sorted(os.listdir(node_dir("runs"))):
        run_id, extension = os.path.splitext(name)
        try:
            if extension == ".sock" and isinstance(status := ask(run_id, "status", 2), dict):
                found[run_id] = status
        except (TimeoutError, BlockingIOError):
            found[run_id] = {"stage": "suspended"}
        except ConnectionRefusedError:  # its launcher was killed
            with contextlib.suppress(OSError):
                os.unlink(os.path.join(node_dir("runs"), name))
        except OSError:
            continue
    return found
