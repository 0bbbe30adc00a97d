"""Collecting the dump of stacks that faulthandler writes when a Python rank crashes.

The agent reads it from the rank's crash pipe (crash_handshake.py), where it comes a word at a time.
"""

from __future__ import annotations

import re
import signal

START = b"Fatal Python error"
_KEPT_AT_EACH_END = 24 << 10  # a long dump keeps both ends: the crashed thread may be first, and the main one is last
_SIGNALS = {"Aborted": signal.SIGABRT, "Bus": signal.SIGBUS, "Illegal": signal.SIGILL, "Floating": signal.SIGFPE}


class Dump:
    """The crash dumps of one rank. `text` is the latest.

    There may be several, since a rank and the processes that it forks share one pipe.
    """

    def __init__(self) -> None:
        self.text = self._previous_text = ""
        self._unfinished_line = b""

    def feed(self, data: bytes) -> bytes:
        """Take the next piece, and return the lines that it completes."""
        if data.startswith(START):
            self._previous_text, self.text = self.text, ""
        text = self.text + data.decode(errors="replace")
        self.text = text if len(text) < 2 * _KEPT_AT_EACH_END else text[:_KEPT_AT_EACH_END] + text[-_KEPT_AT_EACH_END:]
        lines, newline, rest = (self._unfinished_line + data).rpartition(b"\n")
        self._unfinished_line = rest[: 32 << 10]
        return lines + newline

    def settle(self, returncode: int) -> int:
        """Return the status that the process would have had without faulthandler, and keep the matching dump.

        faulthandler can itself crash on the frames of a thread that runs on. It then writes a second heading with no
        stack, and the process dies of SIGSEGV instead of its first signal.
        """
        if returncode != -signal.SIGSEGV or "(most recent call first)" in self.text:
            return returncode
        if not (first := re.match(r"Fatal Python error: (Aborted|Bus|Illegal|Floating)", self._previous_text)):
            return returncode
        self.text = self._previous_text
        return -_SIGNALS[first[1]]
