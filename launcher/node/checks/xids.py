"""Reading Xids from the kernel's log. An Xid is an error code that NVIDIA's driver writes there. It runs in the agent.

Many sites let only root read the log, and then no Xid is found.
"""

from __future__ import annotations

import contextlib
import math
import re
from typing import NamedTuple

from ..system.private_dir import NodeError
from ..system.programs import capture, which

FELL_OFF, CONTEXT_SWITCH_TIMEOUT, RECOVERY_ACTION = 79, 109, 154
_NVLINK_5 = range(144, 151)  # Blackwell's. The line says whether the error was "Fatal" or "Nonfatal"
# The ones that NVIDIA's catalog puts down to the GPU, and that restarting the program does not cure.
MEANINGS = {
    48: "double bit ECC error", 62: "internal micro-controller halt", 64: "GPU memory remapping failure",
    74: "NVLink error", FELL_OFF: "GPU has fallen off the bus", 95: "uncontained memory error",
    CONTEXT_SWITCH_TIMEOUT: "context switch timeout", 119: "GSP RPC timeout", 120: "GSP error",
    140: "ECC unrecovered error", 143: "GPU initialization error", **dict.fromkeys(_NVLINK_5, "fatal NVLink error"),
    RECOVERY_ACTION: "the driver asks for a recovery action",
}  # fmt: skip
# As in "[ 812.4] NVRM: Xid (PCI:0000:3b:00): 79, ...". The groups are the seconds since boot, the bus and the code.
_LINE = r"(?m)^(?:\[ *([\d.]+)\])?.*NVRM: Xid \((?:PCI:)?([0-9a-fA-F:]+)(?:\.\d)?\): (\d+),.*"


class Xid(NamedTuple):
    """One line of the log."""

    code: int
    bus: str  # without the function, as in 0000:3b:00
    at: float  # seconds since the boot, or infinity if the log has no times
    line: str

    def is_of(self, bus: str) -> bool:
        return self.bus == bus.partition(".")[0]


def read_serious(env: dict[str, str]) -> list[Xid]:
    """Return the log's Xids that are among `MEANINGS`, the oldest first. This may block."""
    found: list[Xid] = []
    for each in re.finditer(_LINE, _kernel_log(env)):
        xid = Xid(int(each[3]), each[2].lower(), float(each[1] or math.inf), each[0])
        if xid.code == RECOVERY_ACTION and re.search(r"to 0x0\b", xid.line):  # the driver withdraws its request
            found = [earlier for earlier in found if earlier[:2] != xid[:2]]
        elif xid.code in MEANINGS and (xid.code not in _NVLINK_5 or re.search(r"\bFatal\b", xid.line)):
            found.append(xid)
    return found


def _kernel_log(env: dict[str, str]) -> str:
    with contextlib.suppress(OSError, NodeError):
        if dmesg := which("dmesg", env):
            return capture([dmesg], env, timeout=10)[1]
    return ""
