"""Where the files of a run are kept on its controller's machine, and reading those that hold its log.

Each run has a folder under the user's state folder, with its record, its log and, once it has ended, its report. The
launcher's `runs/` writes them. This lies in `node/` because a short login reads them too, for `launch logs`.
"""

from __future__ import annotations

import contextlib
import os
import re

from ..system.private_dir import node_dir

RECORD, REPORT, LOG = "record.json", "report.json", "output.log.gz"
PRUNED = "log-pruned"  # an empty file in the place of a log that was removed to make room
# As in output.log.gz or output.2.log.gz. A log in format 1 has output.log and output.log.1 instead.
_LOG_FILE = r"output(\.\d+)?\.log\.gz|output\.log(\.1)?"
PIECE = 1 << 20


def state_dir() -> str:
    """Return the folder in which launch keeps its runs.

    A user without a home, as in many containers, gets the private folder under /tmp.
    """
    base = os.environ.get("XDG_STATE_HOME", "")
    base = base if os.path.isabs(base) else os.path.expanduser("~/.local/state")
    return os.path.join(base, "launch") if os.path.isabs(base) else node_dir("state")


def run_path(run_id: str, *name: str) -> str:
    return os.path.join(state_dir(), "runs", run_id, *name)


def log_sizes(run_id: str) -> dict[str, int]:
    """Return the size of each file of a run's log, by name."""
    sizes = {}
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        for name in os.listdir(run_path(run_id)):
            if re.fullmatch(_LOG_FILE, name):
                # The file is opened because NFS then refreshes its size: see "close-to-open" in nfs(5).
                with contextlib.suppress(FileNotFoundError), open(run_path(run_id, name), "rb", 0) as file:
                    sizes[name] = os.fstat(file.fileno()).st_size
    return sizes


def read_piece(run_id: str, name: str, offset: int) -> bytes:
    """Return up to `PIECE` bytes of one of a run's files, or nothing if it has been removed meanwhile."""
    try:
        with open(run_path(run_id, name), "rb", 0) as file:
            return os.pread(file.fileno(), PIECE, offset)
    except FileNotFoundError:
        return b""
