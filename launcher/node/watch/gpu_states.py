"""Reading the state of the ranks' GPUs when training stalls or hangs: how busy each is, and whether a fault stops it.

It runs in a thread of the agent, beside the collection of the ranks' stacks. A fault is reported only if it stops a
GPU, since the controller will blame the hang on it.
"""

from __future__ import annotations

import re

from ..checks import xids
from ..checks.gpus import Gpus
from ..checks.health import HealthCheck
from ..checks.nvidia_smi import LOST, Card
from ..system.threads import Task, map_side_by_side
from ..wire.evidence import GpuState

_HAS_FALLEN_OFF = "it has fallen off the bus"
# These two can be logged for a GPU that goes on working.
_XIDS_THAT_STOP_NOTHING = (64, xids.RECOVERY_ACTION)


def read(gpus: Gpus, devices: list[str], health: HealthCheck) -> dict[int, GpuState]:
    """Return the states by index in `devices`, which is the local rank, for the GPUs of which anything is known."""
    cards = {place: card for place, card in enumerate(map(gpus.card, devices)) if card}
    if not cards:
        return {}
    logged = Task(health.xids_since_the_last_look)
    queries = "--query-gpu=uuid,utilization.gpu", "--query-gpu=uuid,gpu_recovery_action"
    loads, actions = map_side_by_side(gpus.smi.table, queries)
    load_of, action_of = ({row[0]: row[1] for row in table.rows} for table in (loads, actions))
    found = {}
    for place, card in cards.items():
        load, codes = load_of.get(card.uuid, ""), [each.code for each in logged.result() if each.is_of(card.bus)]
        if xids.FELL_OFF in codes or re.search(LOST, load) or (not load and _is_said_to_be_lost(card, loads.text)):
            ailment = _HAS_FALLEN_OFF
        elif stopping := [code for code in codes if code not in _XIDS_THAT_STOP_NOTHING]:
            ailment = f"Xid {stopping[0]}"
        # A GPU that is only to be drained works on, and a reboot is asked of all the node's GPUs for the sake of one.
        elif "requires reset" in load or action_of.get(card.uuid) == "Reset":
            ailment = "it needs a reset"
        else:
            ailment = ""
        if load or ailment:
            found[place] = GpuState(card.number, int(load) / 100 if load.isdigit() else None, ailment)
    return found


def _is_said_to_be_lost(card: Card, text: str) -> bool:
    """Find its bus in a line such as "Unable to determine the device handle for GPU0000:3B:00.0: Unknown Error"."""
    return bool(card.bus) and any(card.bus in line.lower() for line in text.splitlines() if re.search(LOST, line))
