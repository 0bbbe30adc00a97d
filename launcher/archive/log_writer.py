"""Writes a run's log to the disk and keeps it within a size limit, the bound. It runs in the launcher.

The log arrives from log_packer.py as numbered gzip members. The bound is 1 GiB, or a tenth of the disk's free space.
The first file takes half of it, and stays. The rest goes to smaller files, of which the oldest are removed. Wherever
output is left out, a notice and each rank's first and last lines (log_excerpts.py) take its place.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections import deque
from typing import NamedTuple

from ..node.errands.run_files import run_path
from ..text.words import show_size
from . import log_format, store
from .log_excerpts import Excerpts
from .log_packer import block_of

BOUND, _LEAST_BOUND = 1 << 30, 256 << 10  # the bytes that one log may take on the disk
MOST_UNWRITTEN = 32 << 20  # the compressed bytes that may wait while the disk is slow, full or hung
_FILES_IN_THE_BOUND = 32  # each file after the first takes 1/32 of the bound
_WHAT_STAYS = "but for each rank's first and last lines"


class _Member(NamedTuple):
    number: int
    data: bytes
    text_size: int


class _File:
    """One file of the log, with the bytes that it has on the disk and the bytes of text in it."""

    def __init__(self, number: int, first_member: int) -> None:
        self.number, self.first_member = number, first_member
        self.size = self.text_size = 0


class LogWriter:
    """A queue of gzip members, and the files that they go to.

    `put` never touches the disk. `write` does, so only a thread that may block can call it.
    """

    def __init__(self, run_id: str, excerpts: Excerpts) -> None:
        self._run_id, self._excerpts = run_id, excerpts
        self._lock = threading.Lock()
        self._unwritten: deque[_Member] = deque()
        # The compressed bytes in the queue, and the bytes of text that were dropped from its front.
        self._unwritten_size = self._dropped_size = 0
        self._next_member = 1
        self._files = [_File(0, 0)]
        self._removed = _File(log_format.EXCERPTS, 0)  # stands for all removed files. `size` is that of their excerpts

    @property
    def size(self) -> int:
        return sum(file.size for file in (*self._files, self._removed))

    @property
    def is_behind(self) -> bool:
        return bool(self._unwritten)

    def put(self, number: int, data: bytes, text_size: int) -> None:
        """Queue a member. If too much is waiting, the oldest is dropped, since the last lines tell how a job ended."""
        with self._lock:
            self._unwritten.append(_Member(number, data, text_size))
            self._unwritten_size += len(data)
            while self._unwritten_size > MOST_UNWRITTEN and len(self._unwritten) > 1:
                dropped = self._unwritten.popleft()
                self._unwritten_size -= len(dropped.data)
                self._dropped_size += dropped.text_size

    def write(self) -> None:
        """Write the queued members. After an OSError, those that are not written stay queued for the next call."""
        if not self._files[-1].size:
            self._append(b"")  # a run without output has a log all the same
        while self._unwritten:
            with self._lock:
                member, dropped_size = self._unwritten.popleft(), self._dropped_size
                self._unwritten_size, self._dropped_size = self._unwritten_size - len(member.data), 0
            try:
                self._write_member(member, dropped_size)
            except OSError:
                with self._lock:
                    # Put the member back, unless `put` has dropped later ones meanwhile. Then it is dropped too.
                    if not self._dropped_size:
                        self._unwritten.appendleft(member)
                        self._unwritten_size += len(member.data)
                    self._dropped_size += dropped_size + (member.text_size if self._dropped_size else 0)
                raise

    def _write_member(self, member: _Member, dropped_size: int) -> None:
        """Append a member, after making room for it. `dropped_size` bytes of text were dropped just before it."""
        space = os.statvfs(run_path(self._run_id))
        tenth_of_the_space = (space.f_bavail * space.f_frsize + self.size) // 10 if space.f_blocks else BOUND
        bound, newest = min(max(tenth_of_the_space, _LEAST_BOUND), BOUND), self._files[-1]
        if newest.size >= bound // (_FILES_IN_THE_BOUND if newest.number else 2):
            self._files.append(_File(max(newest.number, log_format.EXCERPTS) + 1, self._next_member))
        if self.size + len(member.data) > bound and self._files[2:]:
            self._remove_the_oldest(room=bound - len(member.data))
        gap = b""
        if dropped_size:
            why = f"{show_size(dropped_size)} of output are missing here, {_WHAT_STAYS}: the disk was full or too slow"
            gap = self._excerpts_in_place_of(range(self._next_member, member.number), why)
        self._append(gap + member.data)
        self._files[-1].text_size += member.text_size
        self._next_member = member.number + 1

    def _remove_the_oldest(self, room: int) -> None:
        """Remove files until the log takes at most `room` bytes. The first and the newest always stay."""
        removed, gone = self._removed, []
        removed.first_member = removed.first_member or self._files[1].first_member
        while self.size > room and self._files[2:]:
            gone.append(self._files.pop(1))
            removed.text_size += gone[-1].text_size
        for file in gone:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(run_path(self._run_id, log_format.file_name(file.number)))
        size = show_size(removed.text_size)
        why = f"{size} of output are left out here, {_WHAT_STAYS}: the log had reached its bound"
        excerpts = self._excerpts_in_place_of(range(removed.first_member, self._files[1].first_member), why)
        store.write_private(self._run_id, log_format.file_name(log_format.EXCERPTS), excerpts)
        removed.size = len(excerpts)

    def _excerpts_in_place_of(self, members: range, why: str) -> bytes:
        """Encode what stands in for missing members: a notice that says `why`, and the lines that were kept of them."""
        pieces = self._excerpts.within(members)
        blocks = [log_format.notice(why, pieces[0].moment if pieces else time.time())]
        # A member's times are 32 bits of milliseconds from its first, so each member gets at most a day of lines.
        while pieces:
            count = sum(piece.moment < pieces[0].moment + 86400 for piece in pieces[: log_format.MOST_TIMES])
            blocks.append(block_of(pieces[:count]))
            del pieces[:count]
        return b"".join(map(log_format.encode, blocks))

    def _append(self, data: bytes) -> None:
        """Append to the newest file, all or nothing: if a full disk takes only a part, that is cut off again."""
        newest = self._files[-1]
        fd = os.open(run_path(self._run_id, log_format.file_name(newest.number)), os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            written = 0
            while written < len(data):
                written += os.pwrite(fd, memoryview(data)[written:], newest.size + written)
        except OSError:
            os.ftruncate(fd, newest.size)
            raise
        finally:
            os.close(fd)
        newest.size += len(data)
