"""Finding a node's GPUs and asking about their state, in the agent and without torch.

NVIDIA's are known through nvidia-smi. AMD's are only counted, from sysfs. A device is named as CUDA_VISIBLE_DEVICES
would name it: by an index or a UUID, as a string.
"""

from __future__ import annotations

import glob
import itertools
import os
import re

from ..system.procs import read_text
from ..system.programs import capture, which

_DRIVER = "/dev/nvidiactl"
# What nvidia-smi says without a driver, as on any CPU node that has a GPU node's image.
_NO_DRIVER = r"couldn't (communicate with|find libnvidia)|Driver Not Loaded"
_LOST = r"(?i)unable to determine the device handle|gpu is lost"  # what it says of a GPU that no longer answers


class Gpus:
    """The GPUs of this node, as a process with the given environment sees them. Its methods may block.

    `visible` holds the GPUs that ranks will see. `masks` are the names of the variables that choose GPUs, such as
    CUDA_VISIBLE_DEVICES. `restricted` says whether such a variable is set, and `named` holds its entries. `fault` is an
    error message of nvidia-smi, and `doubt` is a message that says why no GPU shows on a node with NVIDIA's driver.
    """

    def __init__(self, env: dict[str, str]) -> None:
        self._env = env
        self._nvidia_smi = which("nvidia-smi", env)
        status, listing = self.ask("-L")
        # Each GPU's UUID by its index, from lines such as "GPU 0: NVIDIA H100 (UUID: GPU-5c1e...)".
        self._uuids = dict(re.findall(r"^GPU (\d+):.*?(?:\(UUID: ([^)]*)\))?\s*$", listing, re.M))
        # On ROCm, torch prefers HIP_VISIBLE_DEVICES to CUDA_VISIBLE_DEVICES, and ignores the latter altogether if
        # ROCR_VISIBLE_DEVICES is set: see _parse_visible_devices in torch/cuda/__init__.py.
        is_amd = not self._uuids and (os.path.exists("/dev/kfd") or "HIP_VISIBLE_DEVICES" in env)
        self.masks = ["HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"] if is_amd else ["CUDA_VISIBLE_DEVICES"]
        heeded = self.masks[:1] if "ROCR_VISIBLE_DEVICES" in env else self.masks
        inherited = next((env[name] for name in heeded if name in env), None)
        self.restricted = inherited is not None
        self.named = [word.strip() for word in (inherited or "").split(",") if word.strip()]
        everything = list(self._uuids) or [str(index) for index in range(_amd_count(env))]
        # Like CUDA, ignore the first entry that names no GPU, and all entries after it.
        self.visible = list(itertools.takewhile(self._exists, self.named)) if self.restricted else everything
        self.fault = self.doubt = ""
        # A variable that is empty, or begins with something like -1, asks for no GPU. Faults do not matter then.
        if not self.restricted or (self.named and re.match(r"\d|GPU-|MIG-", self.named[0])):
            self._note_faults(status, listing)

    @property
    def has_lost_one(self) -> bool:
        return bool(re.search(_LOST, self.fault))

    @property
    def lists_any(self) -> bool:
        return bool(self._uuids)

    @property
    def lacks_a_driver(self) -> bool:
        return bool(re.search(_NO_DRIVER, self.fault)) and not os.path.exists(_DRIVER)

    def _exists(self, entry: str) -> bool:
        return entry.startswith(("GPU-", "MIG-")) or entry in self._uuids or (entry.isdigit() and not self._uuids)

    def _note_faults(self, status: int, listing: str) -> None:
        """Set `fault` or `doubt` from the result of `nvidia-smi -L`."""
        complaints = [line.strip() for line in listing.splitlines() if not re.match(r"GPU \d+:|\s+MIG |\s*$", line)]
        lost = [line for line in complaints if re.search(_LOST, line)]  # these count even if the status is 0
        # A missing driver is a fault only on a node that has an NVIDIA card.
        failed = status and "No devices" not in listing and (not re.search(_NO_DRIVER, listing) or _has_a_card())
        if lost or failed:
            self.fault = f"nvidia-smi failed: {[*lost, *complaints, 'it did not answer'][0][:160]}"
        elif os.path.exists(_DRIVER) and not self.visible:
            why = (
                "nvidia-smi finds no GPU that it may use"
                if self._nvidia_smi
                else "no nvidia-smi on PATH to count its GPUs"
            )
            self.doubt = f"it has NVIDIA's driver, but {why}"

    def ask(self, *options: str) -> tuple[int, str]:
        """Run nvidia-smi, and return its status and output. Without that program, the output is empty."""
        return capture([self._nvidia_smi, *options], self._env, timeout=30) if self._nvidia_smi else (0, "")

    def _table(self, query: str) -> list[list[str]]:
        status, text = self.ask(query, "--format=csv,noheader,nounits") if self._uuids else (0, "")
        return [] if status else [[cell.strip() for cell in line.split(",")] for line in text.splitlines()]

    def is_named(self, device: str, uuid: str) -> bool:
        """Tell whether a device is the GPU with this UUID."""
        return uuid.startswith(self._uuids.get(device) or device)

    def rows(self, query: str, devices: list[str]) -> dict[str, list[str]]:
        """Run a query whose first field is the UUID, and return the other fields by device."""
        rows = [row for row in self._table(query) if len(row) == query.count(",") + 1]
        return {device: cells for device in devices for uuid, *cells in rows if self.is_named(device, uuid)}

    def holders(self, devices: list[str]) -> list[str]:
        """Describe the processes that already use these GPUs."""
        rows = [row for row in self._table("--query-compute-apps=gpu_uuid,pid,used_memory") if len(row) == 3]
        return [
            f"GPU {device} by pid {pid} ({memory} MiB)"
            for device in devices
            for uuid, pid, memory in rows
            if self.is_named(device, uuid)
        ]

    def use(self, devices: list[str]) -> dict[int, tuple[float, int]]:
        """Return each GPU's utilization, from 0 to 1, and its bytes in use, by its index in `devices`."""
        rows = self.rows("--query-gpu=uuid,utilization.gpu,memory.used", devices)
        return {
            devices.index(device): (int(percent) / 100, int(memory) << 20)
            for device, (percent, memory) in rows.items()
            if percent.isdigit() and memory.isdigit()
        }

    def numa_nodes(self, devices: list[str]) -> list[int]:
        """Return each GPU's NUMA node, or nothing where that is unknown."""
        # nvidia-smi writes a bus id as 00000000:3B:00.0, and sysfs as 0000:3b:00.0.
        buses = [bus[-12:].lower() for [bus] in self.rows("--query-gpu=uuid,pci.bus_id", devices).values()]
        return [max(int(read_text(f"/sys/bus/pci/devices/{bus}/numa_node") or 0), 0) for bus in buses]


def _has_a_card() -> bool:
    """Tell whether the node has NVIDIA's driver, or a PCI display controller with NVIDIA's vendor id."""
    return os.path.exists(_DRIVER) or any(
        read_text(device + "/vendor").strip() == "0x10de" and read_text(device + "/class").startswith("0x03")
        for device in glob.glob("/sys/bus/pci/devices/*")
    )


def _amd_count(env: dict[str, str]) -> int:
    """Count AMD's GPUs. The driver lists CPUs among its nodes too, but those have a simd_count of 0."""
    if not os.path.exists("/dev/kfd"):
        return 0
    if "ROCR_VISIBLE_DEVICES" in env:
        return len([entry for entry in env["ROCR_VISIBLE_DEVICES"].split(",") if entry])
    root = "/sys/class/kfd/kfd/topology/nodes"
    nodes = [f"{root}/{name}/properties" for name in os.listdir(root)] if os.path.isdir(root) else []
    return sum(bool(re.search(r"^simd_count [1-9]", read_text(path), re.M)) for path in nodes)
