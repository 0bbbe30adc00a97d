"""The launcher's account of what a job has written of its own code and settings, which must never be held back.

Each agent tells of its node. All agents are told the sum before they start anything, and it is stored beside the run's
frozen copy for its requeues, for a rerun and for other jobs in the same folder.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from ..archive import copies
from ..errors import LaunchError
from ..events import Notice
from ..node.freeze.writes import KnownWrites
from ..node.wire import from_agent, to_agent
from ..node.wire import frozen as wire
from ..node.wire.channel import Channel
from ..node.wire.frames import FROZEN
from ..node.wire.frozen import Writes
from ..node.wire.loop import Loop
from ..node.wire.spec import Freeze

_WRITES_DELAY = 1.0  # what the job writes is stored at most this often
_FINISH_TIMEOUT = 5.0


class Relay:
    """Keeps that account, and has no copy itself. That is enough for a detached job's lead, and for a mere check."""

    def __init__(self, loop: Loop) -> None:
        self.say: Callable[[Notice], object] = lambda _: None
        self.on_commit: Callable[[str | None], object] = lambda _: None  # gets that of an earlier command's code
        self._loop, self._run_id = loop, ""
        self._writes, self._own_writes = KnownWrites(), KnownWrites()  # with those of other runs, and without
        self._message: to_agent.JobWrote | None = None  # of `_writes`, made once for all hosts
        self._has_unstored_writes = False
        self._shared_copy = ""  # the folder of the copy that the job's requeues and other tasks open too
        self._unstored: dict[str, Callable[[], object]] = {}  # work on the disk, by what it stores
        self._is_storing = False

    def mode(self) -> Freeze:
        """Say what an agent that is briefed at this moment is to do about changed files."""
        return "off"

    def wants_packages(self) -> bool:
        """Tell whether the agent that is briefed at this moment is to send its interpreter's packages."""
        return False

    def briefed(self, channel: Channel) -> None:
        """Note that an agent has been sent its spec."""

    def recording(self, run_id: str) -> None:
        """Note that this process writes the folder of that run."""
        self._run_id = run_id

    def before_a_start(self, channel: Channel) -> None:
        """Tell an agent what has been written, before it starts preprocessing or ranks."""
        if self._writes.paths or self._writes.spans:
            self._message = self._message or to_agent.JobWrote(self._writes.as_record())
            channel.send(self._message)

    def hear(self, channel: Channel, message: from_agent.AboutFrozenCode) -> None:
        if isinstance(message, from_agent.WantsFrozen):
            channel.send_frame(FROZEN, wire.END, b"")
        elif isinstance(message, from_agent.Wrote):
            self._learn(message.writes)
            self._own_writes.add(message.writes)
            if not self._has_unstored_writes:
                self._has_unstored_writes = True
                self._loop.later(_WRITES_DELAY, self._store_the_writes)

    def finish(self) -> None:
        """Wait briefly for what is still being stored. This runs the loop."""
        if self._run_id:
            deadline = self._loop.now + _FINISH_TIMEOUT
            self._loop.run_until(self._has_its_copy, _FINISH_TIMEOUT)
            self._store_the_writes()
            self._loop.run_until(lambda: not self._is_storing, deadline - self._loop.now)

    def _has_its_copy(self) -> bool:
        return True

    def _learn(self, writes: Writes) -> None:
        self._writes.add(writes)
        self._message = None

    def _store_the_writes(self) -> None:
        def store() -> None:
            for folder in filter(copies.exists, {self._shared_copy, copies.folder_of(self._run_id)} - {""}):
                copies.save_writes(folder, self._run_id, writes)

        if self._has_unstored_writes and self._has_its_copy():
            self._has_unstored_writes, writes = False, self._own_writes.as_record()
            self._store("writes", store)

    def _store(self, what: str, work: Callable[[], object]) -> None:
        """Have work done on a thread, in its turn, once the run has a folder. Newer work replaces its like."""
        self._unstored[what] = work
        self._store_the_next()

    def _store_the_next(self) -> None:
        if self._is_storing or not (self._run_id and self._unstored):
            return
        work, self._is_storing = self._unstored.pop(next(iter(self._unstored))), True

        def attempt() -> None:
            # The report's warning tells of a full disk. The job does not suffer, since the copy stays in memory.
            with contextlib.suppress(OSError, copies.Unreadable, LaunchError):
                work()

        def done(_: None) -> None:
            self._is_storing = False
            self._store_the_next()

        self._loop.background(attempt, done)
