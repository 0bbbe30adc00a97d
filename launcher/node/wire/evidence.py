"""What an agent sees of a process that fails or hangs."""

from typing import Literal, Optional, Sequence

from .records import Record

FileState = Literal["shrank", "stale", "replaced", "rewritten", "no-space"]


class ShmReading(Record):
    size: int
    free: int
    # While the crashing process was held, with or without a file of /dev/shm mapped; or by samples.
    when: Literal["crash", "unmapped", "exit", "before"]


class MappedFile(Record):
    """One that may explain a SIGBUS."""

    path: str
    state: FileState
    mapped: int
    size: int


class OomKills(Record):
    counter: Literal["cgroup", "kernel", ""]  # the one that shows a kill, if any does
    limit: int  # the cgroup's, or 0


class Evidence(Record):
    """For a log there is none, and the defaults say so."""

    exception: str = ""  # the traceback of what it raised
    exit_traceback: str = ""  # that of its sys.exit()
    crash: str = ""  # faulthandler's dump
    record: str = ""  # the file of torch's @record
    stderr: str = ""  # the ends of both streams
    stdout: str = ""
    lines_after: int = 0  # on stdout, since its last word on stderr
    shimmed: bool = False
    torch: str = ""  # its version
    shm: Optional[ShmReading] = None
    files: Sequence[MappedFile] = ()
    oom: Optional[OomKills] = None  # None: the node has no counter
    peak: int = 0  # bytes of memory


class RankStack(Record):
    rank: int
    state: str  # the letter in /proc/PID/stat
    text: str  # as faulthandler writes it
    note: str = ""  # why there is no text
