"""The folder of runs: each has its record, its log and at last its report."""

from __future__ import annotations

import contextlib
import json
import os
import time

from ..node.errands.run_files import LOG, OLDER_LOG, RECORD, REPORT, run_path, state_dir
from ..node.system.private_dir import write_whole
from ..results import Result, to_report

KEEP = 200
LOGS_KEPT = 512 << 20
FORGOTTEN_AFTER = 30 * 86400  # a run that has shown neither an end nor a sign of life
OVER = "over"  # an empty file, for a run that is known to have ended without a report
UNCLAIMED = "unclaimed"  # another, for the next run of a requeued job until it starts


def new_run_id() -> str:
    return time.strftime("%m%d-%H%M-") + "".join(
        "abcdefghjkmnpqrstuvwxyz023456789"[byte % 32] for byte in os.urandom(4)
    )


def report_path(run_id: str) -> str:
    return run_path(run_id, REPORT)


def make_folder(run_id: str) -> str:
    """Logs and tracebacks may hold anything, so it is private."""
    os.makedirs(state_dir(), 0o700, exist_ok=True)
    os.makedirs(run_path(run_id), 0o700, exist_ok=True)
    return run_path(run_id)


def write_private(run_id: str, name: str, content: bytes) -> None:
    write_whole(os.path.join(make_folder(run_id), name), content, 0o600)


def _encode(result: Result) -> bytes:
    content = bytearray()
    for piece in json.JSONEncoder(indent=1).iterencode(to_report(result)):  # dumps() would hold every piece
        content += piece.encode()
    content += b"\n"
    return bytes(content)


def write_report(path: str, result: Result) -> None:
    if os.path.islink(path) or (os.path.exists(path) and not os.path.isfile(path)):  # such as /dev/stdout
        with open(path, "ab" if path.startswith("/dev/") else "wb") as file:
            file.write(_encode(result))
    else:
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        write_whole(path, _encode(result))


def store(run_id: str, result: Result) -> str:
    write_private(run_id, REPORT, _encode(result))
    return report_path(run_id)


def run_ids() -> list[str]:
    try:
        return os.listdir(run_path(""))
    except (FileNotFoundError, NotADirectoryError):
        return []


def _stat(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)
    except OSError:
        return None


def finished() -> list[str]:
    """List the runs that have a report, oldest first."""
    found = ((_stat(report_path(run_id)), run_id) for run_id in run_ids())
    return [run_id for _, run_id in sorted((report.st_mtime_ns, run_id) for report, run_id in found if report)]


def prune() -> None:
    """Drop the oldest runs. One that may still go on stays: its record can be the only way to reach it."""
    ended, room = finished(), LOGS_KEPT
    for run_id in set(run_ids()).difference(ended):
        folder = _stat(run_path(run_id))
        if folder and folder.st_mtime < time.time() - FORGOTTEN_AFTER:
            _remove(run_id)
    for run_id in ended[:-KEEP]:
        _remove(run_id)
    for run_id in reversed(ended[-KEEP:]):
        logs = [run_path(run_id, name) for name in (LOG, OLDER_LOG)]
        room -= sum(found.st_size for found in map(_stat, logs) if found)
        if room < 0:
            _unlink(logs)


def _remove(run_id: str) -> None:
    _unlink([run_path(run_id, name) for name in (RECORD, LOG, OLDER_LOG, OVER, UNCLAIMED, REPORT)])
    with contextlib.suppress(OSError):  # another run was quicker, or the user keeps files there
        os.rmdir(run_path(run_id))


def _unlink(paths: list[str]) -> None:
    for path in paths:
        with contextlib.suppress(OSError):
            os.unlink(path)
