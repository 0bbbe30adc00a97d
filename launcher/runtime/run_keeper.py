"""What the launcher keeps of a run while it goes and when it ends: its record, its log and its reports.

The record says what runs where, for commands such as `launch ps`, and a report says how it ended. Any of these may lie
on a disk that is full or hangs, so all is written on threads, and the job never waits for long.
"""

from __future__ import annotations

import dataclasses
import functools
import os
import time
from collections.abc import Callable

from ..archive import git, pruning, requeued, store
from ..archive.record import RunRecord, Trail, timestamp
from ..archive.recorder import Recorder
from ..archive.series import Series
from ..config.job import Job
from ..errors import LaunchError
from ..events import Notice
from ..node.errands.run_files import LOG, run_path
from ..node.wire.loop import Loop
from ..results import Result
from ..text.secrets import Secrets

DISK_TIMEOUT = 10.0
_GIT_TIMEOUT = 2.0
_TRAIL_PERIOD = 300.0
_PRUNING_DELAY = 1.0  # old logs are removed only after this, so as not to slow down the job's start


class RunKeeper:
    """Writes one run's folder, and the `report` that the user has asked for.

    A job without a `record`, such as a check, has no folder. `code` is the folder whose git commit goes into the
    record, unless that is known already.
    """

    def __init__(
        self, loop: Loop, run_id: str, record: RunRecord | None, report: str | None, secrets: Secrets, code: str | None
    ) -> None:
        self._loop, self._record, self._report, self._secrets, self._code = loop, record, report, secrets, code
        self.run_id = run_id
        self.is_kept_elsewhere = False  # the launcher on the first node writes the run's folder, which this node shares
        self.recorder: Recorder | None = None
        self.on_start: Callable[[str], object] = lambda _: (
            None
        )  # gets the run's id, once this process writes its folder
        self._close: Callable[[], object] = lambda: None
        # Output is held here until it is decided whether this process writes the run's folder. After that it is None.
        self._early_lines: list[tuple[bytes, bytes]] | None = [] if record else None
        self._is_joining = self._is_asking_git = False
        self._trail_kept_at = 0.0
        self._unwritten: set[str] = set()  # the paths of the reports that are still being written

    @property
    def owes_the_report(self) -> bool:
        """Whether the file of --report is still being written."""
        return self._report in self._unwritten

    @property
    def has_written(self) -> bool:
        """Whether the run's record is on the disk."""
        return bool(self.recorder and self.recorder.has_written)

    def start(self, log_so_far: bytes = b"") -> None:
        """Begin to write the run's folder, unless that has begun already or is left to another process."""
        if self._record and self._early_lines is not None:
            self.recorder = Recorder(self._record, self._secrets)
            self._close = self.recorder.close
            if log_so_far:
                self.recorder.begin_with(log_so_far)
            self.recorder.start()
            lines, self._early_lines = self._early_lines, None
            for each in lines:
                self.recorder.add(*each)
            self.on_start(self.run_id)
            self.ask_git()
            self._loop.later(_PRUNING_DELAY, lambda: self._loop.background(pruning.prune_if_due, lambda _: None))

    def join(self, run_id: str) -> None:
        """Make this node's part of a job the run that its first node has recorded.

        Where the two share a home folder, the run's folder is there already, and is left to the first node. Elsewhere
        this node keeps a folder under the same id, with its own ranks' lines.
        """

        def settle(is_shared: bool | None) -> None:
            self._is_joining = False
            if self._record and self._early_lines is not None and is_shared is not None:
                self.run_id, self._record = run_id, RunRecord(**{**vars(self._record), "run_id": run_id})
                if is_shared:
                    self.is_kept_elsewhere, self._early_lines = True, None
            self.start()

        if self._early_lines is not None and not self._is_joining:
            self._is_joining = True
            self._loop.background_within(DISK_TIMEOUT, lambda: store.is_taken(run_id), settle)

    def ask_git(self) -> None:
        """Look up the code's commit on a thread, and put it in the record."""

        def learn(commit: str | None) -> None:
            self._is_asking_git = False
            if commit and self.recorder and self._code:
                self.recorder.update(commit=commit)

        if code := self._code:
            self._is_asking_git = True
            self._loop.background(lambda: git.commit_of(code), learn)

    def take_commit(self, commit: str | None) -> None:
        """Record the commit of an earlier command, whose code the job runs, in place of what is checked out."""
        self._code = None
        if self.recorder:
            self.recorder.update(commit=commit)
        elif self._record:
            self._record.commit = commit

    def plan_the_next_run(self) -> None:
        """Put in the record the id that a requeued job's next run will have."""
        if self.recorder:
            self.recorder.update(next_run=store.new_run_id())

    def keep_the_trail(self, trail: Trail | None, is_final: bool = False) -> None:
        """Put the trail of the weights in the record, for a requeue. A node may die, so that is done now and then."""
        if self.recorder and trail and trail is not (kept := self.recorder.record.trail):
            has_doubled = trail.steps >= 2 * (kept.steps if kept else 0)
            if is_final or has_doubled or self._loop.now > self._trail_kept_at + _TRAIL_PERIOD:
                self._trail_kept_at = self._loop.now
                self.recorder.update(trail=trail)

    def keep_the_series(self, series: Series) -> None:
        if self.recorder:
            self.recorder.series = series

    def log(self, prefix: bytes, lines: bytes) -> None:
        if self.recorder and lines:
            self.recorder.add(prefix, lines)
        elif self._early_lines is not None and lines:
            self._early_lines.append((prefix, lines))

    def await_git(self) -> None:
        self._loop.run_until(lambda: not self._is_asking_git, _GIT_TIMEOUT)

    def described(self, result: Result, ended: bool) -> Result:
        """Return the result with what the run's record knows, such as its command, its commit and its times."""
        if not (record := self.recorder.record if self.recorder else self._record):
            return result
        return dataclasses.replace(
            result, command=record.command, cwd=record.cwd, name=record.name, commit=record.commit,
            started=timestamp(record.started), ended=timestamp(time.time()) if ended else None,
            log=run_path(record.run_id, LOG),
        )  # fmt: skip

    def write_reports(self, result: Result, warn: Callable[[Notice], object]) -> Result:
        """Write the run's own report and that of --report. Return the result with the path of one that was written.

        That is done on threads, since a hung disk must not keep the verdict from the user.
        """
        self._loop.run_until(lambda: not self._is_joining)
        self.start()  # a node that never joined its job has a run of its own, to say why
        self.await_git()
        result = self.described(result, ended=True)
        writers: dict[str, Callable[[], object]] = {}
        if self.recorder:
            writers[store.report_path(self.recorder.record.run_id)] = functools.partial(_store, self.recorder, result)
        if self._report:
            writers[self._report] = functools.partial(store.write_report, self._report, result)
        written = set()

        def attempt(path: str) -> Exception | None:
            try:
                writers[path]()
            except Exception as error:
                return error
            return None

        def done(path: str, error: Exception | None) -> None:
            self._unwritten.discard(path)
            if isinstance(error, OSError):
                warn(Notice(f"cannot write the report {path}: {error.strerror}", True))
            elif error:
                raise error
            else:
                written.add(path)

        self._unwritten = set(writers)
        for path in writers:
            self._loop.background(functools.partial(attempt, path), functools.partial(done, path))
        self._loop.run_until(lambda: not self._unwritten, DISK_TIMEOUT)
        for path in self._unwritten:
            then = "Waiting for it; Ctrl-C gives up." if path == self._report else "It may stay unwritten."
            warn(Notice(f"the file system under the report {path} does not answer. {then}", True))
        return dataclasses.replace(result, report=next((path for path in reversed(writers) if path in written), None))

    def write_late_lines(self) -> None:
        """Write the lines that were added to the log after the report."""
        if self.recorder and not self._unwritten:
            done: list[None] = []
            self._loop.background(self.recorder.finish, done.append)
            self._loop.run_until(lambda: done, DISK_TIMEOUT)

    def give_up(self) -> None:
        """Write nothing more. The run still counts as going on, until `close`."""
        self.recorder = self._record = self._report = self._early_lines = None

    def close(self) -> None:
        self._close()


def _store(recorder: Recorder, result: Result) -> None:
    """Complete the run's folder. The report comes last, since readers take it to mean that the rest is complete."""
    recorder.finish()
    if recorder.record.next_run:
        requeued.announce(recorder.record)
    recorder.store_report(result)


def _ensure_folder(folder: str, flag: str) -> None:
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError as error:
        raise LaunchError(f"{flag}: cannot create the folder {folder}: {error.strerror}. Name another.") from None
    if not os.access(folder, os.W_OK):
        raise LaunchError(f"{flag}: cannot write to the folder {folder}. Name another.")


def check_outputs(job: Job) -> str | None:
    """Check that --log-dir and --report can be written, before the job starts. Return the report's path."""
    report = check_report_path(job)
    if job.log_dir:
        _ensure_folder(job.log_dir, "--log-dir")
    return report


def check_report_path(job: Job) -> str | None:
    """Return the absolute path of --report, if it is given, and make its folder if need be."""
    if not job.report:
        return None
    path = os.path.abspath(job.report)
    if os.path.isdir(path):
        raise LaunchError(f"--report: {job.report} is a folder. Name a file.")
    if not os.path.exists(path):
        _ensure_folder(os.path.dirname(path), "--report")
    return path
