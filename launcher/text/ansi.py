"""Terminal escapes in text that is not ours."""

from __future__ import annotations

import re

_SEQUENCE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_CONTROL = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]"  # but tabs and newlines stay


def strip(text: str) -> str:
    return _SEQUENCE.sub("", text) if "\x1b" in text else text


def printable(text: str) -> str:
    """Keep a rank's text from moving the cursor."""
    return text if text.isprintable() else re.sub(_CONTROL, "", strip(text))


def one_row(data: bytes) -> bytes:
    """Keep its colours, and nothing else that is not text."""
    text = _SEQUENCE.sub(lambda found: found[0] if found[0].endswith("m") else "", data.decode("latin-1"))
    return re.sub(r"[\x00-\x1a]", "", text).encode("latin-1")
