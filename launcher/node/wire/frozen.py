"""What the launcher and an agent know of a job's frozen code: the listing of its files, and what the job has written.

The listing travels compressed, in a FROZEN frame. An agent compares its node's files with it, and asks for the contents
of those that have changed. Each comes in a further FROZEN frame.
"""

import json
import zlib
from typing import Dict, List, NamedTuple

from .records import Record

# In place of a rank's number, what a FROZEN frame holds: the listing; a digest and its content; the end of an answer.
LISTING, CONTENT, END = range(3)
# A file's *doubt*: how easily a change to it may be a job's output, and not the user's edit. The last two are never
# held back: one may well be output or data, and the other is read by a shell or is native code.
SCRIPT, CODE, SETTINGS, LIKELY_SETTINGS, ANY_JSON, MAYBE_OUTPUT, UNSERVED = range(7)


class FrozenFile(NamedTuple):
    """One file as it was when the command was typed."""

    digest: str  # of its content, or "" if that is not kept
    stamp: str  # from `stamp_of`
    doubt: int
    is_tracked: bool = False  # by git


class Listing(NamedTuple):
    """A project's files by their absolute paths on the machine where the command was typed."""

    folder: str  # the working folder there, or "" if that machine lacks it
    roots: List[str]
    files: Dict[str, FrozenFile]
    others: Dict[str, List[str]]  # for each folder in which a new file would count: those names that are not in `files`
    inode: int = 0  # of `folder`, by which a host knows that it shares that


class Span(Record):
    """A time in which a job may have written files unseen: any whose doubt is at least `reach`."""

    began: float
    ended: float
    reach: int


class Writes(Record):
    """What a job has written of code and settings: the files and folders that were seen, and the unseen times."""

    paths: List[str]
    spans: List[Span]


def pack(value: object) -> bytes:
    return zlib.compress(json.dumps(value, separators=(",", ":")).encode(), 1)


def listing_from(rows: list) -> Listing:  # type: ignore[type-arg]
    """Rebuild a listing from its parsed JSON."""
    folder, roots, files, others, inode = rows
    return Listing(folder, roots, {path: FrozenFile(*row) for path, row in files.items()}, others, inode)
