"""The health check: what the driver and the kernel already know to be wrong with a node's GPUs and links.

The agent runs it whenever the controller asks, which is before each attempt or beside its start. It reads nvidia-smi,
the kernel's log and sysfs, and puts no load on a GPU. Each finding is an `Ailment`. A query that nvidia-smi does not
understand or does not answer gives no finding. docs/reference/hardware.md has the sources.
"""

from __future__ import annotations

import re
import threading
import time
from typing import Iterator

from ..system.threads import Task
from ..wire.facts import GPU_FIX, PORT_FIX, Ailment, Health
from . import infiniband, xids
from .gpus import Gpus
from .nvidia_smi import LOST, Listing, Table
from .occupancy import Occupancy

_RESET_FIX = "Have it reset (nvidia-smi -r), or the host rebooted."
_FABRIC_FIX = "CUDA cannot start until it has. Check nvidia-fabricmanager and the NVSwitches."
_SLOWDOWN_FIX = "Have its cooling and its power supply checked."
_MOST_XID_AGE = 3600.0  # seconds. An older Xid has probably been dealt with
# A driver refuses a whole query if it lacks one field, so the fields that only some drivers have are asked for apart.
_QUERIES = (
    "--query-gpu=uuid,retired_pages.pending,ecc.errors.uncorrected.volatile.total",
    "--query-gpu=uuid,gpu_recovery_action",
    "--query-gpu=uuid,reset_status.reset_required,reset_status.drain_and_reset_recommended",
    "--query-gpu=uuid,fabric.state,fabric.status",
    "--query-remapped-rows=gpu_uuid,remapped_rows.pending,remapped_rows.failure",
)
_YES = ("Yes", "1")


class HealthCheck:
    """Looks at one node's health, again and again.

    The first look is at the job's start, and later ones compare with it. A look may block. `devices` are the job's
    GPUs, as far as they are known.
    """

    def __init__(self, gpus: Gpus, devices: list[str], env: dict[str, str]) -> None:
        self._gpus, self._devices, self._env = gpus, devices, env
        self.occupancy = Occupancy(gpus, devices)
        self._lock = threading.Lock()  # one look at a time
        self._is_first_look = True
        self._ecc_errors: dict[str, int] = {}  # by device, the count at the last look
        self._nvlinks: dict[str, int] = {}  # by device, the active links at the first look
        self._ports_seen_up: set[str] = set()
        self._xids_seen: set[xids.Xid] | None = None  # those in the log at the last look

    def look_at_the_ports(self) -> Health:
        """Look only at InfiniBand, which takes no time."""
        ports = infiniband.active_ports(self._env)
        self._ports_seen_up.update(name for name, port in ports.items() if port.is_used)
        gone = sorted(self._ports_seen_up - ports.keys())
        return Health([Ailment(f"InfiniBand port {name} has gone down", PORT_FIX, port=name) for name in gone], ports)

    def look(self, is_awaited: bool = True) -> Health:
        """Look at everything. Unless the job waits for the answer, its ranks may start meanwhile."""
        with self._lock:
            health = self.look_at_the_ports()
            if self._gpus.are_nvidias and self._gpus.are_wanted:
                self._look_at_the_gpus(health, is_awaited)
            self._is_first_look = False
            return health

    def xids_since_the_last_look(self) -> list[xids.Xid]:
        """Read the serious Xids that are newer than the latest look, and so than the attempt's start."""
        seen = self._xids_seen
        return [] if seen is None else [each for each in xids.read_serious(self._env) if each not in seen]

    def _look_at_the_gpus(self, health: Health, is_awaited: bool) -> None:
        """Add to `health`. All questions go out at once, since each may take nvidia-smi half a minute."""
        gpus, is_first = self._gpus, self._is_first_look
        known = gpus.first_listing(0)
        if is_first and known and not known.cards:
            self._judge_the_listing(known, health)
            return
        log = Task(self._fresh_xids)
        listing = Task(gpus.first_listing if is_first else gpus.list_again)
        nvlinks, slowed = Task(gpus.smi.ask, "nvlink", "-s"), Task(self._slowed)
        tables = [Task(gpus.smi.table, query) for query in _QUERIES]
        held: list[Ailment] = []
        if is_first:
            health.busy_gpus, held = self.occupancy.before_the_job()
        elif is_awaited:
            held = self.occupancy.after_an_attempt()
        self._judge_the_listing(listing.result() or gpus.listing, health)
        states, actions, resets, fabrics, remaps = (gpus.by_device(each.result(), self._devices) for each in tables)
        health.ailments += self._memory_errors(states, remaps)
        for device in self._devices:
            cells = [cell for rows in (states, actions, resets, fabrics, remaps) for cell in rows.get(device, ())]
            health.ailments += _recovery(device, cells, "".join(actions.get(device, ())), resets.get(device, []))
        health.ailments += (each for device, row in fabrics.items() for each in _fabric(device, *row))
        health.ailments += self._xids(log.result(), {device for device, row in actions.items() if row == ["None"]})
        health.ailments += (*slowed.result(), *self._nvlinks_down(nvlinks.result()[1]), *held)

    def _judge_the_listing(self, listing: Listing, health: Health) -> None:
        """Report what nvidia-smi says of the GPUs as a whole, unless that was known when the node was first checked."""
        gpus = self._gpus
        health.unread = listing.silence
        fault, is_complete = gpus.fault_in(listing), not (listing.error or listing.silence)
        if fault and not gpus.fault and (self._is_first_look or listing.has_lost_one):
            health.ailments.append(Ailment(fault, GPU_FIX))
        elif is_complete and gpus.count and gpus.count != len(listing.cards):
            cause = f"launch has counted {gpus.count} GPUs, but nvidia-smi lists {len(listing.cards)}"
            health.ailments.append(Ailment(cause, "Give --nproc-per-node a number.", is_sure=False))

    def _memory_errors(self, states: dict[str, list[str]], remaps: dict[str, list[str]]) -> Iterator[Ailment]:
        for device, (retiring, errors) in states.items():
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

    def _slowed(self) -> list[Ailment]:
        """Report a GPU whose hardware holds its clock down.

        The flag is also up for a moment whenever the clock changes (nvmlClocksThrottleReasonHwSlowdown in nvml.h), so
        it has to show twice.
        """
        gpus, slowed = self._gpus, self._devices
        for _ in range(2):
            table = gpus.smi.clock_flags(["hw_slowdown"], []) if slowed else Table([], "")
            gpus.first_listing()
            slowed = [device for device, row in gpus.by_device(table, slowed).items() if row == ["Active"]]
        return [Ailment(f"GPU {device} is slowed down by its hardware", _SLOWDOWN_FIX) for device in slowed]

    def _fresh_xids(self) -> list[xids.Xid]:
        """Read the serious Xids that no earlier look has seen."""
        logged, seen = xids.read_serious(self._env), self._xids_seen
        self._xids_seen = set(logged)
        if seen is None:
            return [each for each in logged if each.at >= time.monotonic() - _MOST_XID_AGE]
        return [each for each in logged if each not in seen]

    def _xids(self, fresh: list[xids.Xid], needing_no_recovery: set[str]) -> Iterator[Ailment]:
        for device in self._devices:
            card = self._gpus.card(device)
            for code in sorted({each.code for each in fresh if card and each.is_of(card.bus)}):
                # If the driver asks for no recovery, an Xid from before the job may have been cured. A program's own
                # kernel can cause a context switch timeout.
                may_be_over = self._is_first_look or code == xids.CONTEXT_SWITCH_TIMEOUT
                is_sure = not (may_be_over and device in needing_no_recovery)
                cause = f"GPU {device} has logged Xid {code}, {xids.MEANINGS[code]}"
                yield Ailment(cause, f"See dmesg. {_RESET_FIX}", is_sure)

    def _nvlinks_down(self, status: str) -> Iterator[Ailment]:
        """Report a GPU that has fewer active NVLinks than it had before, or than the others have.

        A card without a bridge shows its links as inactive too, so only a difference counts.
        """
        blocks = re.findall(r"\(UUID: ([^)]+)\)(.*?)(?=^GPU \d|\Z)", status, re.M | re.S)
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


def _recovery(device: str, cells: list[str], action: str, reset_status: list[str]) -> Iterator[Ailment]:
    """Report a GPU that is lost or needs a reset. nvidia-smi may say so in place of any value, and still succeed."""
    if any(re.search(LOST, cell) for cell in cells):
        yield Ailment(f"GPU {device} is lost: it no longer answers the driver", _RESET_FIX)
    elif re.search("Reset|Reboot|Drain", action):
        yield Ailment(f"GPU {device} needs the recovery action {action}", _RESET_FIX)
    elif any("requires reset" in cell for cell in cells) or any(cell in _YES for cell in reset_status):
        yield Ailment(f"GPU {device} requires a reset", _RESET_FIX)


def _fabric(device: str, state: str, status: str) -> Iterator[Ailment]:
    """Report a GPU that has not joined its NVSwitches. A word may come before the value: "state  Completed"."""
    if "In Progress" in state:
        yield Ailment(f"GPU {device} has not joined the NVLink fabric yet", _FABRIC_FIX)
    elif "Not Started" in state:
        yield Ailment(f"GPU {device} has not begun to join the NVLink fabric", _FABRIC_FIX, is_sure=False)
    elif "Completed" in state and not re.search(r"(?i)success|N/A|not supported|\b0$", status):
        yield Ailment(f"GPU {device} has failed to join the NVLink fabric ({status})", _FABRIC_FIX, is_sure=False)
