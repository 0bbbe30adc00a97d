"""The folder of past runs and their reports."""

from __future__ import annotations

import json
import os
import time

from ..node.system.private_dir import write_whole
from ..results import Result, to_report

KEEP = 200


def state_dir() -> str:
    base = os.environ.get("XDG_STATE_HOME", "")
    return os.path.join(base if os.path.isabs(base) else os.path.expanduser("~/.local/state"), "launch")


def new_run_id() -> str:
    return time.strftime("%m%d-%H%M-") + "".join(
        "abcdefghjkmnpqrstuvwxyz023456789"[byte % 32] for byte in os.urandom(4)
    )


def report_path(run_id: str) -> str:
    return os.path.join(state_dir(), "runs", run_id, "report.json")


def write_report(path: str, result: Result) -> None:
    content = bytearray()
    for piece in json.JSONEncoder(indent=1).iterencode(to_report(result)):  # dumps() would hold every piece
        content += piece.encode()
    content += b"\n"
    if os.path.islink(path) or (os.path.exists(path) and not os.path.isfile(path)):  # such as /dev/stdout
        with open(path, "ab" if path.startswith("/dev/") else "wb") as file:
            file.write(content)
    else:
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        write_whole(path, bytes(content))


def store(result: Result) -> str:
    """Keep a run's report, and drop the oldest. Tracebacks may hold anything, so the folder is private."""
    path = report_path(result.run_id)
    os.makedirs(state_dir(), 0o700, exist_ok=True)
    write_report(path, result)
    for old in reports()[:-KEEP]:
        try:
            os.unlink(old)
            os.rmdir(os.path.dirname(old))
        except OSError:
            continue  # another run was quicker, or the user keeps files there
    return path


def reports() -> list[str]:
    """List the stored reports, oldest first."""
    root, found = os.path.join(state_dir(), "runs"), []
    for name in os.listdir(root) if os.path.isdir(root) else ():
        try:
            found.append((os.stat(path := report_path(name)).st_mtime_ns, path))
        except OSError:
            continue
    return [path for _, path in sorted(found)]
