"""Whole lines and progress bars, from one process's stream in pieces of any size."""

from __future__ import annotations

import re

LONGEST_LINE = 16 << 20
_UP = b"\x1b[A"


class Lines:
    """A carriage return redraws the line. What it draws is kept in `bars`, one for each row of nested bars."""

    __slots__ = ("_above", "_redrawn", "bars", "partial")

    def __init__(self) -> None:
        self.partial = bytearray()
        self.bars: dict[int, bytes] = {}
        self._redrawn = False  # the current line began with a carriage return
        self._above = 0  # rows that tqdm has moved up, and will come down again by newlines

    def feed(self, data: bytes) -> bytes:
        """Return the lines that are now complete."""
        if self._redrawn or self._above or self.partial.endswith(b"\r") or b"\r" in data:
            done = self._feed_slowly(data)
        else:
            cut = data.rfind(b"\n") + 1
            done = b"".join((self.partial, memoryview(data)[:cut])) if cut else b""
            if cut:
                self.partial.clear()
            self.partial += memoryview(data)[cut:]
        return done + self.flush() if len(self.partial) > LONGEST_LINE else done

    def flush(self) -> bytes:
        """Return what has no newline yet, as lines."""
        rest = list(self.bars.values())
        if self.partial and not self._redrawn and not self.partial.endswith(b"\r"):
            rest.append(bytes(self.partial))
        self.partial.clear()
        self.bars.clear()
        self._redrawn, self._above = False, 0
        return b"".join(line + b"\n" for line in rest)

    def _feed_slowly(self, data: bytes) -> bytes:
        done = []
        if self.partial.endswith(b"\r"):  # only the next byte tells a redraw from half of CRLF
            del self.partial[-1:]
            data = b"\r" + data
        for place, piece in enumerate(re.split(rb"(\r?\n|\r(?!\Z)|\x1b\[A)", data)):
            if piece == _UP and self._redrawn:
                self._draw(-1)
                self._above += 1
            elif piece == b"\r" and place % 2:
                self._draw(0)
                self._redrawn = True
            elif not piece.endswith(b"\n"):
                self.partial += piece
            elif self._above and (self._redrawn or not self.partial):
                self._draw(0)
                self._above -= 1
                self._redrawn = False
            else:
                last = self.bars.pop(0, b"")
                if last and not self._redrawn and last != self.partial:
                    done.append(last + b"\n")  # the newline that closed this bar was taken for a move down
                done.append((bytes(self.partial) or last) + (b"\n" if self._redrawn else piece))
                self.partial.clear()
                self.bars.clear()
                self._redrawn = False
        if self._redrawn or self.partial.endswith(b"\r"):
            self._show(0)
        return b"".join(done)

    def _show(self, row: int) -> None:
        if self.partial.strip():
            self.bars[row] = bytes(self.partial.rstrip(b"\r"))
        elif self.partial.strip(b"\r"):  # tqdm wipes a bar with spaces
            self.bars.pop(row, None)

    def _draw(self, row: int) -> None:
        self._show(row)
        self.partial.clear()
