"""Putting back what a node's agent keeps under /tmp, which may be cleaned while a job runs.

The agent keeps two things there: its `scratch` folder, and the cached copy of its own code, from which each rank
starts. Every method here may block.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time

from ..location import NODE_FOLDER
from .private_dir import NodeError, node_dir, read_code, store

_SCRATCH_CHECK_PERIOD = 2.0


class TmpKeeper:
    """Holds the agent's code in memory, to write it again, and has a thread that remakes the scratch folder."""

    def __init__(self, agent_id: str) -> None:
        self._agent_id = agent_id
        self.scratch = node_dir("jobs", agent_id)
        self._root = os.path.dirname(NODE_FOLDER)
        # The code needs keeping only if it runs from the cache in /tmp, and not from the installed package.
        is_cached = os.path.dirname(self._root) == os.path.join(node_dir(), "code")
        self._code = read_code(self._root) if is_cached else {}
        threading.Thread(target=self._keep_scratch, daemon=True).start()

    def restore(self) -> None:
        """Put back whatever is missing. Call this before starting a process, or importing."""
        node_dir("jobs", self._agent_id)
        store(self._root, self._code)

    def _keep_scratch(self) -> None:
        """Remake the folder if it goes. torch's @record writes there, and a later agent finds our processes by it."""
        while True:
            time.sleep(_SCRATCH_CHECK_PERIOD)
            if not os.path.isdir(self.scratch):
                with contextlib.suppress(NodeError):
                    node_dir("jobs", self._agent_id)
