"""Keeping account, in the agent, of what the job may have written on this node, since that must never be held back.

The job's Python processes note their writes in a journal (`rank/journal.py`). For all else only the time is known in
which it ran, a `Span`, and a file that changed then may be its work. No method here blocks: the journal is in memory.
"""

from __future__ import annotations

import ctypes
import os
import time

from ..rank import descriptors, journal
from ..system.procs import libc
from ..wire.frozen import ANY_JSON, CODE, LIKELY_SETTINGS, Span, Writes

# A program that a rank leaves running for longer, while it goes on itself, is a service such as a logger. Only the
# start and the end of that count.
_LONGEST_HELPER, _START_OF_A_SERVICE = 60.0, 2.0
_MOST_PATHS, _MOST_SPANS = 50_000, 2000
_PUNCH_A_HOLE = 3  # FALLOC_FL_PUNCH_HOLE and FALLOC_FL_KEEP_SIZE, of fallocate(2)


class KnownWrites:
    """The sum of all `Writes` that a process has heard of."""

    def __init__(self) -> None:
        self.paths: set[str] = set()
        self.spans: set[tuple[float, float, int]] = set()

    def add(self, writes: Writes) -> None:
        self.paths.update(writes.paths[: max(_MOST_PATHS - len(self.paths), 0)])
        self.spans.update((span.began, span.ended, span.reach) for span in writes.spans)
        gap = 0.0
        while len(self.spans) > _MOST_SPANS:
            gap = 2 * gap + 0.5
            self._merge_spans(gap)

    def _merge_spans(self, gap: float) -> None:
        """Join the spans of one reach that are at most `gap` seconds apart."""
        merged: list[tuple[float, float, int]] = []
        for began, ended, reach in sorted(self.spans, key=lambda span: (span[2], span[0])):
            if merged and merged[-1][2] == reach and began <= merged[-1][1] + gap:
                merged[-1] = merged[-1][0], max(merged[-1][1], ended), reach
            else:
                merged.append((began, ended, reach))
        self.spans = set(merged)

    def as_record(self) -> Writes:
        return Writes(sorted(self.paths), [Span(*span) for span in sorted(self.spans)])


class WriteWatch:
    """Reads the journal, which is the file `fd`, and times the job's stages. `take_news` gives what is new."""

    def __init__(self, fd: int) -> None:
        self._fd, self._offset = fd, 0
        self.address = f"/proc/{os.getpid()}/fd/{fd}", descriptors.identity(fd)  # as `Journal` takes it
        self._questions: set[str] = set()  # edited modules that a process waits to import
        self._news = Writes([], [])
        self._programs: dict[str, float] = {}  # when each began that has not ended
        self._awaited: set[str] = set()  # those of them for which their starter does nothing but wait
        self.has_begun = False
        self._began = 0.0  # when the stage began, or 0 between stages
        self._is_preparing = self._is_watched = False
        self._reach = ANY_JSON

    def begin(self, reach: int, is_preparing: bool = False) -> None:
        """Note that processes are about to start. `reach` is what they may write unseen."""
        self.end()
        self.has_begun = True
        self._began, self._reach, self._is_preparing, self._is_watched = time.time(), reach, is_preparing, False

    def end(self, has_run: bool = True) -> None:
        """Note that the stage's processes are gone, or that preprocessing has not run here after all."""
        self._read()
        now, reach = time.time(), self._reach
        if self._is_preparing and not has_run:
            reach = LIKELY_SETTINGS  # another job or host has done the work, perhaps while this one waited
        elif self._is_preparing and self._is_watched:
            reach = ANY_JSON
        for program in list(self._programs):
            self._end_program(program, now, was_waited_for=False)
        if self._began:
            self._news.spans.append(Span(self._began, now, reach))
        self._began, self._is_preparing = 0.0, False

    def spans_so_far(self) -> list[Span]:
        """Return the times that have not ended yet: that of the stage, and those of the programs that still run."""
        now, reach = time.time(), ANY_JSON if self._is_preparing and self._is_watched else self._reach
        programs = [
            Span(began, now if self._counts_whole(program) else min(now, began + _LONGEST_HELPER), CODE)
            for program, began in self._programs.items()
        ]
        return [Span(self._began or now, now, reach), *programs]

    def take_questions(self) -> set[str]:
        self._read()
        questions, self._questions = self._questions, set()
        return questions

    def take_news(self) -> Writes | None:
        self._read()
        news, self._news = self._news, Writes([], [])
        return news if news.paths or news.spans else None

    def _read(self) -> None:
        data = os.pread(self._fd, os.fstat(self._fd).st_size - self._offset, self._offset)
        data = data[: data.rfind(b"\0") + 1]
        self._offset += len(data)
        if self._offset >> 20 > (self._offset - len(data)) >> 20:  # give the memory back, with each MiB
            libc.fallocate(self._fd, _PUNCH_A_HOLE, ctypes.c_long(0), ctypes.c_long(self._offset))
        for entry in os.fsdecode(data).split("\0"):
            kind, text = entry[:1], entry[1:]
            program, _, moment = text.partition(" ")
            if kind == journal.WROTE:
                self._news.paths.append(text)
            elif kind == journal.ASKS:
                self._questions.add(text)
            elif kind == journal.WATCHED:
                self._is_watched = True
            elif kind in (journal.BEGAN, journal.AWAITS):
                if self._programs.get(program, float("inf")) < float(moment) - _START_OF_A_SERVICE:
                    self._end_program(program, float(moment), was_waited_for=False)  # another has taken its name
                self._programs.setdefault(program, float(moment))
                if kind == journal.AWAITS:
                    self._awaited.add(program)
            elif kind == journal.ENDED and program in self._programs:
                self._end_program(program, float(moment), was_waited_for=True)

    def _counts_whole(self, program: str) -> bool:
        return self._is_preparing or program in self._awaited

    def _end_program(self, program: str, now: float, was_waited_for: bool) -> None:
        began = self._programs.pop(program)
        if self._counts_whole(program) or (was_waited_for and now - began <= _LONGEST_HELPER):
            self._news.spans.append(Span(began, now, CODE))
        else:
            self._news.spans.append(Span(began, min(now, began + _START_OF_A_SERVICE), CODE))
            self._news.spans += [Span(now - _START_OF_A_SERVICE, now, CODE)] * was_waited_for
        self._awaited.discard(program)
