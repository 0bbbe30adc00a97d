"""Writes a run's record, log and series while the job runs, and its report at the end. It runs in the launcher.

The writing is done on threads that nothing waits for while the job runs, so a full or hung disk cannot hold it up.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time

from ..node.errands.run_files import RECORD, run_path
from ..node.system import folder_use
from ..results import Result
from ..text.secrets import Secrets
from . import pruning, store
from . import record as records
from . import series as stored_series
from .log_excerpts import Excerpts
from .log_packer import Packer
from .log_writer import LogWriter
from .record import RunRecord
from .series import Series

HEARTBEAT = 10.0  # seconds between touches of the folder, which show life to machines that cannot see its lock
_WRITE_PERIOD = 0.5


class Recorder:
    """The writer of one run's folder.

    Output goes to a `Packer`, which masks and compresses it into gzip members, and from there to a `LogWriter`. The
    recorder also holds a lock on the folder, by which other processes tell that the run is alive.
    """

    def __init__(self, record: RunRecord, secrets: Secrets) -> None:
        self.record = record
        self._written: RunRecord | None = None  # the version of the record that is on the disk
        self.series: Series | None = None  # set it to have it written
        self._written_series: Series | None = None
        excerpts = Excerpts()
        self._log = LogWriter(record.run_id, excerpts)
        self._packer = Packer(excerpts, secrets, self._take_member)
        self._wake = threading.Event()
        self._finishing = False
        self._held: list[int] = []  # the descriptor that holds the folder's lock, once there is one
        self._thread = threading.Thread(target=self._work, daemon=True, name="launch-record")

    def start(self) -> None:
        self._packer.start()
        self._thread.start()

    @property
    def has_written(self) -> bool:
        return self._written is not None

    def update(self, **fields: object) -> None:
        """Change fields of the record, and have it written again."""
        self.record = RunRecord(**{**vars(self.record), **fields})
        self._wake.set()

    def add(self, prefix: bytes, lines: bytes) -> None:
        """Add lines of output to the log."""
        self._packer.add(prefix, lines)

    def begin_with(self, members: bytes) -> None:
        """Take over the log that the run has had so far, before anything is added."""
        self._log.put(0, members, 0)

    def finish(self) -> None:
        """Wait until all is written. On a hung disk this never returns."""
        self._finishing = True
        self._wake.set()
        self._thread.join()
        self._packer.flush()
        self._write()

    def store_report(self, result: Result) -> None:
        """Write the report. On a full disk, first free its spare reserved room for the log's last lines."""
        content = store.encode_report(result)
        if self._log.is_behind:
            store.shrink_the_reserve(self.record.run_id, len(content))
            self._write()
        pruning.note_a_log(self._log.size)
        store.store(self.record.run_id, result, content)

    def close(self) -> None:
        """Stop the threads and release the folder's lock. From here on the run counts as over."""
        self._finishing = True
        self._wake.set()
        self._packer.close()
        while self._held:
            os.close(self._held.pop())

    def _take_member(self, number: int, data: bytes, text_size: int) -> None:
        self._log.put(number, data, text_size)
        self._wake.set()

    def _work(self) -> None:
        touched = time.monotonic()
        while not self._finishing:
            self._wake.clear()
            self._write()
            if time.monotonic() > touched + HEARTBEAT:
                touched = time.monotonic()
                with contextlib.suppress(OSError):
                    os.utime(run_path(self.record.run_id))
            if not self._finishing:
                self._wake.wait(_WRITE_PERIOD)

    def _write(self) -> None:
        """Write what is new of the record, log and series. After an error the job goes on; the report warns of it."""
        with contextlib.suppress(OSError):
            self._write_record()
        with contextlib.suppress(OSError):
            self._log.write()
        if (series := self.series) and series is not self._written_series and self._written:
            self._written_series = series
            with contextlib.suppress(OSError):
                store.write_private(self.record.run_id, stored_series.FILE, stored_series.encode(series))

    def _write_record(self) -> None:
        if (record := self.record) is not self._written:
            is_the_first = not self._written
            if is_the_first and not self._held:
                self._held.append(folder_use.hold(store.make_folder(record.run_id)))
            store.write_private(record.run_id, RECORD, records.encode(record))
            self._written = record
            if is_the_first:
                store.reserve_room_for_the_report(record.run_id)
