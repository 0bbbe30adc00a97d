"""The folder in which runs are kept, by default ~/.local/state/launch/runs.

Each run has a folder there, named by its id, with its record, its log and, once it has ended, its report. This module
makes ids and folders, writes reports even on a full disk, and searches the folders without parsing their files.
"""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import json
import os
import time
from collections.abc import Iterable

from ..node.errands.run_files import RECORD, REPORT, log_sizes, run_path, state_dir
from ..node.system.private_dir import write_whole
from ..results import Result, to_report

OVER = "over"  # a file for a run that is known to have ended without a report. It is empty, or holds `UNRECORDED`
UNRECORDED = b"unrecorded"  # in `OVER`: the host that ran the detached job has no record of it any more
UNCLAIMED = "unclaimed"  # an empty file that marks the next run of a requeued job, until that run starts
RESERVE, _RESERVE_BYTES = "report.reserve", 64 << 10  # room for the report, in case the job fills the disk


def new_run_id() -> str:
    """Return an id such as 1231-2359-k7x2: the date, the time, and four random characters."""
    return time.strftime("%m%d-%H%M-") + "".join(
        "abcdefghjkmnpqrstuvwxyz023456789"[byte % 32] for byte in os.urandom(4)
    )


def report_path(run_id: str) -> str:
    return run_path(run_id, REPORT)


def make_folder(run_id: str) -> str:
    """Make a run's folder, and return its path. Logs and tracebacks may hold anything, so it is private."""
    os.makedirs(state_dir(), 0o700, exist_ok=True)
    os.makedirs(run_path(run_id), 0o700, exist_ok=True)
    return run_path(run_id)


def is_taken(run_id: str) -> bool:
    """Tell whether the run has a folder already, and make it if not. Of several callers, only one gets False."""
    with contextlib.suppress(OSError):
        os.makedirs(state_dir(), 0o700, exist_ok=True)
        os.makedirs(run_path(""), exist_ok=True)
        try:
            os.mkdir(run_path(run_id), 0o700)
        except FileExistsError:
            return True
    return False


def write_private(run_id: str, name: str, content: bytes) -> None:
    write_whole(os.path.join(make_folder(run_id), name), content, 0o600)


def encode_report(result: Result) -> bytes:
    content = bytearray()
    for piece in json.JSONEncoder(indent=1).iterencode(to_report(result)):  # dumps() would use more memory
        content += piece.encode()
    content += b"\n"
    return bytes(content)


def write_report(path: str, result: Result) -> None:
    """Write a report to a path that the user has named. A link or a device there is written to, not replaced."""
    if os.path.islink(path) or (os.path.exists(path) and not os.path.isfile(path)):  # such as /dev/stdout
        with open(path, "ab" if path.startswith("/dev/") else "wb") as file:
            file.write(encode_report(result))
    else:
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        write_whole(path, encode_report(result))


def reserve_room_for_the_report(run_id: str) -> None:
    """Write the reserve: a file that holds disk space, which the report takes over if the disk is full by then."""
    write_private(run_id, RESERVE, os.urandom(_RESERVE_BYTES))  # zeros take no room on a file system that compresses


def shrink_the_reserve(run_id: str, size: int) -> None:
    with contextlib.suppress(OSError):
        os.truncate(run_path(run_id, RESERVE), min(size, _RESERVE_BYTES))


def give_up_the_reserve(run_id: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(run_path(run_id, RESERVE))


def store(run_id: str, result: Result, content: bytes = b"") -> str:
    """Write the report in the run's folder, and return its path. On a full disk it goes into the reserve.

    `content` is the encoded report, if the caller has that already.
    """
    content = content or encode_report(result)
    try:
        write_private(run_id, REPORT, content)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not os.path.exists(run_path(run_id, RESERVE)):
            raise
        with open(run_path(run_id, RESERVE), "r+b") as file:
            file.write(content if len(content) <= _RESERVE_BYTES else encode_report(_shortened(result)))
            file.truncate()
        os.rename(run_path(run_id, RESERVE), report_path(run_id))
    give_up_the_reserve(run_id)
    return report_path(run_id)


def _shortened(result: Result) -> Result:
    """Leave out of a result what grows with the job, so that its report fits in the reserve."""
    verdict = result.verdict and dataclasses.replace(
        result.verdict, ranks=result.verdict.ranks[:500], hosts=result.verdict.hosts[:200],
        traceback=(result.verdict.traceback or "")[-8000:] or None,
        evidence=[*result.verdict.evidence[:10], "the disk was full, so this report lacks `ranks` and `history`"],
    )  # fmt: skip
    return dataclasses.replace(result, verdict=verdict, ranks=[], history=[], cut_files=result.cut_files[:50])


def run_ids() -> list[str]:
    try:
        return os.listdir(run_path(""))
    except (FileNotFoundError, NotADirectoryError):
        return []


def lacking(name: str, run_ids: Iterable[str]) -> list[str]:
    """Keep the runs whose folder has no file of that name."""
    top = run_path("")
    return [run_id for run_id in run_ids if not os.access(f"{top}{run_id}/{name}", os.F_OK)]


def times_of(name: str, run_ids: Iterable[str]) -> dict[str, float]:
    """Return when the file of that name was written, by run id, for the runs that have it."""
    top, times = run_path(""), {}
    for run_id in run_ids:
        try:
            times[run_id] = os.stat(f"{top}{run_id}/{name}").st_mtime
        except OSError:
            continue
    return times


def last_written(run_id: str) -> float:
    """Return when a run's record or log was last written."""
    return max(times_of(name, [run_id]).get(run_id, 0) for name in (RECORD, *log_sizes(run_id)))


def holding(name: str, *texts: bytes) -> list[str]:
    """List the runs whose file of that name holds any of these texts."""
    top, found = run_path(""), []
    for run_id in run_ids():
        try:
            with open(f"{top}{run_id}/{name}", "rb", 0) as file:
                content = file.readall()
        except OSError:
            continue
        if any(text in content for text in texts):
            found.append(run_id)
    return found
