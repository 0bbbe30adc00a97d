"""All that an agent takes after its spec: layout, addresses and signals, none of which can carry code."""

from typing import Dict, List, Optional, Union, cast

from . import messages
from .records import Record, Word
from .spec import Grace
from .trials import Meeting


class Beat(Record):
    until: float  # on the agent's own clock: how long its processes may live


class Pause(Record):
    """The launcher is being suspended, and will send no beats."""


class Bye(Record):
    pass


class Credit(Record):
    """That much more output may be sent."""

    count: int


class Listen(Record):
    """Hold the master port, or a free one for 0."""

    port: int
    avoid: List[int]


class Probe(Record):
    addresses: List[str]
    port: int
    nonce: Word


class ProbeAll(Record):
    hosts: List[Probe]


class ClosePort(Record):
    """Stop listening."""


class Try(Record):
    """Make one of the deep check's trials on each device."""

    meeting: Optional[Meeting]  # for an all-reduce. Else matrix products


class Examine(Record):
    """Look at the node's health again."""


class LeaveNonce(Record):
    """Leave a file in the preprocessing's folder, or the working folder, to find out which hosts share that."""

    nonce: Word
    index: int
    in_cwd: bool = False


class FindNonce(Record):
    nonce: Word
    in_cwd: bool = False


class RemoveNonce(Record):
    """From the working folder."""


class FindFile(Record):
    """Say whether this host has a file that a rank elsewhere missed."""

    path: str


class FindSaves(Record):
    """Say whether the last attempt may have left a checkpoint in the working folder."""


class ListCode(Record):
    stamps: Optional[Dict[str, str]]  # by path. None: the launching machine does not have the project


class Rejoin(Record):
    """Leave this link for one to a detached job's lead."""

    address: str
    port: int
    token: str
    certificate: str  # the lead's
    index: int
    window: int
    run_id: Word
    is_a_spare: bool


class Prepare(Record):
    run_id: Word
    accept: List[str]  # the tokens of markers that this job has already accepted


class Verify(Record):
    """Wait until the marker that another host wrote shows here."""

    token: Word


class Start(Record):
    run_id: Word
    attempt: int
    max_restarts: int
    first_rank: int
    world: int
    node_rank: int
    nodes: int
    master_addr: Word
    master_port: int
    own_addr: Word
    grace_if_lost: Grace  # what its ranks get if it loses the controller


class Signal(Record):
    number: int
    rank: Optional[int] = None  # else all
    may_kill: bool = True  # else a rank that has no handler for it is spared


class FindHandlers(Record):
    """Say which ranks would survive a signal."""

    number: int  # comes back in the answer
    signal: int


class TakeStacks(Record):
    number: int  # comes back in the answer. Up to 0, it is the state machine's
    ending: bool  # the ranks are about to be stopped
    traces: bool = False  # their latest collectives too, which takes each rank some milliseconds


class TakeReadings(Record):
    number: int  # comes back in the answer


class Stop(Record):
    grace: Grace
    signal: int
    term_if_handled: bool = False  # a rank with a SIGTERM handler gets that instead


class SavingElsewhere(Record):
    """Another host is saving, and may need this one's ranks to finish that."""

    is_mid_file: bool  # as in `AtWork`


# Credit and Rejoin come only from the process that started the agent. The rest may come through a node that follows.
Order = Union[
    Beat,
    Pause,
    Bye,
    Listen,
    Probe,
    ProbeAll,
    ClosePort,
    Try,
    Examine,
    LeaveNonce,
    FindNonce,
    RemoveNonce,
    FindFile,
    FindSaves,
    ListCode,
    Prepare,
    Verify,
    Start,
    Signal,
    FindHandlers,
    TakeStacks,
    TakeReadings,
    Stop,
    SavingElsewhere,
]
Message = Union[Order, Credit, Rejoin]


def decode(body: bytes) -> Message:
    return cast(Message, messages.decode(body, Message))
