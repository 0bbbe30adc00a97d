"""The launcher's part in frozen code while a job runs: it has the copy, and answers the agents that it has started.

The copy is taken or opened on a thread, beside the job's start. An agent gets its listing, and asks for the contents
of the files that have changed on its node. No disk is waited for without a limit.
"""

from __future__ import annotations

import contextlib
import functools
import os
import time
import zlib
from collections.abc import Callable
from typing import NamedTuple

from ..archive import copies, invocation
from ..archive.copies import Origin, StoredCopy, Unreadable
from ..archive.record import RunRecord
from ..config.job import Job
from ..config.plan import Plan
from ..config.recording import QUEUED_RUN
from ..config.repeating import invocation_of
from ..events import Notice
from ..node.freeze import packages
from ..node.wire import from_agent
from ..node.wire import frozen as wire
from ..node.wire.channel import Channel
from ..node.wire.frames import FROZEN
from ..node.wire.frozen import Listing, Writes
from ..node.wire.loop import Loop
from ..node.wire.spec import Freeze
from . import earlier, roots, taking
from .relay import Relay

_DISK_TIMEOUT = 20.0
_A_MOMENT = 3.0  # seconds after the command within which a host starts without looking for changes
_THEN = "so the job runs the code as it now is on the disk"


class _Opened(NamedTuple):
    """An earlier command's copy, with all that was looked up beside it."""

    copy: StoredCopy
    writes: list[Writes]
    commit: str | None
    packages: dict[str, str]


class Freezer(Relay):
    """Has the copy of the run that `record` describes, and stores it with the run's command and packages."""

    def __init__(self, job: Job, plan: Plan, record: RunRecord, loop: Loop) -> None:
        super().__init__(loop)
        self._job, self._record = job, record
        self._source, self._command = taking.source_of(job), invocation_of(job)
        self._queued_run = os.path.basename(os.environ.get(QUEUED_RUN, ""))
        self._named_copy = earlier.named_copy(job)
        self._is_bound = not job.no_freeze and bool(self._named_copy or record.requeues)
        self._asks_a_host = bool(job.setup) or not plan.on_this_machine
        self._has_started = False
        self._typed_at = time.time()
        self._taken: taking.Taken | None = None  # until it is stored
        self._stored: StoredCopy | None = None
        self._listing: Listing | None = None
        self._is_binding = False  # the listing is of an earlier command
        self._waiting: list[Channel] = []  # the agents that have yet to get the listing
        self._packages: dict[str, str] | None = None
        if self._is_bound:
            loop.background_within(_DISK_TIMEOUT, self._open, self._opened)
        else:
            loop.background(self._take, self._took)

    def mode(self) -> Freeze:
        if self._job.no_freeze:
            return "off"
        return "now" if self._is_bound or self._has_started or time.time() > self._typed_at + _A_MOMENT else "later"

    def wants_packages(self) -> bool:
        return self._asks_a_host and not self._packages

    def briefed(self, channel: Channel) -> None:
        if not self._job.no_freeze:
            self._waiting.append(channel)
            self._send_the_listing()

    def before_a_start(self, channel: Channel) -> None:
        self._has_started = True
        super().before_a_start(channel)

    def recording(self, run_id: str) -> None:
        super().recording(run_id)
        self._store("command", self._store_the_command)

    def _has_its_copy(self) -> bool:
        return self._listing is not None

    def hear(self, channel: Channel, message: from_agent.AboutFrozenCode) -> None:
        def answer(contents: list[bytes] | None) -> None:
            for content in contents or ():
                channel.send_frame(FROZEN, wire.CONTENT, content)
            channel.send_frame(FROZEN, wire.END, b"")

        if isinstance(message, from_agent.WantsFrozen):
            self._loop.background_within(_DISK_TIMEOUT, functools.partial(self._contents, message.digests), answer)
        elif isinstance(message, from_agent.Packages):
            self._learn_packages(message.versions)
        else:
            super().hear(channel, message)

    def _open(self) -> _Opened | str:
        """On a thread: open the earlier command's copy, or say why there is none, which is "" if none was taken."""
        try:
            folder = self._named_copy or earlier.copy_before_the_requeue(self._record)
            if not folder or (copy := StoredCopy(folder)).index.origin.script != self._job.title:
                return ""
            # A file that a rerun's added arguments name is meant as it now is.
            added = set(taking.named_by(self._job, self._source)).difference(copy.index.origin.named)
            writes = [*earlier.writes_since(copy, self._record, bool(self._job.code_from)), Writes(sorted(added), [])]
            return _Opened(copy, writes, earlier.commit_of(copy), self._look_at_the_interpreter()[0])
        except Exception as error:  # whatever it is, the job must not fail for it
            return str(error)

    def _opened(self, found: _Opened | str | None) -> None:
        if not isinstance(found, tuple):
            if why := "its disk does not answer" if found is None else found:
                self.say(Notice(f"cannot read the code as it was when the command was typed, {_THEN}: {why}", True))
            self._loop.background(self._take, self._took)
            return
        copy, writes, commit, versions = found
        self.on_commit(commit)
        for each in writes:
            self._learn(each)
        self._stored, self._listing, self._is_binding = copy, copy.listing, True
        self._shared_copy = "" if self._job.code_from else copy.folder
        self._typed_at = copy.index.origin.taken
        self._have_the_listing(versions, lambda: copy.share_with(copies.folder_of(self._run_id)))

    def _look_at_the_interpreter(self) -> tuple[dict[str, str], list[str]]:
        """Return the ranks' packages, unless a host has to be asked for those, and the search path that they have."""
        version, search_path = roots.interpreter_of(self._job)
        folders = [*roots.python_path(self._job, self._source), *search_path]
        return {} if self._asks_a_host else packages.versions(version, folders), search_path

    def _take(self) -> tuple[taking.Taken, dict[str, str]]:
        """On a thread: take the copy. A job does not fail for that."""
        try:
            versions, search_path = self._look_at_the_interpreter()
            return taking.take(self._job, "" if self._job.no_freeze else self._source, search_path), versions
        except Exception as error:
            origin = Origin(time.time(), self._job.title, [])
            return taking.Taken(Listing("/", [], {}, {}), {}, origin, [f"cannot freeze the code: {error}"]), {}

    def _took(self, found: tuple[taking.Taken, dict[str, str]]) -> None:
        taken, versions = found
        for text in taken.warnings:
            self.say(Notice(text, warning=True))
        self._taken, self._listing, self._typed_at = taken, taken.listing, taken.origin.taken
        self._have_the_listing(versions, self._store_the_copy)

    def _have_the_listing(self, versions: dict[str, str], store_the_copy: Callable[[], object]) -> None:
        self._send_the_listing()
        self._learn_packages(versions)
        if self._listing and self._listing.files:
            self._store("copy", store_the_copy)
            self._store_the_writes()

    def _send_the_listing(self) -> None:
        if self._listing is not None and self._waiting:
            body = wire.pack([time.time() - self._typed_at, self._is_binding, self._listing])
            for channel in self._waiting:
                super().before_a_start(channel)
                channel.send_frame(FROZEN, wire.LISTING, body)
            self._waiting.clear()

    def _contents(self, digests: list[str]) -> list[bytes]:
        """On a thread: return those of these contents that can be had, compressed."""
        taken, stored, found = self._taken, self._stored, []
        for name in digests:
            with contextlib.suppress(KeyError, Unreadable):
                found.append(
                    zlib.compress(stored.content(name) if stored else taken.contents[name] if taken else b"", 1)
                )
        return found

    def _learn_packages(self, versions: dict[str, str]) -> None:
        if versions and not self._packages:
            self._packages = versions
            self._store("packages", lambda: invocation.write_packages(self._run_id, versions))

    def _store_the_command(self) -> None:
        """Store how the run was started. That of a job which launch has submitted is the command that did so."""
        submitted = invocation.read(self._queued_run) if self._queued_run else None
        is_this_job = submitted and submitted.target == self._command.target
        invocation.write(self._run_id, submitted if submitted and is_this_job else self._command)

    def _store_the_copy(self) -> None:
        assert self._taken
        listing, contents, origin, _ = self._taken
        stored = copies.save(copies.folder_of(self._run_id), listing, contents, origin)
        # A small copy stays in memory, in case the disk fails later.
        if sum(map(len, contents.values())) > 8 << 20:
            self._stored = stored
            self._taken = None
