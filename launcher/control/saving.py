"""What the controller does about hosts whose processes should exit, and are still saving or at work."""

from __future__ import annotations

import math

from ..node.wire import from_agent, to_agent
from ..text.ranges import fold, fold_numbers
from ..text.words import show_duration
from .exchange import Exchange
from .outcomes import WORTH_A_WORD
from .roster import Node
from .stages.stopping import Stopping

_FRESH, _BETWEEN_RELAYS = 2.5, 0.4  # a host tells of its work twice a second, or on a busy one, every 2 s


class Saving:
    """It tells the user what is waited for, and tells the other hosts, whose ranks a save may need."""

    def __init__(self, exchange: Exchange, stopping: Stopping) -> None:
        self._exchange, self._stopping = exchange, stopping
        self._heard: dict[Node, tuple[float, from_agent.AtWork]] = {}
        self._relayed_at = -math.inf
        self._has_told: set[bool] = set()  # of ranks, and of what they left running

    def forget(self) -> None:
        """A new stage begins."""
        self._heard, self._has_told = {}, set()

    def hear(self, node: Node, work: from_agent.AtWork) -> None:
        now = self._exchange.heard_of_work_at = self._exchange.now
        self._heard[node] = now, work
        if now >= self._relayed_at + _BETWEEN_RELAYS:
            self._relayed_at = now
            self._relay()
        if work.waited >= WORTH_A_WORD and bool(work.leftovers) not in self._has_told:
            self._has_told.add(bool(work.leftovers))
            self._exchange.say(self._describe(node, work))

    def _recent(self) -> dict[Node, from_agent.AtWork]:
        return {node: work for node, (at, work) in self._heard.items() if self._exchange.now < at + _FRESH}

    def _relay(self) -> None:
        savers = {node: work for node, work in self._recent().items() if work.is_saving and not work.leftovers}
        mid_file = {node for node, work in savers.items() if work.is_mid_file}
        for node in self._exchange.roster.active:
            if len(savers) > (node in savers):
                self._exchange.send(node, to_agent.SavingElsewhere(len(mid_file) > (node in mid_file)))

    def _describe(self, node: Node, work: from_agent.AtWork) -> str:
        grace = self._stopping.grace()
        limit = show_duration(grace.longest if work.is_saving else grace.seconds)
        doing = f"write {work.file}" if work.file else "save" if work.is_saving else "finish"
        if work.leftovers:
            return f"waiting up to {limit} for what was left running on {node.label} to {doing}: {work.leftovers}"
        alike = {each: theirs for each, theirs in self._recent().items() if not theirs.leftovers}
        ranks = sorted(rank for theirs in alike.values() for rank in theirs.ranks if rank >= 0)
        who = f"rank{'s' if ranks[1:] else ''} {fold_numbers(ranks)}" if ranks else "a process"
        others = " and other files" if work.file and ranks[1:] else ""
        return f"waiting up to {limit} for {who} on {fold(each.label for each in alike)} to {doing}{others}"
