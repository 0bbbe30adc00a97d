"""Putting back what an agent needs under /tmp, which may be cleaned while a job runs. All of it may block."""

from __future__ import annotations

import contextlib
import os
import threading
import time

from ..location import NODE_FOLDER
from .private_dir import NodeError, node_dir, read_code, store

_PERIOD = 2.0


class Upkeep:
    def __init__(self, agent_id: str) -> None:
        self._agent_id = agent_id
        self.scratch = node_dir("jobs", agent_id)
        self._root = os.path.dirname(NODE_FOLDER)
        cached = os.path.dirname(self._root) == os.path.join(node_dir(), "code")  # else it is the installed package
        self._code = read_code(self._root) if cached else {}
        threading.Thread(target=self._keep_scratch, daemon=True).start()

    def restore(self) -> None:
        """Call this before starting a process, or importing."""
        node_dir("jobs", self._agent_id)
        store(self._root, self._code)

    def _keep_scratch(self) -> None:
        """torch's @record writes there, and a later agent finds strays by it."""
        while True:
            time.sleep(_PERIOD)
            if not os.path.isdir(self.scratch):
                with contextlib.suppress(NodeError):
                    node_dir("jobs", self._agent_id)
