"""Sending the controller a node's `Tally`, from which it keeps the series and the time split of a run.

A tally comes every two seconds at first. It comes less often as the attempt goes on, and has fewer stacks the more
hosts the job has, so that the controller's load stays small.
"""

from __future__ import annotations

from ..system import cgroups
from ..wire import from_agent, stacks
from ..wire.outbox import Outbox
from ..wire.progress import RankTally
from .footprints import Footprints
from .node_watch import NodeWatch

_SHORTEST_PERIOD, _LONGEST_PERIOD = 1.9, 30.0
_TALLIES_A_SECOND, _STACKS_IN_ALL = 32, 3000  # from all hosts together; the second is for each round of tallies


class Tallies:
    """The sender for one attempt, which runs on `nodes` hosts. With `are_forked`, its ranks come from --preload."""

    def __init__(self, outbox: Outbox, watch: NodeWatch, nodes: int, are_forked: bool) -> None:
        self.footprints = Footprints(outbox.loop, are_forked)
        self._outbox, self._watch, self._nodes = outbox, watch, nodes
        self._began_at = self._sent_at = outbox.loop.now
        self._memory = self._highest_sent = self._limit = 0  # the first is the most since the last tally

    def tick(self, pids: dict[int, int]) -> None:
        """Read the memory of the ranks with these process ids, and send a tally if one is due."""
        self._memory = max(self._memory, sum(self.footprints.read(pids).values()))
        now = self._outbox.loop.now
        period = min(max((now - self._began_at) / 100, _SHORTEST_PERIOD), _LONGEST_PERIOD)
        if now >= self._sent_at + max(period, self._nodes / _TALLIES_A_SECOND) and not self._outbox.is_backed_up:
            self.send()

    def send(self, is_over: bool = False) -> None:
        watch, peaks = self._watch, self.footprints.peaks
        if not (peaks or watch.histories):
            return
        if (highest := max(peaks.values(), default=0)) > max(self._highest_sent, self._memory):
            self._memory = highest  # a rank's peak has come between two readings
        ranks = []
        for rank in sorted({*peaks, *watch.histories}):
            history = watch.histories.get(rank)
            split, gpu = (history.totals.split(), history.gpu_memory) if history else (None, (0, 0))
            ranks.append(RankTally(rank, split, peaks.get(rank, 0), *gpu))
        self._limit = self._limit or cgroups.memory_at_most()
        seconds = stacks.thinned(watch.take_stacks(is_over), max(_STACKS_IN_ALL // self._nodes, 4))
        self._outbox.send(from_agent.Tally(ranks, self._memory, self._limit, seconds))
        self._highest_sent = max(self._highest_sent, self._memory)
        self._memory, self._sent_at = 0, self._outbox.loop.now
