"""Records for the deep check, which tests the hardware under load before a job starts.

A trial is one such test: matrix products on each device, or an all-reduce between hosts. The controller orders it, the
agent starts a runner process for it (`node/trials/`), and the results travel back the same way.
"""

from typing import List, Optional

from .records import Record, Word

LONGEST = 120.0  # seconds for a whole trial, with the start of CUDA and NCCL


class AllReducePart(Record):
    """One host's part in an all-reduce: with a rank for each GPU, or with one on the CPU."""

    address: Word
    port: int
    first_rank: int
    world: int
    on_gpus: bool
    own_addr: Word


class Request(Record):
    """The trial that an agent asks its runner process to make."""

    meeting: Optional[AllReducePart]  # this host's part in an all-reduce, or None for matrix products
    interface: str = ""  # the network interface that gloo has to be told to use, if any


class Trial(Record):
    """What one process measured on one device."""

    rate: float = 0  # operations a second for matrix products, and bus bandwidth in bytes a second for an all-reduce
    used: str = ""  # the device's model, or NCCL's network
    on_a_gpu: bool = False
    error: str = ""
    is_wrong: bool = False  # the error is a wrong result, which no later try can make up for


class Trials(Record):
    """The results of one trial on one host."""

    each: List[Trial]  # by device
    obstacle: str = ""  # why the trial could not be run. That is no sign of bad hardware
