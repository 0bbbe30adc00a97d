"""The format of `facts.jsonl`: all that finished preprocessing rests on. It is up to date while each fact holds.

The first line is a `Heading`, and each further one a `Fact`, as a JSON array. A path is relative if it lies in the
working folder, so that two checkouts of a project share finished work. An output's is relative to the output folder.
"""

import json
import os
from typing import Dict, Iterable, List, NamedTuple, Optional, Sequence, Tuple

from ..system.digests import file_digest
from ..system.paths import is_below
from ..system.private_dir import write_whole
from ..wire.records import Record, dumps, loads

FILE_NAME = "facts.jsonl"
VERSION = 1

# The kinds of fact.
FILE = "file"  # it has this content
ABSENT = "absent"  # nothing is there
PRESENT = "present"  # something other than a file is there, such as a folder
LINK = "link"  # it is a symbolic link with this text
LISTING = "listing"  # the folder has these names, of those that match the pattern
MODULES = "modules"  # of the modules in `names`, the folder has these
DECLARED = "declared"  # this --prepare-input stands for these files
OUTPUT = "output"  # the work has left this
# These are kept for the next run of the work, and are not checked.
MADE = "made"  # the work has made this, outside of the output folder
LEFT_OVER = "left-over"  # earlier work made this output, and the last did not touch it

CHANGED_MEANWHILE = "changed"  # the value of a fact that had ceased to hold before the work was over


class Fact(NamedTuple):
    """One thing that was so when the work was done."""

    kind: str
    path: str
    value: str = ""  # a digest of the content or the names, or a link's text. "" for a file that was not hashed
    stamp: Sequence[int] = ()  # a file's size, mtime, ctime and inode
    pattern: str = ""
    names: Sequence[str] = ()  # the modules that were sought. Or the names that the work itself put in a listing
    was_opened: bool = False  # and not only asked about
    is_own: bool = False  # the work made this file, and then read it
    by_whole_path: bool = False  # so another checkout may read this very file, and not its own
    declared_by: str = ""  # the --prepare-input that it comes from
    is_live: bool = False  # frozen code held this file back, but the command read it from the disk, as a shell does
    may_grow: bool = False  # the work has only appended to this output, as other work may


class Variables(Record):
    """The variables that the work depends on. Names and values are digested with `salt`, since they may be secrets."""

    salt: str
    read: List[str]  # the digests of the names that count, whether they were set or not
    any_may_count: bool  # so does every other variable, except those that variables.py takes for routine
    values: Dict[str, str]  # the digests of those that were set, by name
    found_by: Dict[str, List[str]]  # for PATH and its kin: the names that were looked up in it


class Caveat(Record):
    """A sign that the command has kept something that it should have made anew. caveats.py has the kinds."""

    kind: str
    paths: List[str]
    cause: str  # what had changed, in words for the user
    lasts: bool  # later jobs hear of it too


class Heading(Record):
    """What the facts are of."""

    version: int
    command: str  # a digest
    folder: str  # the working folder
    program_folder: str = ""  # where the interpreter or the program was found
    variables: Optional[Variables] = None
    looks_upwards: bool = False  # the command has named a path through "..", from the working folder
    unseen: str = ""  # why not all that the command read is known, or ""
    obstructs_tracing: bool = False  # the command does what a traced process cannot
    caveats: Sequence[Caveat] = ()


def label(path: str, folder: str) -> str:
    """Return a whole path as it is stored: relative if it is in the folder."""
    return path[len(folder) + 1 :] or "." if is_below(path, folder) else path


def fingerprint(state: str) -> str:
    """Return the digest by which a marker vouches for the facts in a folder, or "" if there are none."""
    try:
        return file_digest(os.path.join(state, FILE_NAME))
    except FileNotFoundError:
        return ""


def write(state: str, heading: Heading, facts: Iterable[Fact]) -> None:
    lines = (dumps(heading), *(json.dumps(fact, separators=(",", ":")) for fact in facts), "")
    write_whole(os.path.join(state, FILE_NAME), "\n".join(lines).encode())


def read(state: str) -> Tuple[Optional[Heading], List[Fact]]:
    """Return what a folder's file holds, or nothing if that is missing, damaged or of a later release."""
    try:
        with open(os.path.join(state, FILE_NAME), "rb") as file:
            heading = loads(Heading, file.readline())
            return (heading, [_fact_in(line) for line in file]) if heading.version == VERSION else (None, [])
    except (OSError, ValueError, TypeError):
        return None, []


def _fact_in(line: bytes) -> Fact:
    return Fact(*json.loads(line)[: len(Fact._fields)])
