"""Where a run's files lie, and reading those of its log."""

from __future__ import annotations

import contextlib
import os
import re

from ..system.private_dir import node_dir

RECORD, REPORT, LOG = "record.json", "report.json", "output.log.gz"
PRUNED = "log-pruned"  # an empty file in the place of a log that was removed to make room
_LOG_FILE = r"output(\.\d+)?\.log\.gz|output\.log(\.1)?"  # the latter are of format 1
PIECE = 1 << 20


def state_dir() -> str:
    """A user without a home, as in many containers, gets the private folder under /tmp."""
    base = os.environ.get("XDG_STATE_HOME", "")
    base = base if os.path.isabs(base) else os.path.expanduser("~/.local/state")
    return os.path.join(base, "launch") if os.path.isabs(base) else node_dir("state")


def run_path(run_id: str, *name: str) -> str:
    return os.path.join(state_dir(), "runs", run_id, *name)


def log_sizes(run_id: str) -> dict[str, int]:
    """Return the size of each file of its log, by name."""
    sizes = {}
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        for name in os.listdir(run_path(run_id)):
            if re.fullmatch(_LOG_FILE, name):
                with contextlib.suppress(FileNotFoundError), open(run_path(run_id, name), "rb", 0) as file:
                    sizes[name] = os.fstat(file.fileno()).st_size  # without an open, NFS would give an old size
    return sizes


def read_piece(run_id: str, name: str, offset: int) -> bytes:
    """Return nothing of a file that has been removed meanwhile."""
    try:
        with open(run_path(run_id, name), "rb", 0) as file:
            return os.pread(file.fileno(), PIECE, offset)
    except FileNotFoundError:
        return b""
