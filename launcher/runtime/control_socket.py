"""Reaching a running job from another terminal, through a socket in the user's private folder."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import shlex
import socket
import threading
import time
from collections.abc import Callable

from ..control.exchange import StopRequest
from ..node.system.private_dir import NodeError, node_dir
from ..node.wire import frames
from ..node.wire.channel import Channel
from ..node.wire.frames import Message
from .frontend import Frontend

_REQUESTS: dict[str, object] = {"status": {}, "stacks": {}, "stop": {}}


def _address(folder_fd: int, name: str) -> str:
    """A socket's path may have 107 bytes, and the folder's may be longer."""
    return (
        f"/proc/self/fd/{folder_fd}/{name}" if os.path.isdir("/proc/self/fd") else os.path.join(node_dir("runs"), name)
    )


class ControlSocket:
    """A job that cannot have a socket still runs. A thread keeps the socket in place, since /tmp may be cleaned."""

    def __init__(self, frontend: Frontend, stop: Callable[[StopRequest], object]) -> None:
        self._frontend, self._stop, self._began = frontend, stop, time.time()
        self._callers: set[Channel] = set()
        self._server: socket.socket | None = None
        self._closed = threading.Event()
        self._keeper = threading.Thread(target=self._keep, daemon=True)
        self._keeper.start()

    def close(self) -> None:
        self._closed.set()
        self._keeper.join(2)
        self._answer_on(None)
        for channel in self._callers:
            channel.close()

    def _keep(self) -> None:
        path = ""
        while not self._closed.is_set():
            if not os.path.exists(path):
                with contextlib.suppress(OSError, NodeError):
                    path = self._listen()
            self._closed.wait(1)
        with contextlib.suppress(OSError):
            os.unlink(path)

    def _listen(self) -> str:
        run_id = self._frontend.run_id
        path = os.path.join(node_dir("runs"), run_id + ".sock")
        with contextlib.ExitStack() as undo:
            folder = os.open(node_dir("runs"), os.O_RDONLY)
            undo.callback(os.close, folder)
            server = undo.enter_context(socket.socket(socket.AF_UNIX))
            draft = _address(folder, run_id + ".new")
            server.bind(draft)
            os.chmod(draft, 0o600)
            server.listen(16)
            os.rename(draft, path)  # only now, since `ps` clears away a socket that refuses it
            self._frontend.loop.post(functools.partial(self._answer_on, server.dup()))
        return path

    def _answer_on(self, server: socket.socket | None) -> None:
        if self._server:
            self._frontend.loop.discard(self._server.detach())
        self._server = server
        if server:
            server.setblocking(False)
            self._frontend.loop.watch(server.fileno(), lambda: self._accept(server))

    def _accept(self, server: socket.socket) -> None:
        with contextlib.suppress(OSError):
            channel = Channel(self._frontend.loop, *[server.accept()[0].detach()] * 2)
            self._callers.add(channel)
            channel.on_close = lambda _: self._callers.discard(channel)
            channel.on_frame = lambda _kind, _rank, body: self._serve(channel, frames.decode(body, _REQUESTS)["type"])

    def _serve(self, channel: Channel, request: str) -> None:
        frontend, job = self._frontend, self._frontend.job

        def reply(answer: object) -> None:
            channel.write(json.dumps(answer).encode() + b"\n")

        if request == "stacks":
            frontend.stacks(reply)
        elif request == "stop":
            self._stop(StopRequest(0))  # the caller waits for the socket to close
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
            connection.sendall(frames.encode({"type": request}))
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
