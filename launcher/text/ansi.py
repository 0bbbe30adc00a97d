"""Removing terminal escapes and control characters from text that ranks or hosts have written.

The launcher does that before it parses such text, or quotes it in its own messages.
"""

from __future__ import annotations

import re

_SEQUENCE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")  # such as ESC[31m for red, or ESC[2K to erase the line
# Control characters other than tab and newline, and Unicode's marks that change the direction of text.
_CONTROL = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]"


def strip(text: str) -> str:
    return _SEQUENCE.sub("", text) if "\x1b" in text else text


def printable(text: str) -> str:
    """Remove all that could move the cursor or reverse the text's direction."""
    return text if text.isprintable() else re.sub(_CONTROL, "", strip(text))


def one_row(data: bytes) -> bytes:
    """Make bytes fit to draw as one row: keep their colours, and drop other escapes and control characters."""
    text = _SEQUENCE.sub(lambda found: found[0] if found[0].endswith("m") else "", data.decode("latin-1"))
    return re.sub(r"[\x00-\x1a]", "", text).encode("latin-1")
