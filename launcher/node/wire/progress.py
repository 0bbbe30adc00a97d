"""Records of how the training goes, for `launch top` and for the warnings of stalls and slow ranks.

The watcher, a thread in each torch rank, glances at what the main thread is doing, and sends its agent a `Sample` of
those glances. The agent sums samples up for the controller. A `Trace` holds a rank's latest collectives, from torch's
flight recorder.
"""

from typing import Dict, List, Literal, Optional

from .records import Record


class Sample(Record):
    """What a rank's watcher saw in the last half second. Times are on the node's monotonic clock."""

    moved: bool  # an optimizer stepped, or a collective began
    steps: int
    first_step_at: float
    last_step_at: float
    glances: int
    busy_at: Dict[str, int]  # by line, the glances that found it at work of its own
    sees_waiting: bool  # else it counts as busy only where it is surely off the GPU
    has_peers: bool
    at: str
    is_alone: bool = False  # it trains, and has never made a process group
    resumed_at: Optional[int] = None  # the steps that its optimizer had behind it at the start, where that tells
    collectives: int = 0  # counted until it steps
    is_last: bool = False


class RankProgress(Record):
    """How far a rank has got in an attempt."""

    rank: int
    count: int
    unit: Literal["step", "collective", "progress line"]
    doubt: int = 0  # it may have made so many more since its last sample
    resumed_at: Optional[int] = None


class Profile(Record):
    """How much of its recent time a rank has spent on work of its own, and not waiting for others."""

    ranks: List[int]  # the first is the one that this is of, and the others are like it
    glances: int
    busy: List[float]  # the share of glances that found it busy, in each quarter of that time
    busy_at: Dict[str, float]  # the lines with the largest shares


class Reading(Record):
    """One row of `launch top`. What is not known is None."""

    rank: int
    steps: Optional[int]
    steps_per_second: Optional[float]
    waiting: Optional[float]  # its share of the time
    memory: Optional[int]  # bytes
    gpu_use: Optional[float]  # a share, too
    gpu_memory: Optional[int]
    at: Optional[str]


class Call(Record):
    """One collective, as the flight recorder has it."""

    group: str
    number: int
    operation: str
    size: int  # elements
    dtype: str
    complete: bool  # or it has failed
    at: str


class Group(Record):
    """One process group, as one rank knows it."""

    name: str  # torch's, then its lowest rank and its backend, with slashes between
    label: str  # what the script called it
    members: List[int]  # none, where they are not known or very many
    reached: int  # the number of this rank's last collective in it


class Trace(Record):
    """A rank's process groups and its latest collectives.

    It travels as a string of JSON: most ranks have the same one, and it is then parsed once.
    """

    groups: List[Group]
    calls: List[Call]
