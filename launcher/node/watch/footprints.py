"""Measuring the memory of a node's ranks, each with the processes that it has started. It runs in the agent.

Only anonymous and shared memory count, since the kernel frees the page cache by itself. A forked process shares most
of its parent's pages, so their resident sizes cannot be added up. Their *proportional* sizes can, but the kernel has to
walk the page tables for those. So it is asked seldom, and each quick reading is corrected by the last difference.
"""

from __future__ import annotations

import re
import time

from ..system import procs
from ..system.threads import or_none
from ..wire.loop import Loop

# The share of the time that may go to the slow readings: as a rule, and while `launch top` asks.
_BUDGET, _BUDGET_WHILE_ASKED = 0.002, 0.02


class Footprints:
    """One attempt's figures, in bytes by rank. With `are_forked`, the ranks share pages with each other too."""

    def __init__(self, loop: Loop, are_forked: bool) -> None:
        self.peaks: dict[int, int] = {}
        self._loop, self._are_forked = loop, are_forked
        self._corrections: dict[int, int] = {}
        self._of_files: dict[int, int] = {}  # the resident pages of mapped files, which the kernel's peak includes
        self._walked_at, self._walk_seconds, self._is_walking = 0.0, 0.0, False

    def read(self, pids: dict[int, int], is_asked: bool = False) -> dict[int, int]:
        """Return what the ranks with these process ids use at present."""
        budget = _BUDGET_WHILE_ASKED if is_asked else _BUDGET
        if pids and not self._is_walking and self._loop.now >= self._walked_at + self._walk_seconds / budget:
            self._is_walking = True
            self._loop.background(or_none(lambda: _walk(pids, self._are_forked)), self._take_a_walk)
        found = {}
        for rank, pid in pids.items():
            status = procs.read_text(f"/proc/{pid}/status")
            if (own := _bytes(status, "RssAnon|RssShmem")) and (rank in self._corrections or not self._are_forked):
                found[rank] = max(own + self._corrections.get(rank, 0), 0)
                self._of_files[rank] = max(self._of_files.get(rank, 0), _bytes(status, "RssFile"))
                self.peaks[rank] = max(self.peaks.get(rank, 0), found[rank])
        return found

    def note_an_exit(self, rank: int, resident_peak: int) -> None:
        """Take the kernel's own peak of a rank, which may have come between two readings."""
        if rank in self._of_files:
            shared = self._of_files[rank] - min(self._corrections.get(rank, 0), 0)
            self.peaks[rank] = max(self.peaks[rank], resident_peak - shared)

    def _take_a_walk(self, found: tuple[dict[int, int], float] | None) -> None:
        corrections, self._walk_seconds = found or ({}, 1)
        self._corrections.update(corrections)
        self._walked_at, self._is_walking = self._loop.now, False


def _walk(pids: dict[int, int], are_forked: bool) -> tuple[dict[int, int], float]:
    """Return what has to be added to each rank's own resident size, and the CPU seconds that it took to find out."""
    began, family, corrections = time.thread_time(), procs.children_by_parent(), dict.fromkeys(pids, 0)
    for rank, pid in pids.items():
        if (descendants := procs.descendants_in(family, pid)) or are_forked:
            own = _bytes(procs.read_text(f"/proc/{pid}/status"), "RssAnon|RssShmem")
            if of_the_rank := _proportional_size(pid):  # which is 0 if it has exited, or if the kernel does not say
                corrections[rank] = of_the_rank + sum(map(_proportional_size, descendants)) - own
    return corrections, time.thread_time() - began


def _proportional_size(pid: int) -> int:
    sizes = procs.read_text(f"/proc/{pid}/smaps_rollup")
    return _bytes(sizes, "Pss_Anon|Pss_Shmem") or _bytes(sizes, "Pss")  # the first two came with Linux 5.3


def _bytes(text: str, names: str) -> int:
    return 1024 * sum(map(int, re.findall(rf"^(?:{names}):\s*(\d+)", text, re.M)))
