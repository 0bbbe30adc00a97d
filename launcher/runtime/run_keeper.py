"""What a session keeps of its run: the record and the log while it goes, and the reports at its end."""

from __future__ import annotations

import dataclasses
import functools
import os
import time
from collections.abc import Callable

from ..config.job import Job
from ..errors import LaunchError
from ..events import Notice
from ..node.errands.run_files import LOG, run_path
from ..node.wire.loop import Loop
from ..results import Result
from ..runs import git, pruning, store
from ..runs.record import RunRecord, timestamp
from ..runs.recorder import Recorder
from ..text.secrets import Secrets

FOR_THE_DISK = 10.0
_FOR_GIT = 2.0
_BEFORE_PRUNING = 1.0  # so that it takes nothing from the job's start


class Keeping:
    """A job without a `record`, such as a check, has at most the report that the user asked for."""

    def __init__(self, loop: Loop, record: RunRecord | None, report: str | None, secrets: Secrets) -> None:
        self._loop, self._report = loop, report
        self.recorder = Recorder(record, secrets) if record else None
        self._close = self.recorder.close if self.recorder else lambda: None
        self._unwritten: set[str] = set()
        self._asking_git = False

    @property
    def owes_the_report(self) -> bool:
        return self._report in self._unwritten

    def start(self, code: str | None) -> None:
        if self.recorder:
            self.recorder.start()
            self.ask_git(code)
            self._loop.later(_BEFORE_PRUNING, lambda: self._loop.background(pruning.prune_if_due, lambda _: None))

    def ask_git(self, code: str | None) -> None:
        """`code` is the folder whose commit counts, unless that is known."""

        def learn(commit: str | None) -> None:
            self._asking_git = False
            if commit and self.recorder:
                self.recorder.update(commit=commit)

        if code:
            self._asking_git = True
            self._loop.background(lambda: git.commit_of(code), learn)

    def plan_the_next_run(self) -> None:
        if self.recorder:
            self.recorder.update(next_run=store.new_run_id())

    def log(self, prefix: bytes, lines: bytes) -> None:
        if self.recorder and lines:
            self.recorder.add(prefix, lines)

    def await_git(self) -> None:
        self._loop.run_until(lambda: not self._asking_git, _FOR_GIT)

    def described(self, result: Result, ended: bool) -> Result:
        """Add what the record knows."""
        if not self.recorder:
            return result
        record = self.recorder.record
        return dataclasses.replace(
            result, command=record.command, cwd=record.cwd, name=record.name, commit=record.commit,
            started=timestamp(record.started), ended=timestamp(time.time()) if ended else None,
            log=run_path(record.run_id, LOG),
        )  # fmt: skip

    def write_reports(self, result: Result, warn: Callable[[Notice], object]) -> Result:
        """Write them on threads: a hung disk must not keep the verdict from the user."""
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
        self._loop.run_until(lambda: not self._unwritten, FOR_THE_DISK)
        for path in self._unwritten:
            then = "Waiting for it; Ctrl-C gives up." if path == self._report else "It may stay unwritten."
            warn(Notice(f"the file system under the report {path} does not answer. {then}", True))
        return dataclasses.replace(result, report=next((path for path in reversed(writers) if path in written), None))

    def write_late_lines(self) -> None:
        """Add what was said after the report."""
        if self.recorder and not self._unwritten:
            done: list[None] = []
            self._loop.background(self.recorder.finish, done.append)
            self._loop.run_until(lambda: done, FOR_THE_DISK)

    def give_up(self) -> None:
        """Write nothing more. The run still counts as going on, until `close`."""
        self.recorder = self._report = None

    def close(self) -> None:
        self._close()


def _store(recorder: Recorder, result: Result) -> None:
    """The report comes last: whoever finds it takes the rest for complete."""
    recorder.finish()
    if recorder.record.next_run:
        from ..runs import requeued

        requeued.announce(recorder.record)
    recorder.store_report(result)


def ensure_folder(folder: str, flag: str) -> None:
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError as error:
        raise LaunchError(f"{flag}: cannot create the folder {folder}: {error.strerror}. Name another.") from None
    if not os.access(folder, os.W_OK):
        raise LaunchError(f"{flag}: cannot write to the folder {folder}. Name another.")


def check_report_path(job: Job) -> str | None:
    """Find out now, not after three days of training."""
    if not job.report:
        return None
    path = os.path.abspath(job.report)
    if os.path.isdir(path):
        raise LaunchError(f"--report: {job.report} is a folder. Name a file.")
    if not os.path.exists(path):
        ensure_folder(os.path.dirname(path), "--report")
    return path
