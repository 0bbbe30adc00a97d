"""Reading a node's InfiniBand ports from sysfs, and the limit on the memory that they may pin. It runs in the agent.

RoCE and EFA devices are listed in the same folder. The controller compares the hosts' ports.
"""

from __future__ import annotations

import glob
import os
import re
import resource

from ..system.procs import read_text
from ..wire.facts import Port

FOLDER = "/sys/class/infiniband"
_CAP_IPC_LOCK = 14  # its bit, by capabilities(7)


def is_present() -> bool:
    return os.path.isdir(FOLDER) and bool(os.listdir(FOLDER))


def active_ports(env: dict[str, str]) -> dict[str, Port]:
    """Return the ports that are up, by DEVICE:PORT. sysfs writes `4: ACTIVE`, and `400 Gb/sec (4X NDR)`."""
    found = {}
    for path in sorted(glob.glob(FOLDER + "/*/ports/*")):
        if "ACTIVE" in read_text(path + "/state"):
            device, _, number = path.split("/")[-3:]
            rate = re.match(r"\d+(\.\d+)?", read_text(path + "/rate"))
            found[f"{device}:{number}"] = Port(
                rate=float(rate[0]) if rate else 0,
                is_ethernet=read_text(path + "/link_layer").strip() == "Ethernet",
                is_used=_nccl_uses(device, number, env),
            )
    return found


def _nccl_uses(device: str, number: str, env: dict[str, str]) -> bool:
    """Tell whether NCCL's variables let it use a port.

    NCCL_IB_HCA lists DEVICE[:PORT]. A leading ^ excludes those, and a = after it asks for whole names in place of
    prefixes: see ncclIbInit in NCCL's source.
    """
    setting = env.get("NCCL_IB_HCA", "")
    excludes, is_exact = setting.startswith("^"), setting.lstrip("^").startswith("=")
    entries = [entry.split(":") for entry in setting.lstrip("^=").split(",") if entry]
    is_listed = not entries or any(
        (device == name if is_exact else device.startswith(name)) and rest[:1] in ([], [""], [number])
        for name, *rest in entries
    )
    return is_listed != excludes and env.get("NCCL_IB_DISABLE", "0") in ("", "0")


def locked_memory_limit() -> int | None:
    """Return how many bytes a rank may pin, or None for no limit.

    CAP_IPC_LOCK lifts the limit, but only outside of user namespaces: see ib_umem_get in the kernel's source.
    """
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    capabilities = re.search(r"CapEff:\s*(\w+)", read_text("/proc/self/status"))
    is_outermost = read_text("/proc/self/uid_map").split() in ([], ["0", "0", "4294967295"])
    is_exempt = is_outermost and capabilities and int(capabilities[1], 16) >> _CAP_IPC_LOCK & 1
    return None if limit < 0 or is_exempt else limit
