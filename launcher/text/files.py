"""Text files as people save them: any line ending, a byte-order mark, UTF-16, Windows's code page."""

from __future__ import annotations

import re

from ..errors import LaunchError

SIZE_LIMIT = 16 << 20
# The first that is plausible counts: left to choose, charset-normalizer takes some valid UTF-8 for cp1252.
_PREFERRED = ["utf_32", "utf_16", "utf_8", "cp1252", "latin_1"]
_WITHOUT_A_MARK = ["utf_16_le", "utf_16_be"]
_IMPLAUSIBLE = 2.5  # UTF-16 that is read byte by byte scores about 4, and the oddest real text under 2


def _encoding_of(data: bytes) -> str:
    import charset_normalizer  # a job without a hostfile should not wait for it

    sample = data.replace(b"\x1b", b" ")  # colours would give every encoding the same score
    matches = charset_normalizer.from_bytes(
        sample, cp_isolation=_PREFERRED + _WITHOUT_A_MARK, threshold=_IMPLAUSIBLE, preemptive_behaviour=False
    )
    plausible = [name for match in matches for name in match.could_be_from_charset]
    return next((name for name in _PREFERRED + plausible if name in plausible), "utf_8")


def read_lines(path: str, what: str) -> list[str]:
    try:
        with open(path, "rb") as file:
            data = file.read(SIZE_LIMIT + 1)
    except OSError as error:
        raise LaunchError(f"cannot read the {what} {path}: {error.strerror}. Check the path.") from None
    if len(data) > SIZE_LIMIT:
        raise LaunchError(f"the {what} {path} is larger than {SIZE_LIMIT >> 20} MiB. Is it the right file?")
    text = data.decode(_encoding_of(data), errors="replace")
    # Joining files with cat leaves byte-order marks in the middle.
    return re.split(r"\r*\n|\r", re.sub("\ufeff|^ï»¿", "", text).rstrip("\x1a"))
