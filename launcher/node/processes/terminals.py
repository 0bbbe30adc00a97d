"""Pseudo-terminals in place of pipes, so that a rank prints its colours and progress bars as it would for the user.

The agent opens one for each stream of a rank that is to be a terminal. None becomes a process's controlling terminal,
so none sends it signals.
"""

from __future__ import annotations

import fcntl
import os
import re
import struct
import termios

from ..wire.spec import Terminal

_REDRAW, _UP = b"\r\x1b[2K", b"\x1b[1A"  # "return and erase the line", and "cursor up"
# Colours ("\x1b[31m"), clocks ("0:01:23"), and all but letters and digits, which covers spinners.
_CHANGES_WITHOUT_PROGRESS = rb"\x1b\[[0-9;?]*[A-Za-z]|\d+(:\d\d)+|[^0-9A-Za-z]"


def open_pair(size: Terminal) -> tuple[int, int]:
    """Return our end and the process's end of a new terminal that leaves output unchanged, or else of a pipe."""
    try:
        ours, theirs = os.openpty()
    except OSError:
        return os.pipe()
    settings = termios.tcgetattr(theirs)
    settings[1] &= ~termios.OPOST
    termios.tcsetattr(theirs, termios.TCSANOW, settings)
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("HHHH", size.rows, size.columns, 0, 0))
    return ours, theirs


def read_all(fd: int, size: int) -> bytes:
    """Read up to `size` bytes from a terminal, where one read gives at most a page."""
    data = os.read(fd, size)
    try:
        while len(data) < size and (more := os.read(fd, size - len(data))):
            data += more
    except OSError:  # there is no more for now, or the next read will tell of the end
        pass
    return data


class Redraws:
    """Tells new output from a progress bar that is only drawn again.

    On a terminal, Rich redraws a bar from a thread, even in a job that hangs, so that is no sign of life. The escapes
    are those of `position_cursor` in rich/live_render.py.
    """

    def __init__(self) -> None:
        self._frame = b""  # the bar as last drawn, less what changes without progress

    def has_news(self, data: bytes) -> bool:
        """Tell whether this output is more than a redraw: the bar's text has changed, or lines were added."""
        if not data.startswith(_REDRAW):
            return True
        before, self._frame = self._frame, re.sub(_CHANGES_WITHOUT_PROGRESS, b"", data.rpartition(_REDRAW)[2])
        return self._frame != before or data.count(b"\n") > data.count(_UP)
