"""The requests and answers of an errand: a short login to a host, for a command such as `launch logs`.

`node/errands/` serves them. They can read files and start code, so they travel only over SSH or srun, never through a
port. A run is "led" on the machine where its controller runs, and a detached job's controller is its lead.
"""

from typing import Dict, List, Literal, Optional, Union

from .records import Record, Word


class AskJob(Record):
    """Pass a request to a running job's control socket. The answer is `JobSaid`."""

    run_id: Word
    request: str  # a message for its control socket
    timeout: float


class JobSaid(Record):
    answer: str  # a line of JSON, or nothing if the job ended first
    found: bool  # the job's socket took the connection
    timed_out: bool = False


class Look(Record):
    """Say whether a run is alive, and send its report if it has one. The answer is `Seen`."""

    run_id: Word


class Seen(Record):
    alive: bool
    report: Optional[str]
    has_a_record: bool  # the run's record.json exists, so the run is known on that machine


class ListLog(Record):
    """List the files of a run's log. The answer is `LogFiles`."""

    run_id: Word


class LogFiles(Record):
    sizes: Dict[str, int]  # by name
    was_pruned: bool  # the log was removed to make room


class ReadLog(Record):
    """Send a piece of one file of a run's log. The answer is `LogPiece`."""

    run_id: Word
    name: Word
    offset: int


class LogPiece(Record):
    data: str  # as Base64


class FindWriters(Record):
    """List the files below a path that this host is writing. The answer is `Writers`."""

    path: str


class Writers(Record):
    files: Dict[str, List[int]]  # the size and time of each file that is open for writing, by its relative path


class Pack(Record):
    """Send a file or a folder: an `Entry` for each thing in it, each file's bytes behind that, and then `Packed`."""

    path: str
    have: Dict[str, List[int]]  # the size and time of each file that the caller has already, by its relative path
    written_elsewhere: Dict[str, List[int]]  # what other hosts have said in `Writers`


class Entry(Record):
    """One file, folder or link of the answer to `Pack`."""

    path: str  # "" for the top
    kind: Literal["file", "folder", "link"]
    mode: int
    modified: int  # in nanoseconds
    target: str = ""  # of a link


class Packed(Record):
    """The end of the answer to `Pack`, with what could not be sent."""

    found: bool
    unchanged: int  # how many files were skipped because the caller has them
    unreadable: List[str]
    unsettled: List[str]  # files that were not sent, since they were being written
    growing: List[str]  # logs that were sent as far as they had got


class StartLead(Record):
    """Store launch's own code, and become a detached job's lead."""

    python: str
    digest: Word  # of the code. It names the folder in which the code is stored
    code: Dict[str, str]  # each file's text, by its path


class Refusal(Record):
    """The answer to a request that has failed."""

    reason: str


Question = Union[AskJob, Look, ListLog, ReadLog]
Answer = Union[JobSaid, Seen, LogFiles, LogPiece]
Request = Union[Question, FindWriters, Pack, StartLead]
