"""The formats of the small JSON files that launch keeps in a preprocessing folder, and reading and writing them.

They say that the work is finished, and who is doing it or using it. Jobs of other releases read the same
files, so fields may be added, and never changed or removed.
"""

from typing import Dict, List, Optional, Type, TypeVar, Union

from ..system.private_dir import write_whole
from ..wire.records import Record, dumps, loads

MARKER_VERSION = 2  # format 1 did not come of watching the work, so it vouches for too little
Stored = TypeVar("Stored", bound=Record)


class Marker(Record):
    """`done.json`: the work is finished."""

    version: int
    token: str  # new each time that the work is done
    fingerprint: str = ""  # the digest of the work's `facts.jsonl`, which facts.py describes
    owner: str = ""
    # once_per_machine adds the process that finished the work, its machine's boot id, and the seconds since that boot.
    host: Optional[str] = None
    pid: Optional[int] = None
    boot: Optional[str] = None
    at: Optional[float] = None
    function: Optional[str] = None  # and its function's name, and when by the clock that process began
    began: Optional[float] = None


class FirstOutputs(Record):
    """`outputs.json`, which lies beside a marker of format 1: the names that the work has left, by folder."""

    names: Dict[str, List[str]]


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


class Decision(Record):
    """`decided.json`: a rank has found the work of once_per_machine good, so the rest of its run take it too."""

    token: str  # the marker's
    run: str  # a digest of the command line, and of what the launcher calls the run
    at: float  # by the clock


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
