"""Turning the bytes of a user's file into text: hostfiles, environment files, config files and saved logs.

A file is UTF-8, unless a byte-order mark says that it is UTF-16, as PowerShell writes it. That is the rule of the
webencodings library. Nothing is guessed from the content, because a wrong guess would change a value in silence.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from ..errors import LaunchError

SIZE_LIMIT = 16 << 20
# A byte that "surrogateescape" could not decode, or a NUL, of which UTF-16 without a mark and UTF-32 are full.
_NOT_TEXT = re.compile(r"[\0\udc80-\udcff]")
_COMMENT_START = re.compile(r"(^|\s)(#|//|/\*)")


def decode(pieces: Iterable[bytes], errors: str) -> Iterator[str]:
    """Decode a file that is read in pieces of any size. `errors` is an error handler, as for `bytes.decode`."""
    # Imported here, since the controller of a detached job loads this module with the standard library alone.
    import webencodings  # type: ignore[import-untyped]

    text: Iterator[str] = webencodings.iter_decode(pieces, "utf-8", errors)[0]
    return text


def read_lines(path: str, what: str) -> list[str]:
    """Read a file of settings as lines, whatever their endings. `what` names the file in errors, as "hostfile" does.

    A comment may be in any code page. Anywhere else, bytes that are not text are refused.
    """
    try:
        with open(path, "rb") as file:
            data = file.read(SIZE_LIMIT + 1)
    except OSError as error:
        raise LaunchError(f"cannot read the {what} {path}: {error.strerror}. Check the path.") from None
    if len(data) > SIZE_LIMIT:
        raise LaunchError(f"the {what} {path} is larger than {SIZE_LIMIT >> 20} MiB. Is it the right file?")
    try:
        text = "".join(decode([data], "surrogateescape"))
    except UnicodeDecodeError:
        raise LaunchError(f"the {what} {path} is damaged UTF-16. Save it as UTF-8.") from None
    # Joining files with cat leaves byte-order marks in the middle, and DOS ends a file with Ctrl-Z.
    lines = re.split(r"\r*\n|\r", text.replace("\ufeff", "").rstrip("\x1a"))
    for index, line in enumerate(lines):
        if stray := _NOT_TEXT.search(line):
            if not _COMMENT_START.search(line, 0, stray.start()):
                raise LaunchError(f"the {what} {path} is not UTF-8 text, in line {index + 1}. Save it as UTF-8.")
            # The bytes are in a comment. Remove it, since YAML refuses such bytes even there. If the # was really
            # inside quotes, the closing quote goes too, and the parser reports that.
            lines[index] = re.sub(r"(^|\s)#.*", "", line)
    return lines
