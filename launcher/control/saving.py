"""The controller's part in waiting for a checkpoint while a job ends.

An agent gives more time to processes that should exit but are still writing or computing, and sends `AtWork` reports
meanwhile. Those processes are ranks, or leftovers: processes that a rank started and that have outlived it. This module
tells the user what is waited for. It also tells the other hosts, since a save may need their ranks too.
"""

from __future__ import annotations

import math

from ..node.wire import from_agent, to_agent
from ..text.ranges import fold, fold_numbers
from ..text.words import show_duration
from .exchange import Exchange
from .outcomes import EXPLAIN_WAIT_AFTER
from .roster import Node
from .stages.stopping import Stopping

# A host reports its work twice a second, or every 2 s if it is busy.
_REPORT_LIFETIME, _RELAY_INTERVAL = 2.5, 0.4  # seconds


class SaveReports:
    """The hosts' latest reports of work that holds up the end of the current stage."""

    def __init__(self, exchange: Exchange, stopping: Stopping) -> None:
        self._exchange, self._stopping = exchange, stopping
        self._heard: dict[Node, tuple[float, from_agent.AtWork]] = {}
        self._relayed_at = -math.inf
        self._has_told: set[bool] = set()  # False once a wait for ranks is explained, True for leftovers

    def forget(self) -> None:
        """Drop the reports, as a new stage begins."""
        self._heard, self._has_told = {}, set()

    def hear(self, node: Node, work: from_agent.AtWork) -> None:
        """Take in a host's report, pass it on to the other hosts, and explain a long wait to the user once."""
        now = self._exchange.heard_of_work_at = self._exchange.now
        self._heard[node] = now, work
        if now >= self._relayed_at + _RELAY_INTERVAL:
            self._relayed_at = now
            self._relay()
        if work.waited >= EXPLAIN_WAIT_AFTER and bool(work.leftovers) not in self._has_told:
            self._has_told.add(bool(work.leftovers))
            self._exchange.say(self._describe(node, work))

    def _recent(self) -> dict[Node, from_agent.AtWork]:
        return {node: work for node, (at, work) in self._heard.items() if self._exchange.now < at + _REPORT_LIFETIME}

    def _relay(self) -> None:
        """Send `SavingElsewhere` to each host for which the ranks of some other host are saving."""
        savers = {node: work for node, work in self._recent().items() if work.is_saving and not work.leftovers}
        mid_file = {node for node, work in savers.items() if work.is_mid_file}
        for node in self._exchange.roster.active:
            # The comparisons ask whether any host other than `node` is in the set.
            if len(savers) > (node in savers):
                self._exchange.send(node, to_agent.SavingElsewhere(len(mid_file) > (node in mid_file)))

    def _describe(self, node: Node, work: from_agent.AtWork) -> str:
        grace = self._stopping.grace()
        limit = show_duration(grace.longest if work.is_saving else grace.seconds)
        doing = f"write {work.file}" if work.file else "save" if work.is_saving else "finish"
        if work.leftovers:
            return f"waiting up to {limit} for what was left running on {node.label} to {doing}: {work.leftovers}"
        with_ranks_at_work = {each: theirs for each, theirs in self._recent().items() if not theirs.leftovers}
        ranks = sorted(rank for theirs in with_ranks_at_work.values() for rank in theirs.ranks if rank >= 0)
        who = f"rank{'s' if ranks[1:] else ''} {fold_numbers(ranks)}" if ranks else "a process"
        others = " and other files" if work.file and ranks[1:] else ""
        return (
            f"waiting up to {limit} for {who} on {fold(each.label for each in with_ranks_at_work)} to {doing}{others}"
        )
