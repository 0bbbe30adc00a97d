"""The library's `run` and `start`, which launch a script or a function on every rank from a Python program.

The launcher's event loop, a `Session`, runs in the caller's process on a thread of its own. It touches none of the
caller's signal handlers, environment variables or child processes.
"""

from __future__ import annotations

import atexit
import dataclasses
import inspect
import os
import queue
import signal
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, overload

from .config.job import OPTIONS, Job, build
from .config.spellings import refuse_a_launcher
from .errors import JobFailed, LaunchError
from .events import Event
from .node.wire.evidence import RankStack
from .node.wire.frames import PREPARE
from .options import Options, Path
from .results import Result
from .runtime.opening import open_session
from .runtime.session import Session

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack


class _ThisThread(threading.local):
    """Whether the current thread is the one that calls `on_event`, which must never wait for the job's end."""

    calls_on_event = False


_this_thread = _ThisThread()


def _noting_its_thread(on_event: Callable[[Event], object]) -> Callable[[Event], object]:
    def call(event: Event) -> object:
        _this_thread.calls_on_event = True
        return on_event(event)

    return call


class RunningJob:
    """A job that runs in the background, as `start` returns it.

    Leaving its `with` block stops the job, and so does the end of the program.
    """

    def __init__(self, job: Job, check: bool, on_event: Callable[[Event], object] | None) -> None:
        self._job, self._check, self._pid = job, check, os.getpid()
        self._ended = threading.Event()
        self._outcome: Result | BaseException
        self._cause: BaseException | None = None
        self._session: Session | None = None
        if job.dry_run:
            from .runtime.dry_run import dry_run

            self._outcome = dry_run(job)
            self.run_id: str = self._outcome.run_id
            self._ended.set()
            return
        self._session = open_session(job, _noting_its_thread(on_event) if on_event else None)
        self.run_id = self._session.run_id
        atexit.register(self._at_exit)
        threading.Thread(target=self._run, args=(self._session,), daemon=True, name="launch").start()

    @property
    def done(self) -> bool:
        return self._ended.is_set()

    @overload
    def wait(self, timeout: None = None) -> Result: ...
    @overload
    def wait(self, timeout: float) -> Result | None: ...
    def wait(self, timeout: float | None = None) -> Result | None:
        """Wait for the job's result. Return None if it is still running after `timeout` seconds.

        A failed job raises JobFailed, unless `check` is off.
        """
        if not self._wait(timeout):
            return None
        if isinstance(self._outcome, BaseException):
            raise self._outcome
        if self._check and not self._outcome.ok:
            raise JobFailed(self._outcome) from self._cause
        return self._outcome

    def stop(self) -> None:
        """Give the ranks `grace` to exit, kill the rest, and return once nothing is left."""
        self._check = self._check and self.done  # a stop that was asked for is no failure to raise
        self._post(lambda session: session.stop())
        if not _this_thread.calls_on_event:  # the job's end waits for on_event to return
            self._wait(None)

    def stacks(self) -> dict[int, str]:
        """Return each running rank's Python stack, innermost call first, or why it shows none."""
        answers: queue.SimpleQueue[list[RankStack]] = queue.SimpleQueue()
        self._post(lambda session: session.frontend.stacks(answers.put))
        while not self.done:
            try:
                dumps = answers.get(timeout=0.1)
                return {dump.rank: dump.text or dump.note for dump in dumps if dump.rank >= 0}
            except queue.Empty:
                continue
        return {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _at_exit(self) -> None:
        """Stop the job as the program exits. A forked child inherits this hook, and must leave the job alone."""
        if os.getpid() == self._pid:
            self.stop()

    def _post(self, action: Callable[[Session], object]) -> None:
        """Have the job's own thread carry out an action, unless the job has ended."""
        if session := self._session:
            session.loop.post(lambda: action(session))

    def _wait(self, timeout: float | None) -> bool:
        """Wait, and tell whether the job has ended. A first Ctrl-C stops the job, and a second kills it."""
        try:
            return self._ended.wait(timeout)
        except KeyboardInterrupt:
            try:
                self._post(lambda session: session.stop(signal.SIGINT))
                self._ended.wait()
            except KeyboardInterrupt:
                self._post(Session.kill)
                self._ended.wait()
            raise

    def _run(self, session: Session) -> None:
        try:
            with session:
                result = session.run()
            self._outcome = self._unpack(result, session.frontend.returned)
        except BaseException as error:
            self._outcome = error
        finally:
            atexit.unregister(self._at_exit)
            self._session = None
            self._ended.set()

    def _unpack(self, result: Result, returned: dict[int, bytearray]) -> Result:
        """If the job ran a function, decode its return values into the result, or keep the exception it raised."""
        verdict = result.verdict
        preparing = verdict is not None and verdict.stage == "prepare"
        if not callable(self._job.prepare if preparing else self._job.target):
            return result
        from .runtime import functions

        if verdict is None:
            return dataclasses.replace(result, values=functions.values(returned, len(result.ranks)))
        self._cause = functions.exception(returned.get(PREPARE if verdict.rank is None else verdict.rank), verdict)
        return result


def start(
    target: Path | Callable[..., object] | None,
    args: Sequence[Any] = (),
    *,
    check: bool = True,
    on_event: Callable[[Event], object] | None = None,
    **options: Unpack[Options],
) -> RunningJob:
    """Start a script or a function on every rank, and return at once. `on_event` is called on another thread."""
    if target is None and not options.get("prepare_only"):
        raise LaunchError("expected a script to run, or a function.")
    job = build(target, args, options, by_the_library=True)
    refuse_a_launcher(job)
    return RunningJob(job, check, on_event)


def run(
    target: Path | Callable[..., object] | None,
    args: Sequence[Any] = (),
    *,
    check: bool = True,
    on_event: Callable[[Event], object] | None = None,
    **options: Unpack[Options],
) -> Result:
    """Run a script or a function on every rank, and return once nothing of the job is left.

    The options are those of `launch`, with underscores. A failed job raises JobFailed, unless `check` is off.
    """
    with start(target, args, check=check, on_event=on_event, **options) as job:
        return job.wait()


def _spell_out_options(function: Any) -> None:
    """List each option in the function's signature, from which notebooks complete. They do not read `Unpack`."""
    signature = inspect.signature(function)
    keywords = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=getattr(Job, name)) for name in OPTIONS]
    function.__signature__ = signature.replace(parameters=[*list(signature.parameters.values())[:-1], *keywords])


_spell_out_options(run)
_spell_out_options(start)
