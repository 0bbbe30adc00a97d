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

    meeting: Optional[AllReducePart]  # else matrix products
    interface: str = ""  # gloo's


class Trial(Record):
    """What one process measured on one device."""

    rate: float = 0  # of products, operations a second; of an all-reduce, its bus bandwidth in bytes a second
    used: str = ""  # the device's model, or NCCL's network
    on_a_gpu: bool = False
    error: str = ""
    is_wrong: bool = False  # the error is a wrong result, which no later try can make up for


class Trials(Record):
    """The results of one trial on one host."""

    each: List[Trial]  # by device
    obstacle: str = ""  # why they could not be made, which says nothing against the hardware
