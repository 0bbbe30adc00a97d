"""Putting one process's output, which arrives in pieces of any size, together into whole lines and progress bars.

The console needs whole lines, so that ranks do not tear each other's. A progress bar has no newline and redraws itself,
so it is kept apart. tqdm moves between nested bars with newlines and cursor-up codes (`tqdm.moveto` in tqdm/std.py).
"""

from __future__ import annotations

import re

from .canvas import HIDE, Canvas

LONGEST_LINE = 16 << 20
_UP = b"\x1b[A"
# What splits the output: a line's end, a carriage return that is not the last byte, and a move up by one row.
_PIECES = rb"(\r?\n|\r(?!\Z)|\x1b\[A)"
_TQDM = rb"\[\d+:\d\d[:<,][^\0-\x1a]*\] *\Z"  # the end of a tqdm bar, as in "[00:05<00:10, 9.80it/s]"
_HALF_A_SEQUENCE = rb"\x1b(\[[0-9?]{0,4})?\Z"  # an escape sequence that the end of the data has cut short


def _is_bar(frame: bytes | bytearray) -> bool:
    return len(frame) < 4096 and bool(re.search(_TQDM, frame))


class LineAssembler:
    """Splits one stream into finished lines, the `partial` line after them, and progress bars.

    Every byte is passed on, except frames of a tqdm bar or a `Canvas` that a later one has replaced.

    A frame is what stands between two carriage returns. `bars` has the latest, for each row of nested bars.
    """

    __slots__ = (
        "_canvas",
        "_follows_a_bar",
        "_frame_start",
        "_half_sequence",
        "_rows_moved_up",
        "bars",
        "is_a_terminal",
        "partial",
    )

    def __init__(self, is_a_terminal: bool = False) -> None:
        self.is_a_terminal = is_a_terminal
        self._canvas: Canvas | None = None
        self._half_sequence = b""  # the start of an escape sequence, kept until the rest of it comes
        self.partial = bytearray()
        self.bars: dict[int, bytes] = {}  # by row: 0 is the top one, and -1 the one below it
        self._frame_start = 0  # where the current frame starts in `partial`: after the last carriage return
        self._follows_a_bar = False  # the frame before the current one was a bar's
        self._rows_moved_up = 0  # rows that tqdm has moved up, and will come down again by newlines

    @property
    def overwrites(self) -> bool:
        """Tell whether the unfinished line redraws itself, and is not tqdm's."""
        return not self.bars and (self._frame_start > 0 or self.partial.endswith(b"\r"))

    def rows(self) -> list[bytes]:
        """Return what a terminal would show now, from top to bottom."""
        if self.overwrites:
            return [bytes(self.partial[-4096:].rstrip(b"\r").rpartition(b"\r")[2])]
        return [self.bars[row] for row in sorted(self.bars, reverse=True)]

    def feed(self, data: bytes) -> bytes:
        """Take a piece of output, and return the lines that are now complete.

        Each ends in a newline, except for a part of a line that has grown beyond LONGEST_LINE.
        """
        if not (self._canvas or self._half_sequence or (self.is_a_terminal and b"\x1b" in data)):
            return self._feed_lines(data)
        data, self._half_sequence = self._half_sequence + data, b""
        if half := re.search(_HALF_A_SEQUENCE, data[-6:]):
            data, self._half_sequence = data[: -len(half[0])], half[0]
        done = []
        while data:
            if self._canvas:
                done.append(self._canvas.feed(data))
                data = self._canvas.rest or b""
                done.append(self._feed_lines(self._leave_canvas()) if data else b"")
                continue
            text, hide, data = data.partition(HIDE)
            done.append(self._feed_lines(text))
            if hide:
                lines, newline, start = self._flush_lines().rpartition(b"\n")
                done.append(lines + newline)
                self._canvas = Canvas(start)
        if self._canvas:
            self.bars = {-place: row for place, row in enumerate(self._canvas.rows) if row}
        return b"".join(done)

    def settle(self) -> bytes:
        """Return the rows of a canvas that is over.

        Call it a moment after the last data, since a program may still erase its rows after showing the cursor.
        """
        return self._feed_lines(self._leave_canvas()) if self._canvas and self._canvas.is_over else b""

    def _leave_canvas(self) -> bytes:
        canvas, self._canvas, self.bars = self._canvas, None, {}
        return canvas.close() if canvas else b""

    def _feed_lines(self, data: bytes) -> bytes:
        if self.bars or self._follows_a_bar or self._rows_moved_up or self.overwrites or b"\r" in data:
            done = self._feed_with_redraws(data)
        else:
            cut = data.rfind(b"\n") + 1
            if cut == len(data) and not self.partial:
                return data
            done = b"".join((self.partial, memoryview(data)[:cut])) if cut else b""
            if cut:
                self.partial.clear()
            self.partial += memoryview(data)[cut:]
        return done + self._flush_lines() if len(self.partial) > LONGEST_LINE else done

    def flush(self) -> bytes:
        """Return the bars as lines, then what has no newline yet."""
        held, self._half_sequence = self._half_sequence, b""
        return (self._leave_canvas() if self._canvas else self._flush_lines()) + held

    def _flush_lines(self) -> bytes:
        if self._frame_is_tqdms():
            self._draw(0)
        rest = b"".join(bar + b"\n" for bar in self.bars.values()) + self.partial
        self._begin_line()
        self._rows_moved_up = 0
        return rest

    def _feed_with_redraws(self, data: bytes) -> bytes:
        done = []
        # A carriage return at the end was left undecided, since only the next byte tells a redraw from half of CRLF.
        if self.partial.endswith(b"\r", self._frame_start):
            del self.partial[-1:]
            data = b"\r" + data
        for place, piece in enumerate(re.split(_PIECES, data)):
            if place % 2 == 0:
                self.partial += piece
            elif piece == b"\r":
                self._carriage_return()
            elif piece == _UP:
                self._move_up()
            elif self._rows_moved_up and self._frame_is_tqdms():
                self._draw(0)
                self._rows_moved_up -= 1
                self._follows_a_bar = False
            else:
                done.append(self._end_line(piece))
        if _is_bar(self._frame()) and (self._frame_start or self._follows_a_bar or self.partial.endswith(b"\r")):
            self.bars[0] = self._frame()
        return b"".join(done)

    def _frame(self) -> bytes:
        """Return the current frame. Only its first 4096 bytes are taken, since a longer one is no bar."""
        return bytes(self.partial[self._frame_start : self._frame_start + 4096].rstrip(b"\r"))

    def _frame_is_tqdms(self) -> bool:
        """Tell whether the current frame is tqdm's: it draws a bar, wipes one with spaces, or moves between rows."""
        frame = self._frame()
        if _is_bar(frame):
            return bool(self._frame_start or self._follows_a_bar or self.bars)
        return (
            bool(self._follows_a_bar or self._rows_moved_up or self.bars)
            and len(frame) < 4096
            and not frame.strip(b" ")
        )

    def _carriage_return(self) -> None:
        if self._frame_is_tqdms() or _is_bar(self._frame()):
            self._draw(0)
            self._follows_a_bar = True
        else:
            self.partial += b"\r"
            self._frame_start = len(self.partial)

    def _move_up(self) -> None:
        if self._frame_is_tqdms():
            self._draw(-1)
            self._rows_moved_up += 1
            self._follows_a_bar = True
        else:
            self.partial += _UP

    def _draw(self, row: int) -> None:
        """Take the current frame out of the line, into `bars`."""
        frame = self._frame()
        if frame.strip():
            self.bars[row] = frame
        elif frame:
            self.bars.pop(row, None)
        del self.partial[self._frame_start :]
        if not self.partial.strip(b"\r"):
            self.partial.clear()
            self._frame_start = 0

    def _end_line(self, ending: bytes) -> bytes:
        if self._frame_is_tqdms():
            self._draw(0)
            line = self.partial + self.bars.get(0, b"") + b"\n"
        else:
            # The newline that closed a bar may have been taken for a move down. So a bar that is still there is printed
            # as a line before this one.
            bar = self.bars.get(0, b"")
            line = self.partial + ending
            if bar and not self._follows_a_bar and bar not in line:
                line[:0] = bar + b"\n"
        self._begin_line()
        return bytes(line)

    def _begin_line(self) -> None:
        self.partial.clear()
        self.bars.clear()
        self._frame_start, self._follows_a_bar = 0, False
