"""All that an agent says to its controller."""

from typing import Dict, List, Optional, Sequence, Union, cast

from . import messages
from .evidence import Evidence, GroupMemory, RankStack
from .facts import Facts, Health
from .progress import Profile, Reach, Reading
from .records import Record
from .trials import Trials


class Trouble(Record):
    """Something on the node that the user can put right."""

    cause: str
    fix: str


class Route(Record):
    """An address that answered, and the two ends of that connection."""

    address: str
    own: str
    remote: str


class Hello(Record):
    agent_id: str


class Beat(Record):
    clock: float
    paused: bool
    quiet: float  # for how long its ranks have printed nothing
    memory: Optional[GroupMemory] = None


class Pulse(Record):
    """How its ranks' training goes. It comes with each beat, from their first progress on. Times are in seconds."""

    since_first: float
    idle: float
    usual_gap: float  # from one progress to the next
    steps: int = 0  # of the rank that has most
    stepping: float = 0  # from the first of those to the last
    # Now and then:
    typical: Optional[Profile] = None
    busiest: Optional[Profile] = None


class Reached(Record):
    """At an attempt's end: those of its ranks that have shown progress."""

    ranks: List[Reach]


class HasTorch(Record):
    """Its ranks are loading torch, so their first progress may take a while."""


class Matched(Record):
    """A rank has printed a line that --fail-on matches."""

    rank: int
    line: str


class Readings(Record):
    number: int
    ranks: List[Reading]


class Paused(Record):
    pass


class Ready(Record):
    facts: Optional[Facts]
    trouble: List[Trouble]


class Examined(Record):
    health: Optional[Health]  # None: the look took too long


class Listening(Record):
    port: int
    addresses: List[str]
    nonce: str
    error: str = ""


class Probed(Record):
    reached: List[Route]
    error: str


class ProbedAll(Record):
    errors: List[str]  # for each host: why it cannot be reached, or nothing


class PortClosed(Record):
    pass


class Tried(Record):
    trials: Trials


class NonceLeft(Record):
    pass


class NonceFound(Record):
    first: int  # the lowest index that it can see, or -1


class FileFound(Record):
    exists: Optional[bool]  # None: its file system did not answer


class SavesFound(Record):
    may_have_saved: bool


class Prepared(Record):
    token: str
    skipped: bool
    trouble: Optional[Trouble] = None


class Waiting(Record):
    """For another job's preprocessing."""

    what: str  # or "", once it is this host's turn


class Raised(Record):
    rank: int
    evidence: Evidence


class Exited(Record):
    rank: int
    returncode: int
    stopped: bool  # it was signalled before it had failed
    cut_short: bool  # it was killed when its grace ran out
    evidence: Optional[Evidence]
    writing: Sequence[str] = ()  # the files that it had open for writing when it was signalled
    cut_files: Sequence[str] = ()  # those of them that look like a checkpoint, if it had no chance to finish them
    may_have_saved: bool = False  # it has written megabytes more than its logs hold


class Stacks(Record):
    number: int
    ranks: List[RankStack]


class Idle(Record):
    """The answer to a stop."""

    survivors: List[int]
    cut_files: Sequence[str] = ()  # what other processes than ranks were writing when they had to be ended


class AtWork(Record):
    """It comes twice a second while processes that should exit are waited for because they work."""

    waited: float
    ranks: List[int]
    leftovers: str  # the names of what its ranks have left running, once those are gone
    file: str  # one that grows, where that is known
    is_saving: bool  # else they only compute
    is_mid_file: bool  # their signal is held back, since it would kill them


class Handling(Record):
    rank: int
    would_survive: bool


class Handlers(Record):
    number: int
    ranks: List[Handling]


class Note(Record):
    text: str
    warning: bool


class WantsInput(Record):
    """The debugged rank can take the next piece of stdin."""


class Signalled(Record):
    number: int


class Unable(Record):
    """It cannot start its ranks."""

    trouble: Trouble


class Fault(Record):
    """An exception in our own code."""

    traceback: str


class Leaving(Record):
    """It is ending its processes by itself. `Idle` follows, if the link lasts."""

    reason: str


class Wanted(Record):
    """The files that --sync has to send, by their places in the manifest."""

    files: List[int]


class Received(Record):
    """It has taken one more piece of them."""


class Synced(Record):
    files: int = 0
    size: int = 0
    removed: int = 0
    set_aside: Sequence[str] = ()  # the first few
    set_aside_count: int = 0
    set_aside_in: str = ""
    shared: bool = False  # its working folder is the source itself


class CodeListed(Record):
    checksums: Dict[str, int]


class Rejoined(Record):
    error: str = ""
    warnings: Sequence[str] = ()  # those of a start, while the user is still there to see them


AboutCode = Union[Wanted, Received, Synced, CodeListed]
Answer = Union[
    Ready,
    Examined,
    Listening,
    Probed,
    ProbedAll,
    PortClosed,
    Tried,
    NonceLeft,
    NonceFound,
    FileFound,
    SavesFound,
    Prepared,
    Stacks,
    Idle,
]
News = Union[
    Hello,
    Beat,
    Pulse,
    Reached,
    HasTorch,
    Matched,
    Readings,
    Handlers,
    AtWork,
    Paused,
    Waiting,
    Raised,
    Exited,
    Note,
    WantsInput,
    Signalled,
    Unable,
    Fault,
    Leaving,
    Rejoined,
]
Message = Union[Answer, News, AboutCode]


def decode(body: bytes) -> Message:
    return cast(Message, messages.decode(body, Message))
