"""`launch sbatch --wait`: the queue's state, the job's log as it grows, and at last its exit status."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import time

from .allocation import scontrol

_OVER = {
    "COMPLETED": 0, "FAILED": 1, "CANCELLED": 143, "TIMEOUT": 143, "PREEMPTED": 143, "DEADLINE": 143,
    "OUT_OF_MEMORY": 137, "NODE_FAIL": 125, "BOOT_FAIL": 125,
}  # fmt: skip


def describe(job_id: str) -> dict[str, str] | None:
    """Return scontrol's fields: none while Slurm does not answer, and None once it has forgotten the job."""
    answered, text = scontrol("show", "job", job_id, timeout=30)
    if not answered:
        return None if "Invalid job id" in text else {}
    fields = dict(re.findall(r"\b(JobState|Reason|ExitCode|Restarts)=(\S+)", text.partition("\n")[2]))
    return {**fields, **dict(re.findall(r"^\s*(StdOut|WorkDir)=(.*)$", text, re.M))}


def log_path(job_id: str, fields: dict[str, str] | None) -> str:
    return os.path.abspath((fields or {}).get("StdOut", "slurm-%j.out").replace("%j", job_id))


def follow(job_id: str, path: str) -> int:
    offset, shown, began, next_look = 0, "", time.monotonic(), 0.0
    while True:
        if time.monotonic() >= next_look:
            fields = describe(job_id)
            # Every look is a call to a controller that the whole site shares.
            next_look = time.monotonic() + min(0.5 + (time.monotonic() - began) / 60, 15)
        offset = _copy(path, offset)
        if fields is None:
            _say(f"Slurm no longer knows job {job_id}; `launch explain {path}` shows how it ended")
            return 125
        state = fields.get("JobState", "")
        reason = f" ({fields['Reason']})" if state == "PENDING" and fields.get("Reason", "None") != "None" else ""
        if state and state != "COMPLETING" and state + reason != shown:
            shown = state + reason
            _say(f"job {job_id} is {state.lower()}{reason}" if state not in _OVER else f"job {job_id} ended as {state}")
        if state in _OVER:
            code, _, number = fields.get("ExitCode", "0:0").partition(":")
            return int(code) or (_OVER[state] if state != "FAILED" or number == "0" else 128 + int(number))
        time.sleep(0.1)


def _copy(path: str, offset: int) -> int:
    with contextlib.suppress(FileNotFoundError, PermissionError), open(path, "rb") as log:  # anew, for NFS's sake
        log.seek(offset if offset <= os.fstat(log.fileno()).st_size else 0)
        while data := log.read(1 << 20):
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()
        return log.tell()
    return offset


def _say(text: str) -> None:
    print(f"launch: {text}", file=sys.stderr, flush=True)
