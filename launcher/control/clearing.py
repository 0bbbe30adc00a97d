"""Ending every process of a stage on every host, with time for each to save its work."""

from __future__ import annotations

import math
import signal
from collections.abc import Callable

from ..diagnosis.hosts import Problem
from ..hosts.ranges import fold
from ..job import Job
from ..values import show_duration
from .exchange import Exchange, Step
from .roster import Node
from .tally import WORTH_A_WORD, Tally

FENCE = 6.0  # by then a host that lost its link has ended its ranks, even with a stuck agent


class Clearing:
    def __init__(self, exchange: Exchange, job: Job, lose: Callable[[int, Problem, float], None]) -> None:
        self._exchange, self._job, self._lose = exchange, job, lose
        self.hurry = False
        self.scheduler_limit = math.inf  # how long a scheduler that has sent TERM leaves us
        self.remarks: list[str] = []  # for the attempt's verdict

    def grace(self) -> float:
        stop = self._exchange.stop
        by_scheduler = stop and stop.signal == signal.SIGTERM
        return 0 if self.hurry else min(self._job.grace, self.scheduler_limit if by_scheduler else math.inf)

    def clear(self, tally: Tally, as_asked: bool = False, at_most: float = math.inf) -> Step[None]:
        """Wait until all are gone. With `as_asked`, the ranks get the signal that the user's request stands for."""
        exchange, stop, job = self._exchange, self._exchange.stop, self._job
        asked_with = stop.signal if stop and as_asked else 0
        verbatim = asked_with in job.dialect.stop_signals
        number = asked_with if verbatim or asked_with == signal.SIGINT else signal.SIGTERM
        grace, began = min(self.grace(), at_most), exchange.now
        order = {"type": "stop", "grace": grace, "signal": int(number), "term_if_handled": not verbatim}
        replies = exchange.expect(dict.fromkeys(exchange.roster.active, order), "idle")
        asked = list(exchange.pending)
        kill_at, limit = began + grace, began + grace + job.node_timeout + 30
        speak_at = math.inf if as_asked or grace <= WORTH_A_WORD else began + WORTH_A_WORD
        while exchange.pending and exchange.now < limit:
            if exchange.now + self.grace() < kill_at:  # a second Ctrl-C, or the scheduler's own TERM
                kill_at = exchange.now + self.grace()
                for node in exchange.pending:
                    exchange.send(node, "stop", grace=self.grace(), signal=int(number), term_if_handled=False)
            if self.hurry:
                limit = min(limit, exchange.now + 3)
            if exchange.now >= speak_at:
                speak_at = math.inf
                if who := tally.name_running({node.label for node in exchange.pending}):
                    exchange.say(f"waiting up to {show_duration(grace)} (--grace) for {who} to save and exit")
            yield from exchange.pause(min(limit, speak_at), stoppable=False)
        for node in list(exchange.pending):
            self._lose(node.index, Problem("host-lost", "it did not confirm that its ranks had ended"), exchange.now)
        if (who := tally.name_cut_short()) and grace and not self.hurry:
            unfinished = "what it was saving may be incomplete. Raise --grace"
            self._remark(f"{who} had not exited when the grace ran out, and got SIGKILL: {unfinished}")
        if silent := [node.label for node in asked if node not in replies]:
            within = show_duration(job.node_timeout + FENCE)
            self._remark(f"{fold(silent)} did not confirm the stop; if alive, it ends its ranks within {within}")
        for node, reply in replies.items():
            self._note_survivors(node, reply["survivors"])

    def _note_survivors(self, node: Node, pids: list[int]) -> None:
        if pids:
            cause = f"pid {', '.join(map(str, pids[:8]))} cannot be killed, and may still hold a GPU"
            node.problem = node.problem or Problem("check-failed", cause, "Look for a hung driver or mount there.")
            self._remark(f"on {node.label}, {cause}")

    def _remark(self, text: str) -> None:
        self.remarks.append(text)
        self._exchange.say(text, warning=True)
