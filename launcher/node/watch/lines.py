"""Cutting a rank's output into plain lines, in which the agent looks for the patterns of --progress and --fail-on."""

from __future__ import annotations

import re

# Lines are cut to this, so that a slow pattern of the user's cannot delay the agent's heartbeats.
_MAX_LINE_BYTES = 4096
_COLOURS = r"\x1b\[[0-9;?]*[A-Za-z]"  # a terminal's escape sequence, such as "\x1b[31m" for red
_BREAKS = rb"[\r\n]"


class LineSplitter:
    """Splits one stream into lines, without their colours. Each frame of a progress bar counts as a line."""

    def __init__(self) -> None:
        # The text after the last line break, and the unfinished text that `settle` has returned already.
        self._unfinished = self._returned_early = b""
        # After a carriage return, the unfinished text is taken to be a frame of a progress bar.
        self._last_break_was_cr = self._fed_since_last_check = False

    def feed(self, data: bytes) -> list[str]:
        """Take the next piece, and return the lines that it completes."""
        *lines, rest = re.split(_BREAKS, self._unfinished + data)
        if lines:
            self._last_break_was_cr = data.rfind(b"\r") > data.rfind(b"\n")
            # If `settle` has returned the first line already, blank it so that it does not count twice.
            lines[0], self._returned_early = b"" if lines[0] == self._returned_early else lines[0], b""
        self._unfinished, self._fed_since_last_check = rest[:_MAX_LINE_BYTES], True
        return _as_text(lines)

    def settle(self) -> list[str]:
        """Return a progress bar's unfinished frame, if no output has come since the previous call.

        A frame is normally completed by the carriage return that begins the next one. If the job hangs, no next frame
        comes, and the last one would never be searched. The caller calls this with each heartbeat, and gets each frame
        only once.
        """
        was_fed, self._fed_since_last_check = self._fed_since_last_check, False
        if was_fed or not self._last_break_was_cr or self._unfinished == self._returned_early:
            return []
        self._returned_early = self._unfinished
        return _as_text([self._unfinished])


def _as_text(lines: list[bytes]) -> list[str]:
    return [re.sub(_COLOURS, "", line[:_MAX_LINE_BYTES].decode(errors="replace")) for line in lines if line]
