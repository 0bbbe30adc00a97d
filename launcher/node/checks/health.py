"""The health check: what the driver and the kernel already know to be wrong with a node's GPUs and links.

The agent runs it before the job, and again whenever the controller asks. It reads nvidia-smi, the kernel's log and
sysfs, and puts no load on a GPU. Each finding is an `Ailment`. A query that nvidia-smi does not understand or does not
answer gives no finding. docs/reference/hardware.md has the sources.
"""

from __future__ import annotations

import glob
import os
import re
import time
from typing import Iterator

from ..system.procs import read_text
from ..system.programs import capture, which
from ..wire.facts import GPU_FIX, PORT_FIX, Ailment, Health
from .gpus import Gpus

_RESET_FIX = "Have it reset (nvidia-smi -r), or the host rebooted."
_HELD_FIX = "Find what holds it: fuser -v /dev/nvidia*"
# An Xid is an error code that NVIDIA's driver writes to the kernel's log. These are the ones that NVIDIA's catalog
# puts down to the GPU, and that restarting the program does not cure.
_XIDS = {
    48: "double bit ECC error", 62: "internal micro-controller halt", 64: "GPU memory remapping failure",
    74: "NVLink error", 79: "GPU has fallen off the bus", 95: "uncontained memory error", 119: "GSP RPC timeout",
    120: "GSP error", 140: "ECC unrecovered error",
}  # fmt: skip
# As in "[ 812.4] NVRM: Xid (PCI:0000:3b:00): 79, ...". The groups are the seconds since boot, the bus and the code.
_XID = r"(?m)^(?:\[ *([\d.]+)\])?.*NVRM: Xid \((?:PCI:)?([0-9a-fA-F:]+)(?:\.\d)?\): (\d+),.*"
_MOST_XID_AGE = 3600.0  # seconds. An older Xid has probably been dealt with
# The seconds to wait for dead ranks' GPU memory to be freed, how much more than before the job may then be in use,
# and how much an idle GPU may always have in use.
_FREE_MEMORY_TIMEOUT, _LEFTOVER_MIB, _IDLE_MIB = 30.0, 512, 1024
# A driver refuses a whole query if it lacks one field, so the newer fields have queries of their own.
_QUERIES = (
    "--query-gpu=uuid,pci.bus_id,retired_pages.pending,ecc.errors.uncorrected.volatile.total",
    "--query-gpu=uuid,gpu_recovery_action",
    "--query-remapped-rows=gpu_uuid,remapped_rows.pending,remapped_rows.failure",
)
_INFINIBAND = "/sys/class/infiniband"
_YES = ("Yes", "1")


class HealthCheck:
    """Looks at one node's health, again and again.

    The first look is before any rank has run, and later ones compare with it. A look may block.
    """

    def __init__(self, gpus: Gpus, devices: list[str], env: dict[str, str]) -> None:
        self._gpus, self._env = gpus, env
        self._devices = devices if gpus.lists_any else []
        self._is_first_look = True
        # The next four are by device.
        self._buses: dict[str, str] = {}  # remembered, since a GPU that has fallen off its bus cannot be asked
        self._ecc_errors: dict[str, int] = {}  # the count at the last look
        self._idle_memory: dict[str, int] = {}  # MiB in use at the first look
        self._nvlinks: dict[str, int] = {}  # active links at the first look
        self._ports_seen_up: set[str] = set()
        self._xids_seen: set[str] = set()  # whole lines of the kernel's log

    def look(self) -> Health:
        ports = _infiniband_ports()
        self._ports_seen_up.update(name for name, is_up in ports.items() if is_up)
        gone = (name for name in sorted(self._ports_seen_up) if not ports.get(name))
        ailments = [Ailment(f"InfiniBand port {name} has gone down", PORT_FIX, port=name) for name in gone]
        if self._devices:
            ailments += self._gpu_ailments()
        self._is_first_look = False
        return Health(ailments, ports)

    def _gpu_ailments(self) -> Iterator[Ailment]:
        from concurrent.futures import ThreadPoolExecutor  # here, so that it loads beside the start, and not before it

        with ThreadPoolExecutor(8) as pool:  # nvidia-smi can take a second to start
            others = [pool.submit(list, check) for check in (self._lost(), self._nvlinks_down(), self._held_memory())]
            log = pool.submit(self._kernel_log)
            states, actions, remaps = pool.map(lambda query: self._gpus.rows(query, self._devices), _QUERIES)
        for device, (bus, retiring, errors) in states.items():
            # From nvidia-smi's 00000000:3B:00.0 to the 0000:3b:00 of the kernel's log.
            self._buses[device] = bus.lower().partition(".")[0][-10:]
            if retiring in _YES:
                yield Ailment(f"GPU {device} has memory pages pending retirement", _RESET_FIX)
            if errors.isdigit() and int(errors):
                is_new = int(errors) > self._ecc_errors.get(device, 0) and not self._is_first_look
                yield Ailment(f"GPU {device} has had uncorrectable ECC errors ({errors})", _RESET_FIX, is_sure=is_new)
                self._ecc_errors[device] = int(errors)
        for device, (pending, failure) in remaps.items():
            if failure in _YES:
                yield Ailment(f"GPU {device} has had a row-remapping failure", "Have it tested, and replaced.")
            elif pending in _YES:
                yield Ailment(f"GPU {device} has a row remapping pending", _RESET_FIX)
        for device in self._devices:
            action = "".join(actions.get(device, ()))
            if re.search("Reset|Reboot|Drain", action):
                yield Ailment(f"GPU {device} needs the recovery action {action}", _RESET_FIX)
            elif any("requires reset" in cell for cell in states.get(device, ())):
                yield Ailment(f"GPU {device} requires a reset", _RESET_FIX)
        yield from self._xids(log.result(), {device for device, row in actions.items() if row == ["None"]})
        for check in others:
            yield from check.result()

    def _lost(self) -> Iterator[Ailment]:
        """Report a GPU that nvidia-smi has lost since the node was first checked."""
        if not (self._is_first_look or self._gpus.has_lost_one) and (now := Gpus(self._env)).has_lost_one:
            yield Ailment(now.fault, GPU_FIX)

    def _kernel_log(self) -> str:
        """Return what dmesg prints. That is often only an error, since many sites let only root read the log."""
        dmesg = which("dmesg", self._env)
        return capture([dmesg], self._env, timeout=10)[1] if dmesg else ""

    def _xids(self, log: str, needing_no_recovery: set[str]) -> Iterator[Ailment]:
        """Report the serious Xids that the log has for this job's GPUs, and that no earlier look has seen."""
        oldest = time.monotonic() - _MOST_XID_AGE if self._is_first_look else 0
        logged = list(re.finditer(_XID, log))
        fresh = [each for each in logged if each[0] not in self._xids_seen and float(each[1] or "inf") >= oldest]
        self._xids_seen = {each[0] for each in logged}
        for device, bus in self._buses.items():
            for code in sorted(_XIDS.keys() & {int(each[3]) for each in fresh if each[2].lower() == bus}):
                # An Xid from before the job may have been cured, if the driver asks for no recovery action.
                may_be_cured = self._is_first_look and device in needing_no_recovery
                cause = f"GPU {device} has logged Xid {code}, {_XIDS[code]}"
                yield Ailment(cause, f"See dmesg. {_RESET_FIX}", is_sure=not may_be_cured)

    def _nvlinks_down(self) -> Iterator[Ailment]:
        """Report a GPU that has fewer active NVLinks than it had before, or than the others have.

        A card without a bridge shows its links as inactive too, so only a difference counts.
        """
        blocks = re.findall(r"\(UUID: ([^)]+)\)(.*?)(?=^GPU \d|\Z)", self._gpus.ask("nvlink", "-s")[1], re.M | re.S)
        active = {uuid: len(re.findall(r"Link \d+: [\d.]+ GB/s", text)) for uuid, text in blocks}
        usual = sorted(active.values())[len(active) // 2] if active else 0  # the median
        for device in self._devices:
            for count in (count for uuid, count in active.items() if self._gpus.is_named(device, uuid)):
                before = self._nvlinks.setdefault(device, count)
                if count < before:
                    yield Ailment(f"GPU {device} has {count} active NVLinks, and had {before}", _RESET_FIX)
                elif count < usual:
                    yield Ailment(
                        f"GPU {device} has {count} active NVLinks, and others {usual}", _RESET_FIX, is_sure=False
                    )

    def _held_memory(self) -> Iterator[Ailment]:
        """Report GPU memory that is in use although no rank runs.

        The driver frees a dead rank's memory some time after its exit, so a later look waits for that.
        """
        if self._is_first_look:
            for device, (used, total) in self._memory().items():
                self._idle_memory[device] = used
                if used > max(_IDLE_MIB, total // 10) and not self._gpus.holders([device]):
                    cause = f"GPU {device} has {used} MiB in use, by no process that shows"
                    yield Ailment(cause, _HELD_FIX, is_sure=False)
            return
        deadline = time.monotonic() + _FREE_MEMORY_TIMEOUT
        while (held := self._newly_held()) and time.monotonic() < deadline:
            time.sleep(0.5)
        for device, used in held.items():
            yield Ailment(f"GPU {device} still has {used} MiB in use, with the ranks gone", _HELD_FIX)

    def _newly_held(self) -> dict[str, int]:
        now = {device: used for device, (used, _) in self._memory().items()}
        return {each: used for each, used in now.items() if used > self._idle_memory.get(each, used) + _LEFTOVER_MIB}

    def _memory(self) -> dict[str, tuple[int, int]]:
        """Return each GPU's used and total memory, in MiB."""
        rows = self._gpus.rows("--query-gpu=uuid,memory.used,memory.total", self._devices)
        return {device: (int(used), int(total)) for device, (used, total) in rows.items() if (used + total).isdigit()}


def _infiniband_ports() -> dict[str, bool]:
    """Return whether each InfiniBand port is up, by DEVICE:PORT. In sysfs a state reads as `4: ACTIVE`."""
    paths = glob.glob(_INFINIBAND + "/*/ports/*/state") if os.path.isdir(_INFINIBAND) else []
    states = {path: read_text(path) for path in sorted(paths)}
    # The slice picks DEVICE and PORT out of /sys/class/infiniband/DEVICE/ports/PORT/state.
    return {":".join(path.split("/")[4:7:2]): "ACTIVE" in state for path, state in states.items() if state}
