"""`--notify`: running the user's shell command when an attempt fails, when launch has a finding, and when the job ends.

The command runs on the controller's machine, with the report so far on its stdin. Nothing that it does touches the job.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import signal
import subprocess
import tempfile
import threading
from collections import deque
from collections.abc import Callable
from typing import Literal

from ..config.job import Job
from ..events import Notice
from ..node.wire.loop import Loop
from ..results import Result, to_report
from ..text.ansi import printable
from ..text.words import shorten, show_duration

Occasion = Literal["failure", "stall", "finding", "end"]
TIME_LIMIT = 30.0
_MOST_WAITING = 10
_COMMAND_VARIABLE = "LAUNCH_NOTIFY"  # holds the command. As an argument, `ps` would show it and any webhook's address


class Notifier:
    """Runs the command on a thread, once for each notification. One runs at a time, so that they arrive in order."""

    def __init__(self, job: Job, loop: Loop, say: Callable[[Notice], object]) -> None:
        self._job, self._loop, self._say = job, loop, say
        self._waiting: deque[Callable[[], str]] = deque(maxlen=_MOST_WAITING)
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()  # makes starting or killing a command, and noting that in `_process`, one step
        self._is_closed = self.busy = False

    def notify(self, occasion: Occasion, message: str, result: Result) -> None:
        """Queue a notification. If too many wait, the oldest are dropped."""
        message = printable(self._job.secrets.mask_message(message))
        report = {**to_report(result), "event": occasion, "message": message}
        if occasion != "end":
            report.update(ok=False if result.verdict else None, exit_code=None)
        variables = {
            **{setting.name: setting.value for setting in self._job.settings},
            "LAUNCH_RUN_ID": result.run_id,
            _COMMAND_VARIABLE: self._job.notify or "",
            "LAUNCH_EVENT": occasion,
            "LAUNCH_MESSAGE": shorten(message, 4000).encode(errors="replace").decode(),
        }
        # The job's end waits for the queue, and the final report has every failure, so only the last two are kept.
        if occasion == "end" and self._waiting:
            self._waiting = deque(list(self._waiting)[-2:])
        self._waiting.append(functools.partial(self._run, json.dumps(report).encode() + b"\n", variables))
        if not self.busy:
            self._next("")

    def _next(self, trouble: str) -> None:
        """Warn of what went wrong with the last command, if anything did, and start the next."""
        if trouble:
            self._say(Notice(f"--notify {trouble}", warning=True))
        self.busy = bool(self._waiting)
        if self._waiting:
            self._loop.background(self._waiting.popleft(), self._next)

    def _run(self, report: bytes, variables: dict[str, str]) -> str:
        """Run the command, and return what went wrong, or "".

        Its output goes to a file, since a pipe could be held open by a child of the command.
        """
        try:
            with tempfile.TemporaryFile() as output:
                with self._lock:
                    if self._is_closed:
                        return ""
                    process = self._process = subprocess.Popen(
                        ["/bin/sh", "-c", f'eval "${_COMMAND_VARIABLE}"'], stdin=subprocess.PIPE, stdout=output,
                        stderr=output, env={**os.environ, **variables}, start_new_session=True,
                    )  # fmt: skip
                try:
                    process.communicate(report, TIME_LIMIT)
                finally:
                    self._kill()
                    process.wait()
                output.seek(max(output.seek(0, os.SEEK_END) - 4096, 0))
                last = output.read().decode(errors="replace").strip().rpartition("\n")[2]
        except subprocess.TimeoutExpired:
            return f"took more than {show_duration(TIME_LIMIT)}, and was killed"
        except OSError as error:
            return f"could not be run: {error.strerror}"
        said = f": {shorten(last)}" if last else ""
        return f"ended with status {process.returncode}{said}" if process.returncode else ""

    def _kill(self) -> None:
        with self._lock:
            process, self._process = self._process, None
            if process:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)

    def close(self) -> None:
        """Kill the command, even one that is just being started, and start no other."""
        self._is_closed = True
        self._waiting.clear()
        self._kill()
