"""`launch sbatch --wait`: it shows a job's state in the queue and its log as that grows, and returns its exit status.

It goes by Slurm and by the job's log file alone, so it works where the nodes do not share this machine's home folder.
"""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Callable

from . import client
from .job_state import JobState

# Returns the time and the exit status in the report of a job's last run, if this machine has that. Slurm keeps only
# whole seconds, and may have lost the status.
ReportedEnd = Callable[[str], tuple[float, int] | None]


def log_paths(job_id: str) -> list[str]:
    """Return where a job that has just been submitted is going to write. In an array, * stands for the index."""
    states = client.show_jobs(job_id)
    return [*map(os.path.abspath, (states and states[0].log_paths) or [f"slurm-{job_id}.out"])]


def how_to_end(job_id: str) -> str:
    return f"scancel {job_id}"


def follow(job_id: str, reported_end: ReportedEnd) -> int:
    """Wait for a job, or for all tasks of an array. The status is that of the first to fail."""
    jobs: dict[str, _FollowedJob] = {}
    began, next_look, shown = time.monotonic(), 0.0, ""
    while True:
        states = None
        if time.monotonic() >= next_look:
            states = client.show_jobs(job_id)
            # The whole site shares Slurm's controller, so the interval between two calls grows from 0.5 s to 15 s.
            next_look = time.monotonic() + min(0.5 + (time.monotonic() - began) / 60, 15)
        if states and not states[0].is_a_task:
            states = states[:1]  # of a heterogeneous job, the first component runs the script
        for state in states or ():
            if not state.waits or state.own_id in jobs:
                jobs.setdefault(state.own_id, _FollowedJob(state, reported_end)).state = state
        for job in jobs.values():
            job.show_news()
        if states == []:
            logs = [path for job in jobs.values() for path in job.state.log_paths][-1:] or [job_id]
            _say(f"Slurm no longer knows job {job_id}; `launch explain {logs[0]}` shows how it ended")
            return 125
        if states and all(state.is_over for state in states):
            failed = [job for job in jobs.values() if job.status]
            first = min(failed, key=lambda job: job.ended_at, default=None)
            if first and first.state.is_a_task:
                _say(f"of the tasks of job {job_id}, {first.state.own_id} was the first to fail")
            return first.status or 0 if first else 0
        if states and not jobs and (words := _in_words(states[0])) != shown:
            _say(f"job {job_id} is {(shown := words)}")
        time.sleep(0.1)


def _in_words(state: JobState) -> str:
    return state.name.lower() + (f" ({state.reason})" if state.name == "PENDING" and state.reason else "")


class _FollowedJob:
    """A job that has started, or one task of an array. Each of a task's lines gets the task's id in front."""

    def __init__(self, state: JobState, reported_end: ReportedEnd) -> None:
        self.state, self._reported_end = state, reported_end
        self.status: int | None = None  # once it has ended
        self._offsets: dict[str, int] = {}  # how much of each log file has been shown
        self._shown = ""  # the state that the user was last told of

    @property
    def ended_at(self) -> float:
        reported = self.state.is_a_task and self._reported_end(self.state.own_id)
        return reported[0] if reported else self.state.end_time

    def show_news(self) -> None:
        if self.status is not None:
            return
        for path in self.state.log_paths:
            self._copy(path)
        if self.state.is_over:
            self.status = self._conclude()
        elif self.state.name != "COMPLETING" and (words := _in_words(self.state)) != self._shown:
            self._shown = words
            _say(f"job {self.state.own_id} is {words}")

    def _conclude(self) -> int:
        state, job_id = self.state, self.state.own_id
        status, name, log = state.exit_status, state.name, next(iter(state.log_paths), f"slurm-{job_id}.out")
        if status is None:
            if not (reported := self._reported_end(job_id)):
                _say(f"job {job_id} ended as PREEMPTED, and Slurm kept no exit status. Its log is {log}")
                return 143
            status = reported[1]
            name = {0: "COMPLETED", 143: "PREEMPTED"}.get(status, "FAILED")
        _say(f"job {job_id} ended as {name}")
        if state.name == "FAILED" and not os.path.exists(log):
            _say(f"it left no {log}. Slurm cannot start a job unless its log's folder exists on the nodes.")
        return status

    def _copy(self, path: str) -> None:
        """Show what has been added to a log. It is opened anew each time, since only then does NFS look again."""
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError), open(path, "rb") as log:
            offset = self._offsets.get(path, 0)
            log.seek(offset if offset <= os.fstat(log.fileno()).st_size else 0)
            if not self.state.is_a_task:
                sys.stdout.buffer.writelines(iter(lambda: log.read(1 << 20), b""))
                self._offsets[path] = log.tell()
            else:
                for line in log:
                    if line.endswith(b"\n") or self.state.is_over:  # else the rest of it is still to come
                        sys.stdout.buffer.write(b"%s: %s\n" % (self.state.own_id.encode(), line.removesuffix(b"\n")))
                        self._offsets[path] = log.tell()
            sys.stdout.buffer.flush()


def _say(text: str) -> None:
    print(f"launch: {text}", file=sys.stderr, flush=True)
