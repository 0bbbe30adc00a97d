"""Cutting a rank's output into plain lines, in which the agent looks for the patterns of --progress and --fail-on."""

from __future__ import annotations

import re

_MAX_LINE_BYTES = 4096  # the pattern is the user's, and runs on the loop that sends the heartbeats
_COLOURS = r"\x1b\[[0-9;?]*[A-Za-z]"
_BREAKS = rb"[\r\n]"


class LineSplitter:
    """Splits one stream into lines, without their colours. Each frame of a progress bar counts as a line."""

    def __init__(self) -> None:
        self._rest = self._settled = b""
        self._in_a_bar = self._is_fresh = False

    def feed(self, data: bytes) -> list[str]:
        """Take the next piece, and return the lines that it completes."""
        *lines, rest = re.split(_BREAKS, self._rest + data)
        if lines:
            self._in_a_bar = data.rfind(b"\r") > data.rfind(b"\n")
            lines[0], self._settled = b"" if lines[0] == self._settled else lines[0], b""
        self._rest, self._is_fresh = rest[:_MAX_LINE_BYTES], True
        return _as_text(lines)

    def settle(self) -> list[str]:
        """Return a bar's last frame, once it has stood since the call before: nothing ends it if the job hangs."""
        was_fresh, self._is_fresh = self._is_fresh, False
        if was_fresh or not self._in_a_bar or self._rest == self._settled:
            return []
        self._settled = self._rest
        return _as_text([self._rest])


def _as_text(lines: list[bytes]) -> list[str]:
    return [re.sub(_COLOURS, "", line[:_MAX_LINE_BYTES].decode(errors="replace")) for line in lines if line]
