"""Brings what the probes have observed in one attempt to the rules that judge it, and reports their findings.

It is part of the controller's state machine. The probes are in node/rank/probes/ and node/watch/memory.py, and the
rules in diagnosis/findings/.
"""

from __future__ import annotations

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from ...diagnosis import kinds
from ...diagnosis.findings import batches, memory, not_finite, resuming
from ...diagnosis.findings.replicas import ReplicaRule
from ...node.wire.observations import Batches, Growth, Mark, NotFinite, Observation, Observations
from ...results import Finding, Verdict
from ..exchange import Exchange
from ..findings import Findings
from ..pace import Pace
from ..roster import Node

T = TypeVar("T", bound=Observation)
_GATHER_SECONDS = 3.0  # after one rank has told of something, for the others that are about to


class _Gathering(Generic[T]):
    """Observations of one sort, which `rule` words once all ranks have sent one or some time has passed."""

    def __init__(self, rule: Callable[[Sequence[T]], Finding]) -> None:
        self.rule, self.due_at = rule, math.inf
        self.entries: list[T] = []
        self._heard = 0  # how many ranks those are from

    def add(self, entries: Sequence[T], now: float, world: int) -> None:
        if entries and (self.due_at < math.inf or not self.entries):
            self.entries += entries
            self._heard += sum(len(each.ranks) for each in entries)
            self.due_at = min(self.due_at, now if self._heard >= world else now + _GATHER_SECONDS)


class TrainingWatch:
    """Watches an attempt of `world` ranks. The attempt passes on the agents' messages, and calls `review` when due."""

    def __init__(self, exchange: Exchange, world: int, pace: Pace, findings: Findings) -> None:
        self._exchange, self._world, self._pace, self._findings = exchange, world, pace, findings
        self._replicas = ReplicaRule()
        self._batches: dict[str, list[Batches]] = defaultdict(list)  # by group
        self._heard_of_batches: Counter[str] = Counter()  # and from how many of its ranks
        self._not_finite = _Gathering(functools.partial(not_finite.finding, world=world))
        self._spoilt: set[int] = set()  # the ranks whose weights or losses are not finite at present
        self._workers, self._epochs = _Gathering(batches.between_workers), _Gathering(batches.between_epochs)
        self._growths: dict[str, Growth] = {}  # the latest, by host

    def hear(self, node: Node, news: Observations) -> None:
        now = self._exchange.now
        if not all(rank in node.ranks for entries in vars(news).values() for each in entries for rank in each.ranks):
            return
        for mark in news.mark:
            self._hear_of_a_mark(mark)
        # The agent's folding does not keep the order in which a rank has told of things.
        for traffic in sorted(news.traffic, key=lambda each: (each.steps, each.is_last)):
            self._replicas.hear_of_traffic(traffic)
        for weights in sorted(news.weights, key=lambda each: each.turn):
            self._report(self._replicas.hear_of_weights(weights))
        for entry in news.batches:
            self._batches[entry.group].append(entry)
            self._heard_of_batches[entry.group] += len(entry.ranks)
            if self._heard_of_batches[entry.group] == entry.group_size:
                self._report(batches.between_ranks(self._batches.pop(entry.group)))
        for news_of_a_nan in sorted(news.not_finite, key=lambda each: each.step):
            self._hear_of_a_nan(news_of_a_nan)
        self._workers.add(news.repeating_workers, now, self._world)
        self._epochs.add(news.same_order, now, self._world)

    def hear_of_growth(self, node: Node, growth: Growth | None) -> None:
        """Take a host's news. A leak in the script shows on every host, and is said for the first."""
        if growth and growth.ranks and growth.rate > 0 and all(rank in node.ranks for rank in growth.ranks):
            self._growths[node.label] = growth
            if growth.is_pressing:
                self._findings.report(memory.finding(growth, node.label, self._pace.steps()[0]), growth.in_workers)
        elif ended := self._growths.pop(node.label, None):
            goes_on = any(each.is_pressing and each.in_workers == ended.in_workers for each in self._growths.values())
            if not goes_on and self._findings.withdraw(kinds.MEMORY_GROWTH, about=ended.in_workers):
                self._exchange.say(f"the memory on {node.label} has stopped growing, so that was no leak")

    def review(self, is_over: bool = False) -> float:
        """Report what has been gathered for long enough. Return the time at which to call again."""
        gatherings: dict[str, _Gathering[Any]] = {
            "": self._not_finite,
            "workers": self._workers,
            "epochs": self._epochs,
        }
        for about, gathering in gatherings.items():
            if gathering.due_at <= self._exchange.now or (is_over and gathering.due_at < math.inf):
                gathering.due_at = math.inf
                self._findings.report(gathering.rule(gathering.entries), about)
        return min(each.due_at for each in gatherings.values())

    def conclude(self, has_finished: bool) -> None:
        """Report what is left, now that the ranks are gone. `has_finished` says that all of them succeeded."""
        self.review(is_over=True)
        if has_finished:
            self._report(self._replicas.conclude())

    def with_the_leak(self, verdict: Verdict) -> Verdict:
        """If the verdict is that memory ran out, have it name the ranks whose memory had kept growing there."""
        for host in verdict.hosts if verdict.kind == kinds.HOST_OOM.name else ():
            if (growth := self._growths.get(host)) and (growth.is_pressing or memory.explains_running_out(growth)):
                self._findings.keep(memory.finding(growth, host, self._pace.steps()[0]), about=growth.in_workers)
                return memory.explained(verdict, growth, host)
        return verdict

    def _hear_of_a_nan(self, entry: NotFinite) -> None:
        if entry.what != "recovery":
            self._spoilt.update(entry.ranks)
            self._not_finite.add([entry], self._exchange.now, self._world)
            return
        self._spoilt.difference_update(entry.ranks)
        if not self._spoilt:
            self._not_finite = _Gathering(self._not_finite.rule)
            if self._findings.withdraw(kinds.NOT_FINITE, about=""):
                self._exchange.say(f"the weights and the loss are finite again, from step {entry.step} on")

    def _hear_of_a_mark(self, mark: Mark) -> None:
        findings = self._findings
        if findings.trail and mark.turn == 1:
            self._report(resuming.finding(findings.trail, mark, findings.trail_ended_by, list(range(self._world))))
        findings.trail, findings.trail_ended_by = resuming.extended(findings.trail, mark), "restart"

    def _report(self, finding: Finding | None) -> None:
        if finding:
            self._findings.report(finding)
