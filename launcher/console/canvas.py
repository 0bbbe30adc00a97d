"""A small terminal emulator, for rows that a rank redraws while its cursor is hidden, as rich's progress bars do.

Passed on as they are, its cursor movements would overwrite other ranks' lines. So `lines.py` plays them on a `Canvas`,
shows its current rows as bars, and prints a row once it is final. `LiveRender.position_cursor` in rich/live_render.py
shows how a redraw begins.
"""

from __future__ import annotations

import re

HIDE, _SHOW = b"\x1b[?25l", b"\x1b[?25h"
_MOST_ROWS, _LONGEST_ROW = 60, 1 << 16  # a row's length is in bytes
# The controls that a canvas obeys: CR, LF, moving the cursor (A, B, E, F, G, H), erasing (J, K), and hiding or showing
# it (?25). Switching to the alternate screen and back (?1049) is dropped.
_CONTROLS = rb"(\r|\n|\x1b\[\d{0,4}[ABEFJK]|\x1b\[[01]?G|\x1b\[H|\x1b\[\?25[lh]|\x1b\[\?1049[lh])"


class Canvas:
    """The rows that one process has drawn since it hid its cursor.

    A row is final once a redraw has begun below it. Such a program rewrites whole rows, so columns are not kept.
    """

    def __init__(self, start: bytes) -> None:
        self.rows = [start]
        self.is_over = False  # the cursor shows again, though the program may still erase its rows
        self.rest: bytes | None = None  # the ordinary output that followed, once the canvas was over
        self._cursor_row = 0  # the index in `rows` of the row that the cursor is in
        self._is_at_the_left = False
        self._is_redraw_next = False  # the cursor moved up or a row was erased, so the next text begins a redraw

    def feed(self, data: bytes) -> bytes:
        """Play some output, and return the lines that are now final. `data` does not end within an escape sequence."""
        final, pieces = [], re.split(_CONTROLS, data)
        for place, piece in enumerate(pieces):
            if place % 2 and piece != b"\n":
                self._obey(piece)
            elif piece and self.is_over:
                self.rest = b"".join(pieces[place:])
                break
            elif piece:
                if self._is_redraw_next:
                    final += self._take(self._cursor_row)
                self._write(piece)
                final += self._take(min(len(self.rows) - _MOST_ROWS, self._cursor_row))
        return b"".join(row + b"\n" for row in final)

    def close(self) -> bytes:
        """Return the remaining rows, without the empty ones at the bottom that lie below the cursor."""
        while self.rows[self._cursor_row + 1 :] and not self.rows[-1]:
            self.rows.pop()
        return b"\n".join(self.rows)

    def _take(self, count: int) -> list[bytes]:
        """Remove the first `count` rows, and return them."""
        taken, self.rows, self._cursor_row = (
            self.rows[: max(count, 0)],
            self.rows[max(count, 0) :],
            self._cursor_row - max(count, 0),
        )
        return taken

    def _write(self, text: bytes) -> None:
        if text != b"\n":
            self.rows[self._cursor_row] = (b"" if self._is_at_the_left else self.rows[self._cursor_row]) + text
        self._is_at_the_left = self._is_redraw_next = False
        if text == b"\n" or len(self.rows[self._cursor_row]) > _LONGEST_ROW:
            self._move(1)
            self._is_at_the_left = True

    def _move(self, down: int) -> None:
        self._cursor_row = max(self._cursor_row + min(down, _MOST_ROWS), 0)
        self.rows += [b""] * (self._cursor_row + 1 - len(self.rows))

    def _obey(self, control: bytes) -> None:
        code, count = control[-1:], int(control[2:-1]) if control[2:-1].isdigit() else 0
        self._is_at_the_left |= code in b"\rEFG"
        if control in (HIDE, _SHOW):
            self.is_over = control == _SHOW
        elif code in b"AFH":  # up, or to the top
            self._move(-self._cursor_row if code == b"H" else -(count or 1))
            self._is_redraw_next = self._is_at_the_left = True
        elif code in b"BE":  # down
            self._move(count or 1)
        elif code in b"JK" and (count == 2 or self._is_at_the_left):  # erase the whole row
            self.rows[self._cursor_row] = b""
            self._is_redraw_next = True
        if code == b"J":  # erase the rows below
            del self.rows[self._cursor_row + 1 :]
