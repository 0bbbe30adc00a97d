"""Records of what an agent finds when it checks its node, before any rank starts.

`node/checks/` fills them in. The controller compares the hosts' facts, and warns of a host or refuses it.
"""

from typing import Dict, List, Optional, Sequence

from .records import Record

GPU_FIX = "Check the driver with nvidia-smi, or leave the host out with --exclude."
PORT_FIX = "Check its cable and its switch (ibstat)."


class Versions(Record):
    """The versions that the ranks will use. One that is missing, or was not asked for, is ""."""

    python: str = ""
    torch: str = ""
    deepspeed: str = ""


class Shm(Record):
    """The state of /dev/shm, with sizes in bytes."""

    size: int
    free: int
    writable: bool


class Disk(Record):
    """The free bytes where the job is expected to write."""

    path: str
    free: int


class Ailment(Record):
    """One finding of the health check, such as a GPU that needs a reset."""

    cause: str
    fix: str
    is_sure: bool = True  # False if a healthy host may show the same
    port: str = ""  # the InfiniBand port that it is about


class Port(Record):
    """An InfiniBand port that is up."""

    rate: float  # Gb/s, or 0 if that is not known
    is_ethernet: bool  # it is for RoCE
    is_used: bool  # NCCL's variables, such as NCCL_IB_HCA, allow it


class Health(Record):
    """The result of one health check of a node."""

    ailments: List[Ailment]
    ports: Dict[str, Port]  # by DEVICE:PORT
    busy_gpus: Sequence[str] = ()  # as in `Facts`. Only the first check has them
    unread: str = ""  # why nvidia-smi has said nothing of the GPUs, as in "it did not answer"


class Facts(Record):
    """All that a node reports of itself. `launch check --json` prints these fields under the same names."""

    hostname: str
    machine: str  # equal for hosts that are one machine
    ranks: int
    gpus: int
    busy_gpus: List[str]  # describes each process that already uses one of the job's GPUs. The health check fills it in
    script: str  # a digest of its content
    command: str  # a digest of its arguments
    versions: Versions
    shm: Optional[Shm]
    disk: Optional[Disk]
    open_files: int  # the limit, as in `ulimit -n`
    locked_memory: Optional[int]  # None: no limit
    infiniband: bool
    lead_python: str = ""  # an interpreter that can run a detached job's controller
    gpu_fault: str = ""  # an error of nvidia-smi with which the job may still work
    gpu_doubt: str = ""  # why the node shows no GPU, though it has a driver for them
    gpus_are_counted: bool = True  # False if the job needs no count, and has not waited for one
    health: Optional[Health] = None  # of its InfiniBand ports alone
