"""Records of how the training goes, for `launch top`, the report, and the findings of stalls and of lost time.

The watcher, a thread in each torch rank, glances at what the main thread is doing, and sends its agent a `Sample` of
those glances. The agent sums samples up for the controller. A `Trace` holds a rank's latest collectives, from torch's
flight recorder.
"""

from typing import Dict, List, Literal, Optional, Sequence

from .observations import Observations
from .records import Record


class Fetching(Record):
    """A rank's fetches from DataLoaders since its last sample."""

    seconds: float
    cpu_seconds: float
    timed_seconds: float  # those of the fetches for which it is known how long the GPU was idle
    idle_seconds: float  # that time
    passes: float  # how many were the first of a pass, for which any workers had to start
    workers: int  # of the loader with the longest fetch
    at: str  # the line that makes that loader


class Saves(Record):
    """A rank's checkpoints so far."""

    count: int
    seconds: float
    own_seconds: float  # without those in which it waited for other ranks
    seconds_between: float  # from the start of one to the start of the next, on average
    steps_between: float
    at: str  # the line with most of their time
    is_a_guess: bool = False  # most of that time is in lines which only follow a call of torch.save


class Sample(Record):
    """What a rank's watcher saw in the last half second. Times are on the node's monotonic clock."""

    moved: bool  # an optimizer stepped, or a collective began
    steps: int
    first_step_at: float
    last_step_at: float
    glances: int
    busy_at: Dict[str, int]  # by line of code, how many glances found the rank working, and not waiting for others
    # Whether waiting can be told from working. If not, the rank counts as busy only where it is surely off the GPU.
    sees_waiting: bool
    has_peers: bool  # the rank is in a process group with others
    at: str  # the line of code at the latest glance
    resumed_at: Optional[int] = None  # the optimizer's step count at the start, if that shows a resumed run
    collectives: int = 0  # counted only until the first optimizer step
    is_last: bool = False  # the rank is ending, and sends no further sample
    on_a_gpu: bool = False
    waits_for_its_gpu: int = 0  # how many glances found it doing so
    has_open_calls: Optional[bool] = None  # only while it makes no progress: whether NCCL has work of its unfinished
    # Only before its first progress, and as of the latest glance: "meeting" while it is making a process group, and
    # "connecting" once all ranks have met and NCCL builds the group's communicator.
    joining: Literal["", "meeting", "connecting"] = ""
    first_epoch: Optional[float] = None  # the share of it that is done, while it lasts and if its length is known
    observations: Optional[Observations] = None
    # Only from its first progress on: the seconds by phase and line, and by stack. A stack begins with its phase.
    spent: Optional[Dict[str, Dict[str, float]]] = None
    stacks: Optional[Dict[str, float]] = None
    set_up_since: float = 0  # when its script began, plus the seconds that its imports have taken
    fetching: Optional[Fetching] = None
    saves: Optional[Saves] = None  # None while one is under way
    framework: str = ""
    gpu_peak: int = 0  # the most bytes that torch has reserved on its GPU
    gpu_total: int = 0


class RankProgress(Record):
    """How far a rank has got in an attempt."""

    rank: int
    count: int
    unit: Literal["step", "collective", "progress line"]
    doubt: int = 0  # by how much `count` may be too low, since the rank worked on after its last sample
    resumed_at: Optional[int] = None  # as in `Sample`


class Profile(Record):
    """How much of its recent time a rank has spent on work of its own, and not waiting for others."""

    ranks: List[int]  # the figures are those of the first rank, and the others are about as busy
    glances: int
    busy: List[float]  # the share of glances that found it busy, in each quarter of that time
    busy_at: Dict[str, float]  # the lines with the largest shares
    waits_for_its_gpu: Optional[float] = None  # the share of glances that found it doing so. None without a GPU
    phase_at: Optional[Dict[str, str]] = None  # the phase of each of those lines
    workers_busy: float = 0  # the share of their time in which its DataLoader's workers make batches
    worker_at: Optional[str] = None  # the line that takes most of that


class Loading(Record):
    """How one rank's batches are made."""

    at: str  # the line at which it waits most for them
    framework: str
    is_measured: bool  # False where the GPU may hide that wait
    cpu_share: Optional[float]  # how much of the time that it takes to make a batch is spent on a CPU
    workers: Optional[int] = None  # None if no DataLoader is seen
    loader_at: Optional[str] = None
    working: int = 0  # how many of the workers make batches
    worker_at: Optional[str] = None  # the line that takes most of their time
    pass_seconds: Optional[float] = None  # the length of an epoch, if workers have lately started again and again


class Hunger(Record):
    """How a host's ranks have lately waited for data. All shares are of the time."""

    ranks: List[int]
    waits: List[float]  # for each rank, the share in which it waited
    workers_busy: List[float]  # for each rank, as in `Profile`
    longest_waits: List[float]  # in each quarter of that time, the largest share of any rank
    seconds: float  # how long that time is
    loading: Loading  # of the rank that waits most
    cores: float  # that the job may use there
    free_cores: float


class Saving(Record):
    """The checkpoints of the rank that spends most time on them, of a host's."""

    saves: Saves
    writers: List[int]  # the host's ranks that spend about as much, not counting their waits for others
    framework: str


class Split(Record):
    """A rank's training time, in seconds by phase. It lacks "communication" where that counts as "compute"."""

    seconds: Dict[str, float]
    unsure: List[str]  # the phases whose time the GPU may hide


class RankTally(Record):
    """What one rank has used in an attempt so far. Sizes are in bytes, and 0 where they are not known."""

    rank: int
    split: Optional[Split]
    peak: int  # of its memory, with its workers'
    gpu_peak: int
    gpu_total: int


class Reading(Record):
    """One row of `launch top`. What is not known is None."""

    rank: int
    steps: Optional[int]
    steps_per_second: Optional[float]
    waiting: Optional[float]  # the share of its time that the rank waits for others
    memory: Optional[int]  # bytes, with the processes that it has started
    gpu_use: Optional[float]  # utilization, from 0 to 1
    gpu_memory: Optional[int]
    at: Optional[str]  # the line of code that it is at
    split: Optional[Split]  # of its recent time


class Call(Record):
    """One collective, as the flight recorder has it."""

    group: str
    number: int
    operation: str
    size: int  # elements
    dtype: str
    complete: bool  # it has ended, by success or by failure
    at: str  # the line of code that called it
    has_left_the_gpu: bool = False  # it has, even if NCCL's watchdog has not noticed. An abort ends a call too


class Group(Record):
    """One process group, as one rank knows it."""

    name: str  # torch's, then its lowest rank and its backend, with slashes between
    label: str  # what the script called it
    members: List[int]  # empty if they are not known, or are very many
    reached: int  # the number of this rank's last collective in it, or -1 if a dump does not tell
    # The rest is known only under NCCL, where a call is *open* from when the CPU enqueues it until the GPU has done it.
    is_open: Optional[bool] = None  # a collective, a send or a receive is open
    completed: int = -1  # the number of its last complete collective, where that is known
    # These are known only from the recorder's entries:
    peers: Sequence[int] = ()  # the ranks with which a send or a receive is open
    holds_the_oldest: bool = False  # the rank's oldest open call is in this group
    oldest_peers: Optional[List[int]] = None  # if that call is no collective, the ranks at its other end


class Trace(Record):
    """A rank's process groups and its latest collectives.

    It travels as a string of JSON: most ranks have the same one, and it is then parsed once.
    """

    groups: List[Group]
    calls: List[Call]
    on_a_gpu: bool = False
    gpu_is_before_its_calls: bool = False  # it has started none of those that are open
    # Only once the attempt has failed:
    is_moving: bool = False  # its calls went on while it was looked at
    gpu_answers: Optional[bool] = None
    gpu_error: str = ""
