"""Warning of stalls and slow ranks while an attempt runs on."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...config.job import Job
from ...diagnosis.outcome import Outcome
from ...node.wire import from_agent, to_agent
from ...text.ranges import fold_numbers
from ...text.words import show_duration
from ..exchange import Exchange, StallWarning
from ..outcomes import Outcomes
from ..pace import Pace
from ..roster import Node

_FOR_THE_ANSWERS, _BETWEEN_REVIEWS, _FOR_TORCH_TO_START = 10.0, 1.0, 120.0


class _Look:
    """The stacks and traces of ranks that go on running."""

    def __init__(self, number: int, nodes: Sequence[Node], deadline: float, is_due: bool) -> None:
        self.number, self.pending, self.deadline = number, set(nodes), deadline
        self.is_due = is_due  # else it warns only of a mismatch
        self.answers: list[tuple[Node, from_agent.Stacks]] = []


class Warnings:
    def __init__(self, exchange: Exchange, job: Job, pace: Pace, outcomes: Outcomes) -> None:
        self._exchange, self._job, self._pace, self._outcomes = exchange, job, pace, outcomes
        self._look: _Look | None = None
        self._looks = 0
        self._looked_at = -math.inf
        self._review_at = 0.0
        self._began = exchange.now
        # Only a user who counts on progress is told that there is none.
        limits = filter(None, (job.stall_warning, job.stall_timeout))
        self._patience = min(limits, default=_FOR_TORCH_TO_START if job.progress else math.inf)

    def hear(self, node: Node, pulse: from_agent.Pulse) -> None:
        if stall := self._pace.hear(node, pulse, self._exchange.now):
            self._exchange.say(f"training goes on, after {show_duration(stall)} without progress")

    def receive(self, node: Node, answer: from_agent.Stacks) -> None:
        if self._look and self._look.number == answer.number and node in self._look.pending:
            self._look.pending.discard(node)
            self._look.answers.append((node, answer))

    def review(self) -> float:
        """Say what is due, and return when to call again."""
        now, pace, look = self._exchange.now, self._pace, self._look
        if self._job.debug_rank is not None:
            return math.inf
        if pace.first_at is None:
            if now >= self._began + self._patience:
                self.tell_of_no_progress()
            return self._began + self._patience
        if now >= self._review_at:
            self._review_at = now + _BETWEEN_REVIEWS
            self._name_the_slow()
        if look and (not look.pending or now >= look.deadline):
            self._look = None
            self._warn_of_a_stall(look)
        elif not look and pace.idle >= self._next_look():
            self._begin_a_look()
        return self._look.deadline if self._look else math.inf

    def allow_for_torch(self) -> None:
        self._patience = max(self._patience, _FOR_TORCH_TO_START)

    def tell_of_no_progress(self) -> None:
        job = self._job
        if self._pace.first_at is not None or self._patience == math.inf:
            return
        if job.progress:
            reason = "no line has matched --progress"
        elif job.no_watch or job.no_python:
            reason = "the ranks are not watched. Say with --progress what a step prints"
        else:
            reason = "it takes an optimizer step or a collective, or a line that --progress matches"
        self._patience, so_far = math.inf, show_duration(self._exchange.now - self._began)
        self._exchange.say(f"no progress has shown in {so_far}, so no stall can be noticed: {reason}", warning=True)

    def _name_the_slow(self) -> None:
        for node, slow in self._pace.find_the_slow(self._exchange.now):
            who = f"rank{'s' if slow.ranks[1:] else ''} {fold_numbers(slow.ranks)} on {node.label}"
            where = f", mostly at {slow.at}" if slow.at else ""
            lost = f"the others lose about {slow.excess:.0%} of their time to that"
            self._exchange.say(f"{who} {'are' if slow.ranks[1:] else 'is'} slow{where}: {lost}", warning=True)

    def _next_look(self) -> float:
        """Return the length of the stall at which to look next: early, when a warning is due, and at each doubling."""
        pace = self._pace
        last = self._looked_at - pace.moved_at
        if last < pace.look_after:
            return pace.look_after if pace.warn_after < math.inf else math.inf
        return pace.warn_after if last < pace.warn_after else 2 * last

    def _begin_a_look(self) -> None:
        exchange, pace = self._exchange, self._pace
        self._looks += 1
        self._looked_at = pace.moved_at + pace.idle + 0.001
        nodes = [node for node in exchange.roster.active if node.linked]
        self._look = _Look(-self._looks, nodes, exchange.now + _FOR_THE_ANSWERS, pace.idle >= pace.warn_after)
        for node in nodes:
            exchange.send(node, to_agent.TakeStacks(-self._looks, ending=False, traces=True))

    def _warn_of_a_stall(self, look: _Look) -> None:
        pace = self._pace
        if pace.moved_at > self._looked_at - pace.look_after / 2 or not look.answers:
            return  # it has moved meanwhile
        from ...diagnosis import live, stalls

        ranks = [Outcome(each.rank, each.host) for each in self._outcomes.each]
        for copy, outcome in zip(ranks, self._outcomes.each, strict=True):  # the verdict will want later stacks
            copy.returncode = outcome.returncode
        for node, answer in look.answers:
            for dump in answer.ranks:
                if dump.rank in node.ranks:
                    live.note_survivor(ranks[dump.rank], dump)
        if text := stalls.warning(ranks, only_a_mismatch=not look.is_due):
            pace.is_stalled = True
            limit = self._job.stall_timeout
            then = f"--stall-timeout ends it at {show_duration(limit)}" if limit else "The job runs on"
            self._exchange.emit(StallWarning(f"no progress for {show_duration(pace.idle)}: {text}. {then}.", True))
