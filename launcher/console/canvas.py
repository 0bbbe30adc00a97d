"""A small terminal emulator, for rows that a rank redraws while its cursor is hidden, as rich's progress bars do.

Passed on as they are, its cursor movements would overwrite other ranks' lines. So `lines.py` plays them on a `Canvas`,
shows its current rows as bars, and prints a row once it is final. `LiveRender.position_cursor` in rich/live_render.py
shows how a redraw begins.
"""

from __future__ import annotations

import re

HIDE, _SHOW = b"\x1b[?25l", b"\x1b[?25h"
_MOST_ROWS, _LONGEST_ROW = 60, 1 << 16
_CONTROLS = rb"(\r|\n|\x1b\[\d{0,4}[ABEFJK]|\x1b\[[01]?G|\x1b\[H|\x1b\[\?25[lh]|\x1b\[\?1049[lh])"


class Canvas:
    """The rows that one process has drawn since it hid its cursor.

    A row is final once a redraw has begun below it. Such a program rewrites whole rows, so columns are not kept.
    """

    def __init__(self, start: bytes) -> None:
        self.rows = [start]
        self.is_over = False  # the cursor shows again, and the rows may yet be wiped
        self.rest: bytes | None = None  # what came after them
        self._at = 0
        self._is_at_the_left = False
        self._is_going_back = False  # to where the redraw begins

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
                if self._is_going_back:
                    final += self._take(self._at)
                self._write(piece)
                final += self._take(min(len(self.rows) - _MOST_ROWS, self._at))
        return b"".join(row + b"\n" for row in final)

    def close(self) -> bytes:
        while self.rows[self._at + 1 :] and not self.rows[-1]:
            self.rows.pop()
        return b"\n".join(self.rows)

    def _take(self, count: int) -> list[bytes]:
        taken, self.rows, self._at = self.rows[: max(count, 0)], self.rows[max(count, 0) :], self._at - max(count, 0)
        return taken

    def _write(self, text: bytes) -> None:
        if text != b"\n":
            self.rows[self._at] = (b"" if self._is_at_the_left else self.rows[self._at]) + text
        self._is_at_the_left = self._is_going_back = False
        if text == b"\n" or len(self.rows[self._at]) > _LONGEST_ROW:
            self._move(1)
            self._is_at_the_left = True

    def _move(self, down: int) -> None:
        self._at = max(self._at + min(down, _MOST_ROWS), 0)
        self.rows += [b""] * (self._at + 1 - len(self.rows))

    def _obey(self, control: bytes) -> None:
        code, count = control[-1:], int(control[2:-1]) if control[2:-1].isdigit() else 0
        self._is_at_the_left |= code in b"\rEFG"
        if control in (HIDE, _SHOW):
            self.is_over = control == _SHOW
        elif code in b"AFH":
            self._move(-self._at if code == b"H" else -(count or 1))
            self._is_going_back = self._is_at_the_left = True
        elif code in b"BE":
            self._move(count or 1)
        elif code in b"JK" and (count == 2 or self._is_at_the_left):
            self.rows[self._at] = b""
            self._is_going_back = True
        if code == b"J":
            del self.rows[self._at + 1 :]
