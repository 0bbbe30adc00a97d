"""The words and the advice for a job that waits for a GPU or a link, and not for any rank's code."""

from __future__ import annotations

from . import kinds
from .holdups import Holdup
from .kinds import Kind

_STUCK_CALL = "all ranks of a call have begun it, and it does not end. Which is at fault cannot be told"
# While the job goes on, launch reads too little of NCCL's recorder to rule out a mismatch.
STUCK_CALL_SO_FAR = "all ranks of a call have begun it, so they disagree on it, or a GPU or a link is stuck"


def kind_for(holdup: Holdup, otherwise: Kind) -> Kind:
    """Return the kind for a named GPU. Its host is blamed only if the driver itself reports a fault."""
    if all(each.gpu and each.gpu.ailment for each in holdup.culprits):
        return kinds.GPU_HARDWARE
    return otherwise.variant(
        "a GPU has stopped",
        "Look in that rank's output for an error of CUDA, and on its host with nvidia-smi and dmesg | grep Xid.\n"
        "launch check --deep tries the hosts' GPUs. If the same one stops again, leave its host out with --exclude.",
    )


def stuck_call(kind: Kind) -> Kind:
    """Return that kind for a call to which all ranks have come, and which never ends."""
    return kind.variant(
        _STUCK_CALL,
        "A GPU or a link may be stuck: try them with launch check --deep, and set NCCL_DEBUG=WARN.\n"
        "Check that each recv has its send, and that the ranks agree on sizes and on each broadcast's source.\n"
        "If it may be a kernel that never ends, TORCH_NCCL_ENABLE_TIMING=1 names its rank, at some cost in speed.",
        admits_doubt=True,
    )
