"""An agent's side of the `--sync` conversation with the launcher.

It reads the manifest, which lists the project's files, asks for those that the host lacks, and hands their bytes to
`mirror.py`. It runs on the thread that goes on to check the node, and blocks.
"""

from __future__ import annotations

import zlib
from typing import Callable, Iterator

from ..prepare import nonces
from ..system.paths import stays_inside
from ..system.private_dir import NodeError
from ..wire import from_agent, manifest
from ..wire.manifest import Item
from .inbox import Inbox
from .mirror import Mirror


class Receiver:
    """Takes one sync's frames from the inbox, and answers the launcher through `send`."""

    def __init__(self, inbox: Inbox, send: Callable[[from_agent.Message], object]) -> None:
        self._inbox, self._send = inbox, send
        self._numbers: dict[str, int] = {}  # each path's index in the manifest

    def run(self, root: str, force: bool) -> None:
        """Bring the folder `root` up to date, unless it is the very folder that the launcher sends from."""
        nonce, project = manifest.unpack(self._inbox.get())
        items = project.items
        if nonces.sees_file(root, nonce):
            self._send(from_agent.Synced(shared=True))
            return
        if not all(stays_inside(item.path) for item in items):
            raise NodeError("--sync sent a path that leaves the working folder")
        self._numbers = {item.path: number for number, item in enumerate(items)}
        try:
            with self._inbox.reading:
                self._send(Mirror(root, project, force).run(self._fetch))
        except OSError as error:
            where = error.filename2 or error.filename or root
            where = root if manifest.STATE + "/" in where else where
            fix = "Make room or mend its permissions, or name another folder with --cwd."
            raise NodeError(f"--sync cannot write {where}: {str(error.strerror).lower()}", fix) from None

    def _fetch(self, files: list[Item]) -> Iterator[bytes]:
        """Ask for these files, and yield the content of each as it arrives."""
        self._send(from_agent.Wanted([self._numbers[item.path] for item in files]))
        waiting = bytearray()
        for item in files:
            while len(waiting) < item.size:
                waiting += zlib.decompress(self._inbox.get())
                self._send(from_agent.Received())
            yield bytes(waiting[: item.size])
            del waiting[: item.size]
