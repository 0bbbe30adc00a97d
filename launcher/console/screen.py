"""The rows at the foot of a terminal that are redrawn in place: launch's spinner, and the ranks' progress bars.

The console sends its other output through here too, so that it scrolls in above those rows.
"""

from __future__ import annotations

import contextlib
import os

from ..text import ansi
from .sink import Stream


class Screen:
    """Remembers the rows that are drawn, so that it can erase them and draw them again below new output."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._rows: list[bytes] = []
        self._drawing = b""  # the bytes that draw the current rows

    def around(self, lines: bytes) -> bytes:
        """Return what scrolls `lines` in above the rows."""
        return self._erasing() + lines + self._drawing

    def show(self, rows: list[bytes]) -> None:
        """Replace the drawn rows by these. They take at most half of the terminal's height."""
        most = 12
        with contextlib.suppress(OSError):
            most = max((os.get_terminal_size(self._stream.fd).lines or 24) // 2, 2)
        if len(rows) > most:
            rows = [*rows[: most - 1], b"... and %d more" % (len(rows) - most + 1)]
        if rows != self._rows:
            erasing, self._rows = self._erasing(), rows
            # With wrapping off, each row takes one line whatever its width.
            body = b"\n".join(ansi.one_row(row[:2000]) + b"\x1b[0m" for row in rows)
            self._drawing = b"\x1b[?7l" + body + b"\x1b[?7h" if rows else b""
            self._stream.write(erasing + self._drawing)

    def _erasing(self) -> bytes:
        """Return the bytes that move the cursor to the first drawn row, and erase from there down."""
        if not self._rows:
            return b""
        return b"\r" + (b"\x1b[%dA" % (len(self._rows) - 1) if self._rows[1:] else b"") + b"\x1b[J"
