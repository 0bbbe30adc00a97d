"""Deciding when to send a stop's signal to ranks that would die of it, so that no checkpoint is torn.

A rank with no handler dies at once, perhaps in the middle of a file. So the agent's `Shutdown` holds the signal back,
shows this module the ranks' open files again and again, and asks whether it may be sent yet.
"""

from __future__ import annotations

from ..system.writes import OpenFile
from .save_meter import SAVE_WINDOW

_GROWTH_BYTES = 512 << 10
_GROWTH_TIMEOUT = 2.5  # a file that is open when the stop comes has this long to show that it grows
_NEXT_FILE_TIMEOUT = 1.0  # the longest pause between two files of one checkpoint
_MOST_FILES = 100  # more than this are a job's steady output, and not one checkpoint


class HeldSignal:
    """A signal that is held until the files that grow are closed, and no next one has followed.

    A script that writes one file again and again, or ever more files, would hold it for good. Such a script gets it as
    soon as it is between two files.
    """

    def __init__(self, files: list[OpenFile], now: float) -> None:
        self._marks = {file.path: file.position for file in files}  # where each was when it last counted as growing
        self._undecided = {file.path for file in files if file.may_be_a_checkpoint}
        self._grew_at: dict[str, float] = {}
        self._closed: set[str] = set()
        self._began = self._closed_at = now
        self._goes_on_for_good = False

    @property
    def file(self) -> str:
        """Name one that is being written, if any is."""
        return next(iter(self._grew_at), "")

    def look(self, files: list[OpenFile], waits_for_storage: bool, now: float) -> None:
        """Note which of the ranks' open files have grown, and which have been closed, since the last call."""
        present = {file.path: file for file in files}
        for path in (self._undecided | self._grew_at.keys()) - present.keys():
            self._closed.add(path)
            self._closed_at = now
        self._marks = {path: self._marks.get(path, 0) for path in present}
        self._undecided &= present.keys() if now < self._began + _GROWTH_TIMEOUT else set()
        self._grew_at = {path: at for path, at in self._grew_at.items() if path in present and now < at + SAVE_WINDOW}
        for path, file in present.items():
            is_flushed = waits_for_storage and (path in self._undecided or path in self._grew_at)
            if is_flushed or (file.may_be_a_checkpoint and file.position >= self._marks[path] + _GROWTH_BYTES):
                self._marks[path], self._grew_at[path] = file.position, now
                self._goes_on_for_good |= path in self._closed or len(self._closed) > _MOST_FILES
        if waits_for_storage and self._closed and not self._grew_at:  # a file that is being closed is no longer listed
            self._closed_at = now

    def may_be_sent(self, another_host_writes: bool, now: float) -> bool:
        if self._grew_at or self._undecided:
            return False
        return self._goes_on_for_good or not (another_host_writes or now < self._closed_at + _NEXT_FILE_TIMEOUT)
