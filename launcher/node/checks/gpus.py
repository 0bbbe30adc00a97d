"""Finding a node's GPUs, in the agent, without holding up the job's start.

nvidia-smi gets a short head start. If it has not listed the GPUs by then, they are counted in another way
(`counting.py`), and its answer serves the later questions about their state. AMD's are only counted, from sysfs. A
device is named as CUDA_VISIBLE_DEVICES would name it: by an index or a UUID, as a string.
"""

from __future__ import annotations

import itertools
import re
import threading
import time
from typing import Callable, Generic, TypeVar

from ..system.procs import read_text
from . import counting
from .nvidia_smi import Card, Listing, NvidiaSmi, Table

T = TypeVar("T")
# The seconds that nvidia-smi has before the device files are counted instead. And the seconds after which, on a node
# without such files, torch is asked too, or a job that needs no count goes on without one.
_HEAD_START, _PATIENCE = 0.25, 2.0


class _Errand(Generic[T]):
    """A call that runs in a thread of its own. `result` is None until it has returned.

    Wait for `done`. Thread.join can raise when several threads call it at once.
    """

    def __init__(self, work: Callable[[], T]) -> None:
        self.result: T | None = None
        self.done = threading.Event()
        threading.Thread(target=self._run, args=(work,), daemon=True).start()

    def _run(self, work: Callable[[], T]) -> None:
        try:
            self.result = work()
        finally:
            self.done.set()


class Gpus:
    """The GPUs of this node, as a process with the given environment sees them. Its methods may block.

    `python` is the ranks'. `needs_a_count` says that the job's size depends on the number of GPUs. `is_patient` gives
    nvidia-smi all the time that it takes.

    `visible` holds the GPUs that ranks will see. `masks` are the names of the variables that choose GPUs, such as
    CUDA_VISIBLE_DEVICES. `restricted` says whether such a variable is set, and `named` holds its entries. `fault` is an
    error message of nvidia-smi, and `doubt` is a message that says why no GPU shows on a node with a driver for them.
    `others` counts the accelerators of other makers than NVIDIA and AMD, of which nothing more is known.
    """

    def __init__(
        self, env: dict[str, str], python: str = "", needs_a_count: bool = True, is_patient: bool = False
    ) -> None:
        self._env, self._python = dict(env), python
        self.smi = NvidiaSmi(env)
        self._lister = _Errand(self.smi.list_cards)
        self._cards: dict[str, Card] = {}  # by index, from the first listing that had any
        self.is_counted = True  # False if the job has gone on before anything answered
        mask = env.get("CUDA_VISIBLE_DEVICES")
        # A variable that is empty, or begins with something like -1, asks for no GPU. Faults do not matter then.
        self.are_wanted = mask is None or bool(re.match(r"\s*(\d|GPU-|MIG-)", mask))
        if self.are_wanted:
            self._lister.done.wait(None if is_patient or not self.smi.path else _HEAD_START)
        # The number of NVIDIA's GPUs, if another way than nvidia-smi has counted them.
        self.count = self._count(needs_a_count and mask is None) if self.are_wanted else None
        # What was known when the job's size was settled.
        self.listing = self._lister.result or Listing([], silence="it did not answer")
        self._remember(self.listing)
        self._nvidias = list(self._cards) or list(map(str, range(self.count or 0)))
        # On ROCm, torch prefers HIP_VISIBLE_DEVICES to CUDA_VISIBLE_DEVICES, and ignores the latter altogether if
        # ROCR_VISIBLE_DEVICES is set: see _parse_visible_devices in torch/cuda/__init__.py.
        is_amd = not self._nvidias and (counting.has_amds_driver() or "HIP_VISIBLE_DEVICES" in env)
        self.masks = ["HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"] if is_amd else ["CUDA_VISIBLE_DEVICES"]
        heeded = self.masks[:1] if "ROCR_VISIBLE_DEVICES" in env else self.masks
        inherited = next((env[name] for name in heeded if name in env), None)
        self.restricted = inherited is not None
        self.named = [word.strip() for word in (inherited or "").split(",") if word.strip()]
        everything = self._nvidias or list(map(str, range(counting.amd_count(env))))
        # Like CUDA, ignore the first entry that names no GPU, and all entries after it.
        self.visible = list(itertools.takewhile(self._exists, self.named)) if self.restricted else everything
        self.are_nvidias = bool(self._nvidias) or not (is_amd or self.is_counted)
        has_others = needs_a_count and self.are_wanted and not self.visible and counting.has_another_makers_driver()
        self.others = (counting.by_torch(python, self._env) or 0) if has_others else 0
        self.fault = self.fault_in(self.listing) if self.are_wanted else ""
        self.doubt = ""
        if self.are_wanted and self.is_counted and not (self.visible or self.others or self.fault):
            self.doubt = "it has accelerators, but the ranks' torch finds none" if has_others else self._why_none()

    def _count(self, is_needed: bool) -> int | None:
        """Count NVIDIA's GPUs in other ways. Return None if nvidia-smi answers first, or if nothing does."""
        lister, began = self._lister, time.monotonic()

        def is_listed() -> bool:
            return lister.result is not None and lister.result.is_conclusive

        if is_listed():
            return None
        if (count := counting.by_device_files()) is not None:
            return count
        ways = [_Errand(lambda: counting.by_nvml(self._env))] if counting.may_have_nvml(self._env) else []
        may_ask_torch = is_needed and bool(self.smi.path or counting.has_nvidias_driver())
        while True:
            # Look at who still works first, so that no result can come in unseen.
            is_listing, is_counting = not lister.done.is_set(), not all(way.done.is_set() for way in ways)
            counts = [way.result for way in ways if way.result is not None]
            if is_listed() or counts:
                return None if is_listed() else counts[0]
            is_late = time.monotonic() > began + _PATIENCE
            if may_ask_torch and not is_counting and (is_late or not is_listing):
                ways.append(_Errand(lambda: counting.by_torch(self._python, self._env)))
                may_ask_torch = False
            elif not (is_listing or is_counting):
                return None
            elif is_late and not is_needed:
                self.is_counted = False
                return None
            time.sleep(0.005)

    def _why_none(self) -> str:
        if not counting.has_nvidias_driver() and not (self.smi.path and self.listing.silence):
            is_amd = counting.has_amds_driver() and not self.restricted and "ROCR_VISIBLE_DEVICES" not in self._env
            return "it has AMD's driver, but no GPU that the job may use" if is_amd else ""
        if self.listing.silence and self.count is None:
            return f"its GPUs cannot be counted without nvidia-smi, and {self.listing.silence}"
        return "it has NVIDIA's driver, but no GPU that the job may use"

    def _exists(self, entry: str) -> bool:
        return entry.startswith(("GPU-", "MIG-")) or entry in self._nvidias or (entry.isdigit() and not self._nvidias)

    @staticmethod
    def fault_in(listing: Listing) -> str:
        """Word nvidia-smi's error, if it has one. A missing driver is a fault only on a node with an NVIDIA card."""
        is_harmless = listing.lacks_a_driver and not (counting.has_nvidias_driver() or counting.nvidia_models())
        return f"nvidia-smi failed: {listing.error}" if listing.error and not is_harmless else ""

    def _remember(self, listing: Listing) -> None:
        """Keep the first list of GPUs, since one that has fallen off its bus is missing from later ones.

        nvidia-smi's numbers leave a gap for a forbidden GPU, and CUDA's do not.
        """
        numbers = [each.number if listing.has_lost_one else str(place) for place, each in enumerate(listing.cards)]
        self._cards = self._cards or dict(zip(numbers, listing.cards))

    def first_listing(self, timeout: float | None = None) -> Listing | None:
        """Wait for the listing that was asked for at the start, and return it, or None if it takes longer."""
        self._lister.done.wait(timeout)
        if self._lister.result:
            self._remember(self._lister.result)
        return self._lister.result

    def list_again(self) -> Listing:
        self._remember(listing := self.smi.list_cards())
        return listing

    def card(self, device: str) -> Card | None:
        """Return what nvidia-smi has listed of a device, if it has by now. It lists no MIG instance."""
        self.first_listing(0)
        by_uuid = (each for each in self._cards.values() if each.uuid.startswith(device))
        return self._cards.get(device) or next(by_uuid, None)

    def is_named(self, device: str, uuid: str) -> bool:
        """Tell whether a device is the GPU with this UUID."""
        card = self.card(device)
        return card.uuid == uuid if card else uuid.startswith(device)

    def by_device(self, table: Table, devices: list[str]) -> dict[str, list[str]]:
        """Return the cells after the UUID in each row of a query, by device."""
        return {device: cells for device in devices for uuid, *cells in table.rows if self.is_named(device, uuid)}

    def use(self, devices: list[str]) -> dict[int, tuple[float, int]]:
        """Return each GPU's utilization, from 0 to 1, and its bytes in use, by its index in `devices`."""
        if not any(map(self.card, devices)):
            return {}
        rows = self.by_device(self.smi.table("--query-gpu=uuid,utilization.gpu,memory.used"), devices)
        return {
            devices.index(device): (int(percent) / 100, int(memory) << 20)
            for device, (percent, memory) in rows.items()
            if percent.isdigit() and memory.isdigit()
        }

    def numa_nodes(self, devices: list[str]) -> list[int]:
        """Return each GPU's NUMA node, or nothing where that is unknown.

        This waits for nvidia-smi only if the job cannot use all of the driver's GPUs, or names them by UUID.
        """
        everyones = counting.nvidia_buses()
        if self.count == len(everyones) and set(devices) <= set(self._nvidias) and not self._cards:
            buses = [everyones[int(device)] for device in devices]
        else:
            self.first_listing()
            buses = [card.bus for card in map(self.card, devices) if card and card.bus]
        return [max(int(read_text(f"{counting.SYS}/bus/pci/devices/{bus}/numa_node") or 0), 0) for bus in buses]
