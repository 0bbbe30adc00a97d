"""`launch sbatch --wait`: the queue's state, the job's log as it grows, and at last its exit status."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import time
from collections.abc import Callable

from .client import scontrol

OVER = {
    "COMPLETED": 0, "FAILED": 1, "CANCELLED": 143, "TIMEOUT": 143, "PREEMPTED": 143, "DEADLINE": 143,
    "OUT_OF_MEMORY": 137, "NODE_FAIL": 125, "BOOT_FAIL": 125,
}  # fmt: skip


def describe(job_id: str) -> dict[str, str] | None:
    """Return scontrol's fields: none while Slurm does not answer, and None once it has forgotten the job."""
    answered, text = scontrol("show", "job", job_id, timeout=30)
    if not answered:
        return None if "Invalid job id" in text else {}
    fields = dict(re.findall(r"\b(JobState|Reason|ExitCode|Restarts)=(\S+)", text.partition("\n")[2]))
    return {**fields, **dict(re.findall(r"^\s*(StdOut|StdErr)=(.*)$", text, re.M))}


def log_paths(job_id: str, fields: dict[str, str] | None) -> list[str]:
    """Return its stdout, and its stderr if that is another file. An array's index is not known yet."""
    names = [(fields or {}).get(key) for key in ("StdOut", "StdErr")]
    paths = (name.replace("%j", job_id).replace("4294967294", "*") for name in names if name)
    return list(dict.fromkeys(map(os.path.abspath, paths))) or [os.path.abspath(f"slurm-{job_id}.out")]


def follow(job_id: str, paths: list[str], reported_status: Callable[[str], int | None]) -> int:
    offsets = dict.fromkeys(paths, 0)
    shown, began, next_look = "", time.monotonic(), 0.0
    while True:
        if time.monotonic() >= next_look:
            fields = describe(job_id)
            # Every look is a call to a controller that the whole site shares.
            next_look = time.monotonic() + min(0.5 + (time.monotonic() - began) / 60, 15)
        offsets = {path: _copy(path, offset) for path, offset in offsets.items()}
        if fields is None:
            _say(f"Slurm no longer knows job {job_id}; `launch explain {paths[-1]}` shows how it ended")
            return 125
        state = fields.get("JobState", "")
        # 24.11 says this of any job that was ever given a grace time, however its last run ended.
        if state == "PREEMPTED" and fields.get("ExitCode") == "0:0":
            return _conclude_without_slurm(job_id, reported_status(job_id), paths[-1])
        reason = f" ({fields['Reason']})" if state == "PENDING" and fields.get("Reason", "None") != "None" else ""
        if state and state != "COMPLETING" and state + reason != shown:
            shown = state + reason
            _say(f"job {job_id} is {state.lower()}{reason}" if state not in OVER else f"job {job_id} ended as {state}")
        if state in OVER:
            code, _, number = fields.get("ExitCode", "0:0").partition(":")
            if state == "FAILED" and not os.path.exists(paths[0]):
                _say(f"it left no {paths[0]}. Slurm cannot start a job unless its log's folder exists on the nodes.")
            if number == "53":  # Slurm's code for a job that it could not start
                return 125
            return int(code) or (OVER[state] if state != "FAILED" or number == "0" else 128 + int(number))
        time.sleep(0.1)


def _conclude_without_slurm(job_id: str, status: int | None, log: str) -> int:
    if status is None:
        _say(f"job {job_id} ended as PREEMPTED, and Slurm kept no exit status. Its log is {log}")
        return OVER["PREEMPTED"]
    state = {OVER[name]: name for name in ("COMPLETED", "PREEMPTED")}.get(status, "FAILED")
    _say(f"job {job_id} ended as {state}")
    return status


def _copy(path: str, offset: int) -> int:
    """It is opened anew each time, for NFS's sake."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError), open(path, "rb") as log:
        log.seek(offset if offset <= os.fstat(log.fileno()).st_size else 0)
        while data := log.read(1 << 20):
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()
        return log.tell()
    return offset


def _say(text: str) -> None:
    print(f"launch: {text}", file=sys.stderr, flush=True)
