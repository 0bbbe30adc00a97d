"""The copies of a job's output that go elsewhere than to the screen.

There are three: the log in the run's record, the files of `--log-dir`, and the `on_event` callback of the Python API.
The console hands every line to this module before it hides, folds or colours any, so the copies are complete.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable

from ..events import Event, Output
from ..node.wire.frames import PRELOAD, PREPARE, SETUP, STDOUT
from .logfiles import LogFiles
from .sink import Worker

# Processes that are no ranks have a number below 0 in place of a rank. These are their names.
_HELPERS = {PREPARE: "prepare", PRELOAD: "preload", SETUP: "setup"}


def prefix_for(host: str, rank: int) -> str:
    """Return what marks a process's lines, as `[node1:3]` or `[node1:prepare]`."""
    return f"[{host}:{_HELPERS.get(rank, rank)}]"


class OutputCopies:
    """Passes lines and events on to the record, the log files and `on_event`.

    The files and the callback each get a thread from `new_worker`, since they may be slow. `warn` is called on those.
    """

    def __init__(
        self,
        run_id: str,
        to_the_record: Callable[[bytes, bytes], object],
        log_dir: str | None,
        on_event: Callable[[Event], object] | None,
        new_worker: Callable[[], Worker],
        warn: Callable[[str], object],
    ) -> None:
        self.run_id, self.attempt = run_id, 0
        self._to_the_record, self._on_event, self._warn = to_the_record, on_event, warn
        self._logs = LogFiles(log_dir, new_worker(), warn) if log_dir else None
        self._listener = new_worker() if on_event else None

    @property
    def logs_behind(self) -> bool:
        return bool(self._logs and self._logs.worker.backlog)

    def add_output(self, host: str, rank: int, kind: int, lines: bytes) -> None:
        """Copy whole lines that a process printed. `kind` is STDOUT or STDERR."""
        self._to_the_record(os.fsencode(prefix_for(host, rank) + " "), lines)
        if self._logs:
            name = f"attempt-{self.attempt}/rank-{rank}" if rank >= 0 else f"{_HELPERS.get(rank)}-{host}"
            self._logs.write(f"{self.run_id}/{name}.log", lines)
        if self._listener:
            number, stream = rank if rank >= 0 else None, "stdout" if kind == STDOUT else "stderr"
            events = (Output(host, number, stream, line) for line in lines[:-1].decode(errors="replace").split("\n"))
            self._listener.put(functools.partial(self._deliver, events), len(lines))

    def add_own_words(self, text: str) -> None:
        """Copy what launch itself said into the record."""
        self._to_the_record(b"", text.encode(errors="backslashreplace"))

    def add_event(self, event: Event) -> None:
        if self._listener:
            self._listener.put(functools.partial(self._deliver, [event]))

    def _deliver(self, events: Iterable[Event]) -> None:
        for event in events:
            try:
                if self._on_event:
                    self._on_event(event)
            except BaseException as error:
                self._warn(f"on_event raised {type(error).__name__}: {error}. It gets no more events.")
                self._on_event = None
