"""Checking by its GPU's load whether a rank with extra work on its CPU really delays the others.

While kernels are queued, a CPU's work costs nothing. If it does delay the job, that rank's GPU runs dry, while its
peers' GPUs look busy as they wait in NCCL. So the controller asks two hosts for some readings of nvidia-smi.
"""

from __future__ import annotations

import math
import statistics
from collections import defaultdict

from ...diagnosis.findings.slowness import LEAST_EXCESS
from ...node.wire import from_agent, to_agent
from ..exchange import Exchange
from ..roster import Node

_READINGS, _PERIOD = 6, 1.3  # for one answer; the seconds between two, in which nvidia-smi renews its figure
_VALID_SECONDS = 300.0
_REQUEST = -1  # those of `launch top` have positive numbers


class GpuLoads:
    """The readings of one attempt. They are taken only while a rank is suspected."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._suspect: int | None = None  # the rank for which readings are being taken
        self._loads: dict[int, list[float]] = defaultdict(list)  # by rank
        self._asked, self._asked_at = 0, -math.inf
        self._answers: dict[
            int, tuple[float, float]
        ] = {}  # by rank, its GPU's extra idle share and when that was found

    def idles(self, node: Node, rank: int) -> float:
        """Return how much more of its time this rank's GPU is idle than others, or 0 if that is little or not known.

        Call it again and again: the first calls start the readings.
        """
        exchange = self._exchange
        share, found_at = self._answers.get(rank, (0, -math.inf))
        is_its_turn = self._suspect in (None, rank) or exchange.now > self._asked_at + 10 * _PERIOD
        if exchange.now > max(found_at + _VALID_SECONDS, self._asked_at + _PERIOD) and is_its_turn:
            if self._suspect != rank:
                self._suspect, self._asked = rank, 0
                self._loads.clear()
            if self._asked == _READINGS:
                self._suspect, share = None, self._extra_idle_share(rank)
                self._answers[rank] = share, exchange.now
            else:
                self._asked, self._asked_at = self._asked + 1, exchange.now
                others = [each for each in exchange.roster.active if each is not node]
                for each in (node, *others[:1]):
                    exchange.send(each, to_agent.TakeReadings(_REQUEST))
        return share

    def hear(self, answer: from_agent.Readings) -> None:
        for row in answer.ranks if answer.number == _REQUEST else ():
            if row.gpu_use is not None:
                self._loads[row.rank].append(row.gpu_use)

    def _extra_idle_share(self, rank: int) -> float:
        means = {each: statistics.mean(loads) for each, loads in self._loads.items() if len(loads) > _READINGS / 2}
        own = means.pop(rank, None)
        gap = 0 if own is None or not means else statistics.median(means.values()) - own
        return gap if gap >= LEAST_EXCESS else 0
