"""Noticing a GPU that runs slowly while the job trains, from its clock and from the driver's reasons for that clock.

The agent asks nvidia-smi about once a minute, in a thread, so no rank takes part. A GPU that looks slow is looked at a
few more times, and is reported only if it is slow in each. A false alarm costs more than a miss.
"""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from ..checks.gpus import Gpus
from ..system.threads import or_none
from ..wire import from_agent
from ..wire.outbox import Outbox

# The seconds between two looks: as a rule; and before the first, or while a GPU looks slow and is not yet reported.
PERIOD, SHORT_PERIOD = 60.0, 5.0
_LOOKS_IN_A_ROW = 4
_LEAST_LOAD = 50  # percent. An idle GPU lowers its clock, and delays nobody
_SLOW_SHARE = 0.75  # of the others' clock. Healthy GPUs of one model differ by a tenth or so
_FLAGS = ["hw_thermal_slowdown", "hw_power_brake_slowdown", "hw_slowdown", "sw_thermal_slowdown", "sw_power_cap"]
_FIELDS = ["name", "utilization.gpu", "clocks.sm", "enforced.power.limit"]
# Each of these at least halves the clock, by nvml.h. The last is set with either of the others.
_HARDWARE_SLOWDOWNS = {
    "hw_thermal_slowdown": "its hardware slows it down, since it is too hot",
    "hw_power_brake_slowdown": "its power supply has pulled the power brake",
    "hw_slowdown": "its hardware slows it down, for heat or power",
}


class Look(NamedTuple):
    """What nvidia-smi says of one GPU. A number that it does not know is 0."""

    flags: set[str]  # those of `_FLAGS` that are active
    model: str
    load: float  # percent
    clock: float  # MHz
    power_limit: float  # watts


def reasons(looks: dict[str, Look]) -> dict[str, str]:
    """Say why each GPU that looks slow does, by device."""
    busy = {device: look for device, look in looks.items() if look.load >= _LEAST_LOAD}
    found = {}
    for device, look in busy.items():
        peers = [each for other, each in busy.items() if other != device and each.model == look.model and each.clock]
        slowdowns = [text for flag, text in _HARDWARE_SLOWDOWNS.items() if flag in look.flags]
        if reason := slowdowns[0] if slowdowns else _lag(look, peers):
            found[device] = reason
    return found


def _lag(look: Look, peers: list[Look]) -> str:
    """Describe a clock that is well below those of the host's other busy GPUs, or return ""."""
    why = ""
    if "sw_thermal_slowdown" in look.flags:
        why = ", since it is too hot"
    elif peers and 0 < look.power_limit < min(each.power_limit for each in peers):
        why = f", with a power limit of {look.power_limit:.0f} W"
    elif "sw_power_cap" in look.flags:
        # Hard work lowers a healthy GPU's clock, while one that waits for it in NCCL looks busy at its full clock.
        peers = [each for each in peers if "sw_power_cap" in each.flags]
    usual = sorted(each.clock for each in peers)[(len(peers) - 1) // 2] if peers else 0
    if not 0 < look.clock < _SLOW_SHARE * usual:
        return ""
    return f"it runs at {look.clock:.0f} MHz and the host's others at {usual:.0f}{why}"


class SlowGpuWatch:
    """Watches the GPUs of one attempt's ranks. `devices` has one for each local rank, from the rank `first_rank` on."""

    def __init__(self, outbox: Outbox, gpus: Gpus, devices: list[str], first_rank: int) -> None:
        self._outbox, self._loop = outbox, outbox.loop
        self._gpus, self._devices, self._first_rank = gpus, devices, first_rank
        self._due_at: float | None = None  # the time of the next look
        self._is_looking = False
        self._streaks: Counter[str] = Counter()  # by device, in how many looks in a row it was slow
        self._reported: set[str] = set()
        self.has_ended = False  # set it when the attempt is over

    def tick(self) -> None:
        """Look at the GPUs if that is due. Call this regularly once training is under way."""
        self._due_at = self._due_at or self._loop.now + SHORT_PERIOD
        if self._loop.now >= self._due_at and not self._is_looking:
            self._is_looking = True
            self._loop.background(or_none(self._look), lambda looks: self._judge(looks or {}))

    def _look(self) -> dict[str, Look]:
        gpus, found = self._gpus, {}
        if not any(map(gpus.card, self._devices)):
            return {}
        for device, cells in gpus.by_device(gpus.smi.clock_flags(_FLAGS, _FIELDS), self._devices).items():
            model, *numbers = cells[len(_FLAGS) :]
            flags = {flag for flag, cell in zip(_FLAGS, cells) if cell == "Active"}
            found[device] = Look(flags, model, *map(_number, numbers))
        return found

    def _judge(self, looks: dict[str, Look]) -> None:
        why = reasons(looks)
        self._streaks = Counter({device: self._streaks[device] + 1 for device in why})
        slow = {device for device, streak in self._streaks.items() if streak >= _LOOKS_IN_A_ROW}
        self._is_looking, self._due_at = False, self._loop.now + (SHORT_PERIOD if why.keys() - slow else PERIOD)
        if slow != self._reported and not self.has_ended:
            self._reported = slow
            gpus = [
                from_agent.SlowGpu(rank, card.number, why[device])
                for rank, device in enumerate(self._devices, self._first_rank)
                if device in slow and (card := self._gpus.card(device))
            ]
            self._outbox.send(from_agent.SlowGpus(gpus))


def _number(cell: str) -> float:
    return float(cell) if cell.replace(".", "", 1).isdigit() else 0
