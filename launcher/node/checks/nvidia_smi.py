"""Running nvidia-smi and reading what it prints. It runs in the agent, and every call may block.

The program may be missing or refused. It may also be very slow: without persistence mode each call initialises every
GPU, which takes half a minute on a large host. None of that is a fault of the host. Little rests on its exit status,
since the agent reaps all of its children in one place, and the status is then lost.
"""

from __future__ import annotations

import re
from typing import NamedTuple

from ..system.private_dir import NodeError
from ..system.programs import capture, which

TIMEOUT = 50.0  # seconds
LOST = r"(?i)unable to determine the device handle|gpu is lost"  # what it says of a GPU that no longer answers
# What it says without a driver, as on any CPU node that has a GPU node's image.
_NO_DRIVER = r"couldn't (communicate with|find libnvidia)|Driver Not Loaded"
# NVML may count a GPU that this user is not allowed to use: see nvmlDeviceGetCount_v2 in nvml.h.
_REFUSED = r"(?i)insufficient permission|permission denied|not permitted|blocked by the operating system"
_NO_DEVICES = "No devices"
_CSV = "--format=csv,noheader,nounits"
# A GPU in the answer to a query, and in that to -L, as in "GPU 0: NVIDIA H100 (UUID: GPU-5c1e...)".
_ROW = r"(?m)^(\d+), (GPU-[^,\s]+), (?:([\dA-Fa-f:.]+)$)?"
_LINE = r"(?m)^GPU (\d+):.*?(?:\(UUID: ([^)]*)\))?()\s*$"


class Card(NamedTuple):
    """One GPU, as nvidia-smi lists it."""

    number: str
    uuid: str
    bus: str  # as in 0000:3b:00.0, or "" if that is not known


class Listing(NamedTuple):
    """The GPUs that nvidia-smi lists, or why it lists none."""

    cards: list[Card]
    error: str = ""  # its message about a lost GPU, or about a failure of its own
    silence: str = ""  # why it says nothing about the GPUs, where that is no error, as in "it did not answer"

    @property
    def has_lost_one(self) -> bool:
        return bool(re.search(LOST, self.error))

    @property
    def lacks_a_driver(self) -> bool:
        return bool(re.search(_NO_DRIVER, self.error))

    @property
    def is_conclusive(self) -> bool:
        """Tell whether this settles which GPUs there are, so that nothing else has to count them."""
        return bool(self.cards) or self.has_lost_one or self.lacks_a_driver or not (self.error or self.silence)


class Table(NamedTuple):
    """The answer to a query."""

    rows: list[list[str]]  # those that have a cell for each field. The first field has to be a UUID
    text: str


class NvidiaSmi:
    """The nvidia-smi on the PATH of `env`. `path` is "" if there is none."""

    def __init__(self, env: dict[str, str]) -> None:
        self._env = dict(env)
        self.path = which("nvidia-smi", env)
        self._flags_name = ""  # this driver's name for the flags of `clock_flags`, once that is known

    def ask(self, *options: str) -> tuple[int, str]:
        """Run it, and return its status and output, with 124 for a time-out and 127 if it cannot be started."""
        try:
            return capture([self.path, *options], self._env, TIMEOUT) if self.path else (127, "")
        except (OSError, NodeError):  # there is no file for its output
            return 127, ""

    def table(self, query: str) -> Table:
        """Run a query such as --query-gpu=uuid,name. A driver refuses the whole query if it lacks one field."""
        text = self.ask(query, _CSV)[1]
        rows = ([cell.strip() for cell in line.split(",")] for line in text.splitlines())
        return Table([row for row in rows if len(row) == query.count(",") + 1], text)

    def clock_flags(self, flags: list[str], fields: list[str]) -> Table:
        """Query each GPU's UUID, some of the flags that say why its clock is held down, and further fields.

        The flags are named clocks_event_reasons since driver 535, and were clocks_throttle_reasons before.
        """
        for name in [self._flags_name] if self._flags_name else ["clocks_event_reasons", "clocks_throttle_reasons"]:
            table = self.table(",".join(["--query-gpu=uuid", *(f"{name}.{flag}" for flag in flags), *fields]))
            if table.rows:
                self._flags_name = name
            if table.rows or not table.text:  # another name would not help one that does not answer
                break
        return table

    def list_cards(self) -> Listing:
        """List the GPUs that this user may use.

        The query comes first, since it skips a forbidden GPU, at which -L fails. But a query may give up at a lost GPU,
        where -L still lists the others.
        """
        if not self.path:
            return Listing([], silence="it is not on PATH")
        status, text = self.ask("--query-gpu=index,uuid,pci.bus_id", _CSV)
        queried = _read_listing(status, text)
        if queried.cards or queried.silence or queried.lacks_a_driver or _NO_DEVICES in text:
            return queried
        listed = _read_listing(*self.ask("-L"))
        return listed._replace(error=listed.error or queried.error) if queried.has_lost_one else listed


def _read_listing(status: int, text: str) -> Listing:
    found = re.findall(_ROW, text) or re.findall(_LINE, text)
    # nvidia-smi writes a bus id as 00000000:3B:00.0, and the kernel as 0000:3b:00.0.
    cards = [Card(number, uuid, bus[-12:].lower()) for number, uuid, bus in found]
    complaints = [line.strip()[:160] for line in text.splitlines() if line.strip()]
    errors = [line for line in complaints if not re.search(_REFUSED, line)]
    if lost := [line for line in errors if re.search(LOST, line)]:
        return Listing(cards, error=lost[0])
    if cards or _NO_DEVICES in text or not (status or complaints):
        return Listing(cards)
    if status == 124:
        return Listing([], silence="it did not answer")
    if status in (126, 127) or errors != complaints:
        return Listing([], silence=f"it cannot be used ({[*complaints, 'it does not start'][0]})")
    return Listing([], error=[*errors, f"it ended with status {status}"][0])
