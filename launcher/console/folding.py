"""Collapsing repeated errors on a terminal, so that the one which matters does not scroll away.

When one rank fails, the others print tracebacks too: the same one, or one that only says that they lost a peer. The
console passes ranks' lines through here, and each such traceback is replaced by a one-line note. Pipes and logs keep
everything.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable

from ..diagnosis.gist import Gist, gist_of
from ..text.ranges import fold_numbers

# A traceback comes in one burst. It counts as complete after this much quiet, or at the latest after this wait.
_QUIET_SECONDS, _LONGEST_WAIT_SECONDS = 0.15, 2.0
_GATHER_SECONDS = 1.0  # how long a note waits for further ranks that it can stand for
_MOST_BYTES, _MOST_REMEMBERED = 256 << 10, 64  # the size of one burst, and the number of different errors
# _START finds where an error begins. It is only tried on output that has one of these words, which is faster.
_SIGNS = (b"Traceback (most", b"Fatal Python error", b"terminate called", b"ProcessGroupNCCL.cpp")
_START = rb"Traceback \(most recent|Fatal Python error|terminate called|\[[EF][\d :.]*ProcessGroupNCCL\.cpp"

Show = Callable[[bytes], object]


class _Burst:
    """What one rank has printed since an error began, held until it is complete."""

    __slots__ = ("first", "kind", "last", "show", "text")

    def __init__(self, kind: int, show: Show, now: float) -> None:
        self.kind, self.show, self.first, self.last = kind, show, now, now
        self.text = bytearray()


class ErrorCollapser:
    """Holds back output that looks like an error, and then shows it or has `note` print a line in its place."""

    def __init__(self, note: Callable[[str], object]) -> None:
        self._note = note
        self._bursts: dict[int, _Burst] = {}  # by rank
        self._shown_by: dict[str, int] = {}  # for each error's text, the first rank that printed it
        self._victims: dict[int, str] = {}  # ranks that failed only because another did, each with the note's words
        self._folded: dict[str, set[int]] = {}  # ranks, by the note that is due for them
        self._note_due = math.inf
        self._has_given_hint = False  # a note has already said how to see the full output

    @property
    def holding(self) -> bool:
        return bool(self._bursts or self._folded)

    def add(self, rank: int, kind: int, lines: bytes, show: Show, now: float) -> None:
        """Take whole lines from a rank. `show` gets those that are not collapsed, now or in a moment."""
        burst = self._bursts.get(rank)
        if burst and (burst.kind != kind or len(burst.text) > _MOST_BYTES):
            self._show_or_collapse(rank, now)  # so that a rank's stdout and stderr stay in order
            burst = None
        if not burst:
            start = any(sign in lines for sign in _SIGNS) and re.search(_START, lines)
            cut = lines.rfind(b"\n", 0, start.start()) + 1 if start else len(lines)
            if cut:
                show(lines[:cut])
            if not start:
                return
            burst, lines = self._bursts.setdefault(rank, _Burst(kind, show, now)), lines[cut:]
        burst.text += lines
        burst.last = now

    def release(self, now: float) -> None:
        """Deal with the bursts that are complete by `now`, and print the notes that are due."""
        for rank, burst in list(self._bursts.items()):
            if now >= burst.first + _LONGEST_WAIT_SECONDS or now >= burst.last + _QUIET_SECONDS:
                self._show_or_collapse(rank, now)
        if self._folded and now >= self._note_due:
            folded, self._folded, self._note_due = self._folded, {}, math.inf
            for what, ranks in folded.items():
                how = "" if self._has_given_hint else " (folded here; a pipe or --log-dir keeps all)"
                self._has_given_hint = True
                self._note(f"rank{'s' if len(ranks) > 1 else ''} {fold_numbers(ranks)} {what}{how}")

    def forget(self) -> None:
        """Forget which errors were shown, so that the next attempt shows its own."""
        self._shown_by.clear()
        self._victims.clear()

    def _show_or_collapse(self, rank: int, now: float) -> None:
        burst = self._bursts.pop(rank)
        text = bytes(burst.text)
        gist = gist_of(text.decode(errors="replace")) if len(text) <= _MOST_BYTES else None
        if gist and (what := self._note_in_place_of(rank, gist)):
            # A victim that goes on to abort has had its note already.
            if not gist.only_aborts or rank not in self._victims:
                self._folded.setdefault(what, set()).add(rank)
                self._note_due = min(self._note_due, now + _GATHER_SECONDS)
            text = b"".join(
                line + b"\n" for number, line in enumerate(text[:-1].split(b"\n")) if number not in gist.lines
            )
        if text:
            burst.show(text)

    def _note_in_place_of(self, rank: int, gist: Gist) -> str:
        """Return what to say in place of the error, or nothing if it is to be shown."""
        if gist.as_a_victim:
            self._victims[rank] = gist.as_a_victim
        if gist.as_a_victim or (gist.only_aborts and rank in self._victims):
            return self._victims[rank]
        first = self._shown_by.setdefault(gist.text, rank)
        if len(self._shown_by) > _MOST_REMEMBERED:
            del self._shown_by[next(iter(self._shown_by))]
        return "" if first == rank else f"printed the same error as rank {first}"
