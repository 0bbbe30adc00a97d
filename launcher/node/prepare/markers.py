"""The formats of the small JSON files that launch keeps in a preprocessing folder, and reading and writing them.

They say that the work is finished, which files it has left, and who is doing it. Jobs of other releases read the same
files, so fields may be added, and never changed or removed.
"""

from typing import Dict, List, Optional, Type, TypeVar, Union

from ..system.private_dir import write_whole
from ..wire.records import Record, dumps, loads

MARKER_VERSION = 1
# The keys of `Marker.parts` that are not paths. They read like a message, but are part of the format: with another
# spelling, all finished preprocessing would count as stale.
COMMAND_KEY = "its command"
VARIABLE_KEY_PREFIX = "the variable "  # the variable's name follows
Stored = TypeVar("Stored", bound=Record)


class Marker(Record):
    """`done.json`: the work is finished."""

    version: int
    token: str  # new each time that the work is done
    fingerprint: str = ""
    owner: str = ""
    # once_per_machine adds the process that finished the work, its machine's boot id, and the seconds since that boot.
    host: Optional[str] = None
    pid: Optional[int] = None
    boot: Optional[str] = None
    at: Optional[float] = None
    # --prepare adds its `Fingerprint`.
    parts: Optional[Dict[str, str]] = None  # a digest of each thing that the work depends on
    salt: Optional[str] = None  # for the digests of variables, which may be secrets
    rewritten: Optional[List[str]] = None  # the keys of the named paths that changed while the work ran
    exported: Optional[Dict[str, str]] = None  # digests of the shell's variables that the code reads


class Outputs(Record):
    """`outputs.json`: what the work has left, by folder."""

    names: Dict[str, List[str]]
    since: Optional[float] = None  # the file server's time at the start of work that has not succeeded yet
    version: int = 1


class Claim(Record):
    """`ROLE-ID.claim`: a job is at work here, or uses the result."""

    owner: str
    host: str
    pid: int
    locks: Union[str, bool]  # the kernel and mount through which it is locked, or False if locks do not work
    # Seconds for which the file may go untouched while its host is alive. The default is long, since a script's call of
    # native code can keep the thread that touches the file from running.
    patience: float = 600

    def __str__(self) -> str:
        return f"{self.owner} (pid {self.pid} on {self.host})"


class OnceCall(Record):
    """`try.json`: a call of once_per_machine has begun, and has not succeeded."""

    id: str
    who: str
    host: str
    pid: int
    boot: str  # the machine's boot id
    at: float  # seconds since that boot, when the call began or failed
    error: Optional[str] = None


def read(kind: Type[Stored], path: str) -> Optional[Stored]:
    """Return the record in a file, or None if the file is missing or damaged."""
    try:
        with open(path, "rb") as file:
            return loads(kind, file.read())
    except (OSError, ValueError):
        return None


def write(path: str, record: Record) -> None:
    """Replace a file with a record in one step, leaving out the fields that are None."""
    write_whole(path, dumps({name: value for name, value in vars(record).items() if value is not None}).encode())
