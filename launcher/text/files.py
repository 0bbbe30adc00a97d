"""Text files as people save them: any line ending, a byte-order mark, UTF-16."""

from __future__ import annotations

import codecs
import re

from ..errors import LaunchError

SIZE_LIMIT = 16 << 20


def encoding_of(start: bytes) -> str:
    """Tell the encoding from a file's first bytes."""
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    even, odd = start[:400:2].count(0), start[1:400:2].count(0)
    if abs(even - odd) > len(start[:400]) / 4:
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8-sig"


def read_lines(path: str, what: str) -> list[str]:
    try:
        with open(path, "rb") as file:
            data = file.read(SIZE_LIMIT + 1)
    except OSError as error:
        raise LaunchError(f"cannot read the {what} {path}: {error.strerror}. Check the path.") from None
    if len(data) > SIZE_LIMIT:
        raise LaunchError(f"the {what} {path} is larger than {SIZE_LIMIT >> 20} MiB. Is it the right file?")
    try:
        text = data.decode(encoding_of(data))
    except UnicodeError:
        text = data.removeprefix(codecs.BOM_UTF8).decode("cp1252", errors="replace")
    # Joining files with cat leaves byte-order marks in the middle.
    return re.split(r"\r*\n|\r", text.replace("\ufeff", "").rstrip("\x1a"))
