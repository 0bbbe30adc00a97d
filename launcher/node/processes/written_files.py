"""The files that a rank had open for writing when the agent signalled it.

They go to the controller with the rank's exit, so that the verdict can warn of a checkpoint that was cut off.
"""

from __future__ import annotations

from ..system import writes

_MOST_FILES = 20
_SLACK_BYTES = 1 << 20  # a process may write this much beyond its logs without counting as having saved


class WrittenFiles:
    """What has been seen of one process's writing. It comes from /proc, so it must be noted while the process lives."""

    def __init__(self) -> None:
        self.open: list[str] = []  # files open for writing at the last signal, except in append mode
        self.cut: list[str] = []  # those of them that may be checkpoints, if the signal left no chance to finish them
        self._log_bytes = 0

    def note_before_a_signal(self, pids: list[int], is_fatal: bool) -> None:
        if pids:
            files = [file for file in self.note_logs(pids) if not file.appends][-_MOST_FILES:]
            self.open = [file.path for file in files]
            self.cut = [file.path for file in files if is_fatal and file.may_be_a_checkpoint]

    def note_logs(self, pids: list[int]) -> list[writes.OpenFile]:
        """Remember the size of these processes' open logs, and return all the files that they have open for writing."""
        files = writes.open_files(pids)
        self._log_bytes = max(self._log_bytes, writes.size_of_logs(files))
        return files

    def is_more_than_logs(self, bytes_written: int) -> bool:
        """Tell whether a process that has written so much in all may have saved something."""
        return bytes_written > self._log_bytes + _SLACK_BYTES
