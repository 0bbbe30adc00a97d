"""A running count of how the processes of one stage have ended."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping

from ..diagnosis.outcome import Fate
from ..node.wire.protocol import Message
from ..results import Verdict
from ..text.ranges import fold, fold_numbers
from ..text.words import show_duration
from .exchange import Exchange

WORTH_A_WORD = 3.0  # a wait that is longer than this is explained


class Tally:
    """An exception is evidence, but only an exit status is a failure: the script may yet save and exit with 0.

    The diagnosis is imported at the first exception, so that a healthy job never waits for it.
    """

    def __init__(self, fates: list[Fate]) -> None:
        self.fates = fates
        self.exited = 0
        self.silent = len(fates)  # those that have neither raised nor exited
        self.failures = 0
        # When we heard of each, in order.
        self.errors: dict[Fate, float] = {}
        self.own_errors: dict[Fate, float] = {}
        self.timeouts: dict[Fate, float] = {}
        self.finishing: dict[Fate, float] = {}  # those that have raised, and not yet exited
        self._explained = False
        self._order = 0
        self._shared: dict[str, str] = {}

    def record(self, fate: Fate, message: Message, now: float) -> None:
        if fate.returncode is not None:
            return
        if not fate.order:
            self._order += 1
            self.silent -= 1
            fate.order = self._order
        if message["type"] == "raised":
            fate.raised = True
            self.finishing[fate] = now
        else:
            self.exited += 1
            fate.returncode, fate.stopped = message["returncode"], message["stopped"]
            fate.cut_short = message["cut_short"]
            self.finishing.pop(fate, None)
        if message["evidence"] and not fate.cause:
            self._diagnose(fate, message["evidence"], now)
        if fate.returncode == 0:
            fate.cause = None
            for heard in (self.errors, self.own_errors, self.timeouts):
                heard.pop(fate, None)
        elif fate.returncode and fate.cause:
            self.failures += 1

    def _diagnose(self, fate: Fate, evidence: Message, now: float) -> None:
        from ..diagnosis import cause, rules

        found = cause.diagnose(fate.returncode, evidence, fate.host)
        if fate.rank < 0 or len(self.fates) == 1:  # it has no peer to be a victim of
            found = found._replace(blame=rules.OWN)
        if found.traceback:  # ten thousand ranks mostly have the same one
            found = found._replace(traceback=self._shared.setdefault(found.traceback, found.traceback))
        fate.cause = found
        self.errors[fate] = now
        if found.blame == rules.OWN:
            self.own_errors[fate] = now
        elif found.blame == rules.TIMED_OUT:
            self.timeouts[fate] = now

    def explain_wait(self, exchange: Exchange, grace: float) -> float:
        """Say once that a process which raised is still at work. Return when to call again."""
        if self._explained or not self.finishing:
            return math.inf
        due = next(iter(self.finishing.values())) + WORTH_A_WORD
        if exchange.now < due:
            return due
        self._explained = True
        what = "its excepthook, threads and atexit handlers"
        exchange.say(f"{_name(self.finishing)} raised; waiting up to {show_duration(grace)} (--grace) for {what}")
        return math.inf

    def name_running(self, hosts: Collection[str]) -> str:
        return _name([fate for fate in self.fates if fate.returncode is None and fate.host in hosts])

    def name_cut_short(self) -> str:
        return _name([fate for fate in self.fates if fate.cut_short])

    def verdict(self, stage: str, dumps: Mapping[int, Message] | None = None, silence: float | None = None) -> Verdict:
        from ..diagnosis import blame, stacks

        seen = {rank: stacks.from_dump(dump) for rank, dump in (dumps or {}).items()}
        if silence is not None and not self.errors:
            return blame.hang(self.fates, seen, silence)
        return blame.failure(self.fates, stage, seen)


def _name(fates: Collection[Fate]) -> str:
    if not fates:
        return ""
    ranks = [fate.rank for fate in fates if fate.rank >= 0]
    who = f"rank{'s' if ranks[1:] else ''} {fold_numbers(ranks)}" if ranks else "preprocessing"
    return f"{who} on {fold(dict.fromkeys(fate.host for fate in fates))}"
