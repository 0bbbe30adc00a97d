"""An agent's part in `--prepare`: running the preprocessing command, skipping it, or waiting for another host's.

The controller picks one host for each distinct storage, and sends it `Prepare`. That host takes the folder's lock, and
runs the command unless it finds a marker, the file that vouches for finished work, that is up to date. The other hosts
get `Verify`, and wait until they see that marker. A marker is known by its random token.
"""

from __future__ import annotations

import os
import re
import time
from typing import Callable

from ..checks.survey import Survey
from ..processes.child import Child
from ..processes.command import Command, python_command
from ..processes.supervisor import Supervisor
from ..system import forensics
from ..system.digests import digest
from ..system.private_dir import NodeError, node_dir
from ..system.programs import which
from ..wire.frames import PREPARE
from ..wire.from_agent import Idle, Prepared, Trouble, Waiting
from ..wire.spec import Grace, PrepareSpec
from . import facts
from .claims import list_afresh
from .folder import SharedFolder, back_off
from .freshness import Freshness
from .markers import Marker
from .nonces import Nonces
from .recording import Assignment, Recording

_CLAIM_PATIENCE = 90.0  # seconds: as long as NFS 4 keeps a silent client's locks ("Lost locks" in fcntl(2))
_MARKER_TIMEOUT = 90.0  # NFS clients cache a folder for up to 60 s by default (`acdirmax` in nfs(5))
_OBSTRUCTION = "it does what a traced program cannot, such as tracing another"


class Preparer:
    """Carries out the controller's orders about preprocessing, and answers each with `Prepared`.

    Its steps touch the shared folder, so they run on threads. `payload` is the descriptor of a pickled function, if the
    work is one.
    """

    def __init__(self, supervisor: Supervisor, survey: Survey, task: PrepareSpec, payload: int | None) -> None:
        self._supervisor, self._outbox, self._survey, self._payload = supervisor, supervisor.outbox, survey, payload
        self._task = task
        own = digest(survey.spec.cwd, self._task.words)
        self.output = os.path.abspath(self._task.folder) if self._task.folder else node_dir("prepare", own)
        self._state = os.path.join(self.output, ".launch")  # holds the lock, the claims and the marker
        self.nonces = Nonces(self._state if self._task.folder else ".")
        self._folder: SharedFolder | None = None
        self._assignment: Assignment | None = None  # for the recorder, once this host has decided to do the work
        self._recording: Recording | None = None  # of the command's current run
        self._token = ""  # of the marker that this host last reported to the controller
        self._cancelled = False
        self.command = self._command()
        survey.env["LAUNCH_PREPARE_DIR"] = self.output

    def _command(self) -> list[str]:
        """Return the command line.

        Python code runs in the ranks' interpreter, under the shim: launch's wrapper, which reports its exceptions.
        """
        python, words = self._survey.python, self._task.words
        if self._payload is not None:
            return python_command(python, "shim", "function", "")
        if re.fullmatch("python3?", words[0]):
            words = words[2:] if words[1:2] == ["-u"] else words[1:]
            if words[:1] == ["-m"] and words[1:]:
                return python_command(python, "shim", "module", *words[1:])
            if not words or words[0].startswith("-"):
                return [python, "-u", *words]
        elif not words[0].endswith(".py"):
            if not which(words[0], self._survey.env):
                fix = "It runs without a shell. One in the working folder needs ./ and execute permission."
                raise NodeError(f"no such --prepare program: {words[0]}", fix)
            return list(words)
        if not os.path.exists(self._survey.as_typed(words[0])):
            raise NodeError(f"no such --prepare script: {os.path.abspath(words[0])}", "Check the name on every host.")
        return python_command(python, "shim", "script", *words)

    def prepare(self, run_id: str, accept: list[str]) -> None:
        """Do the work, or skip it. `accept` has the tokens of markers that count without a comparison."""
        self._cancelled = False
        self._step(lambda: self._decide(f"job {run_id}", accept), skipped=True)

    def verify(self, token: str) -> None:
        """Answer once this host sees the work that another has finished."""
        self._step(lambda: self._await_marker(token), skipped=True)

    def cancel(self) -> None:
        self._cancelled = True
        if self._recording:
            self._recording.stop_listening()

    def close(self) -> None:
        self.nonces.remove()
        self._end_recording(has_succeeded=False)
        if self._folder:
            self._folder.release()

    def _step(self, work: Callable[[], str], skipped: bool) -> None:
        """Run a blocking step on a thread, and answer the controller or start the command.

        The step returns the marker's token, or "" if the command has to run. `skipped` says that a token would stand
        for work that this host has not just done itself.
        """

        def guarded() -> str | NodeError:
            try:
                self.nonces.remove()
                self._survey.upkeep.restore()
                if (token := work()) and skipped:
                    self._open_folder("").catch_up(token)
                return token
            except OSError as error:
                cause = f"cannot use {error.filename or self._state}: {error.strerror}"
                return NodeError(cause, "Give --prepare-dir a folder that you can write to, with space left.")
            except NodeError as error:
                return error

        def done(result: str | NodeError) -> None:
            if isinstance(result, NodeError):
                self._outbox.send(Prepared("", skipped=False, trouble=Trouble(result.cause, result.fix)))
            elif result:
                self._token = result
                self._outbox.send(Prepared(result, skipped))
            elif not self._cancelled:
                self._run()

        self._outbox.loop.background(guarded, done)

    def _open_folder(self, owner: str) -> SharedFolder:
        return SharedFolder(
            self._state, self.output if self._task.folder else None, owner, self._outbox.note, _CLAIM_PATIENCE
        )

    def _decide(self, owner: str, accept: list[str]) -> str:
        """Return the token of finished work that this job can use, or "" with the lock held, to do the work."""
        # This job has been here before, so the same work serves again if it is still there.
        if self._folder and self._token:
            if self._folder.marker() and not self._assess(self._folder).what_vanished():
                return self._token
            self._folder.release()  # the work is gone, as after a cleaning of /tmp
        task = self._task
        folder = self._folder = self._open_folder(owner)
        folder.on_waiting = lambda what: self._outbox.post(Waiting(what))
        before = folder.marker()
        # A folder that we may only read cannot be locked, but its finished work can still be used.
        if before and not task.force and not os.access(self._state, os.W_OK):
            freshness = self._assess(folder)
            if why := freshness.why_stale() or freshness.why_unsure():
                cause = f"the preprocessing in {self.output} has to be redone, since {why}, and you cannot write there"
                raise NodeError(cause, "Give --prepare-dir a folder that you can write to.")
            self._warn(freshness, is_new=False)
            return before.token
        folder.lock()
        try:
            return self._decide_under_lock(folder, owner, accept, before)
        except (OSError, NodeError):
            folder.unlock()
            raise

    def _decide_under_lock(self, folder: SharedFolder, owner: str, accept: list[str], before: Marker | None) -> str:
        """Do the rest of `_decide`, with the lock held. `before` is the marker from before the wait for the lock."""
        task, freshness = self._task, self._assess(folder)
        freshness.check_inputs()
        marker = freshness.marker
        users = [claim for claim in folder.claims.of_others("use") if claim.owner != owner]
        # Old work is reused only with --prepare-dir, --prepare-input, or another job that uses it. Without those,
        # nothing shows that its result is still there.
        is_remembered = bool(task.folder or task.inputs)
        may_reuse = bool(is_remembered or users) and not task.force
        # A marker that differs from `before` is of work that another job finished while this one waited.
        is_of_this_moment = marker != before
        why = unsure = ""
        if marker and marker.token not in accept and (may_reuse or is_of_this_moment):
            why = freshness.why_stale()
            unsure = freshness.why_unsure() if is_remembered and not is_of_this_moment else ""
        if marker and not (why or unsure) and (marker.token in accept or may_reuse or is_of_this_moment):
            self._warn(freshness, is_new=False)
            self._go_on_to_use(folder)
            return marker.token
        if users:
            since = f", since {why or unsure}" if why or unsure else ""
            cause = f"the preprocessing in {self.output} has to be redone{since}, but {users[0]} is using it"
            fix = "Wait for that job or stop it, or give this one another --prepare-dir."
            raise NodeError(cause, f"{fix} With --prepare-input, jobs could share it." if unsure and not why else fix)
        if why and may_reuse:
            self._outbox.note(f"preprocessing is redone, since {why}", False)
        self._assignment = freshness.begin_work()
        return ""

    def _go_on_to_use(self, folder: SharedFolder) -> None:
        if self._task.keeps_using:
            folder.claims.make("use")
        folder.unlock()

    def _assess(self, folder: SharedFolder) -> Freshness:
        return Freshness(self._task, self.command[0], self._survey.env, self.output, folder)

    def _warn(self, freshness: Freshness, is_new: bool) -> None:
        for text in freshness.warnings(is_new):
            self._outbox.note(text, warning=True)

    def _run(self) -> None:
        """Start the preprocessing command, and the recorder that watches it."""
        assert self._folder and self._assignment
        shimmed = self.command[:4] == python_command(self._survey.python, "shim")
        spec = self._survey.spec
        child = Child(
            self._outbox,
            PREPARE,
            shimmed=shimmed,
            payload=self._payload,
            terminal=spec.terminal,
            on_exit=self._on_command_exit,
        )
        forensics.gauges.reset()
        self._recording = Recording(self._supervisor, self._assignment, lambda: self._start_over_unwatched(child))
        self._supervisor.children.append(child)
        # The worker holds the lock too, so that it stays taken for as long as the worker lives.
        env, lock = dict(self._survey.env), self._folder.lock_fd
        self._recording.start(child, Command(self.command, env, inherit=(lock,), secret_words=spec.secret_words))

    def _start_over_unwatched(self, child: Child) -> None:
        """End a command that is about to do what a traced process cannot, and run it again without the tracer."""

        def record_the_try() -> str:
            assert self._assignment
            self._end_recording(has_succeeded=False)
            self._assignment.obstruction = _OBSTRUCTION
            return ""

        def on_all_stopped(_: Idle) -> None:
            child.close()
            self._step(record_the_try, skipped=False)

        if child in self._supervisor.children:
            self._supervisor.children.remove(child)  # so that the controller does not hear of its end
        self._outbox.note(f"preprocessing starts over unwatched, since {_OBSTRUCTION}", False)
        self._supervisor.stop(on_all_stopped, Grace(0, 0))

    def _on_command_exit(self, child: Child) -> None:
        """After a success, end what the command has left running, since that may still be writing."""
        if child.returncode == 0 and not child.stopped:
            assert self._recording
            self._recording.stop_listening()
            self._outbox.loop.post(lambda: self._supervisor.stop(self._on_all_stopped, self._supervisor.grace))

    def _on_all_stopped(self, idle: Idle) -> None:
        def refuse() -> str:
            cause = f"what preprocessing left running was still writing {idle.cut_files[0]} when the grace ran out"
            raise NodeError(cause, "Have the command wait for it, or raise --grace.")

        self._step(refuse if idle.cut_files else self._finish, skipped=False)

    def _end_recording(self, has_succeeded: bool) -> str:
        recording, self._recording = self._recording, None
        return recording.finish(has_succeeded) if recording else ""

    def _finish(self) -> str:
        """Write the facts and the marker of the work that has just succeeded, and return its token."""
        folder = self._folder
        assert folder
        folder.end_work()
        trouble = self._end_recording(has_succeeded=True)
        marker = folder.new_marker("" if trouble else facts.fingerprint(folder.path))
        folder.mark(marker)
        if trouble:
            self._outbox.note(f"cannot record what preprocessing has read, so it will be redone: {trouble}", True)
        else:
            self._warn(self._assess(folder), is_new=True)
        self._go_on_to_use(folder)
        return marker.token

    def _await_marker(self, token: str) -> str:
        folder, began = self._open_folder(""), time.monotonic()
        while not (marker := folder.marker()) or marker.token != token:
            if time.monotonic() > began + _MARKER_TIMEOUT:
                cause = f"the finished work in {self.output} did not show here within {_MARKER_TIMEOUT:.0f} s"
                raise NodeError(cause, "Check that mount and its attribute caching (actimeo).")
            list_afresh(self._state)
            back_off(time.monotonic() - began)
        return token
