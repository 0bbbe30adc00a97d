"""Looks for time that a running attempt loses to its data and its checkpoints, and reports that as findings.

It is part of the controller's state machine. The figures come with the hosts' pulses, and the rules are in
diagnosis/findings/.
"""

from __future__ import annotations

import math

from ...diagnosis import kinds
from ...diagnosis.findings import hunger, saving
from ...node.wire.from_agent import Pulse
from ...node.wire.progress import Hunger, Saving
from ...results import Finding
from ..exchange import Exchange
from ..findings import Findings
from ..pace import Pace
from ..roster import Node

_PERIOD, _FRESH_SECONDS = 1.0, 5.0  # between two looks; for which a host's `Hunger` counts
# A wait for data is said once it has cost this share of the attempt's time, or these seconds. So a slow patch is not.
_SHARE_WORTH_A_WORD, _SECONDS_WORTH_A_WORD = 0.1, 120.0


class LossWatch:
    """Watches an attempt of `world` ranks."""

    def __init__(self, exchange: Exchange, world: int, pace: Pace, findings: Findings) -> None:
        self._exchange, self._world, self._pace, self._findings = exchange, world, pace, findings
        self._hungers: dict[str, tuple[Hunger, float]] = {}  # by host, with the time of its arrival
        self._savings: dict[str, Saving] = {}
        self._looked_at = self._starved_at = -math.inf
        self._starved_for = self._lost_to_data = 0.0  # seconds
        self._starving: hunger.Starving | None = None  # the first look with most ranks
        self._known_before = {finding.kind for finding in findings.all}

    def hear(self, node: Node, pulse: Pulse) -> None:
        now = self._exchange.now
        if pulse.hunger and pulse.hunger.waits and pulse.hunger.longest_waits:
            self._hungers[node.label] = pulse.hunger, now
        if pulse.saving and pulse.saving.saves.count and pulse.saving.saves.steps_between > 0:
            self._savings[node.label] = pulse.saving
        if (pulse.hunger or pulse.saving) and now >= self._looked_at + _PERIOD:
            self._look_at_the_data(now)
            if self._lost_to_saving() >= saving.LEAST_LOSS:
                self._findings.report(self._slow_checkpoints())
            self._looked_at = now

    def conclude(self) -> None:
        """Give the findings the figures of the whole attempt. Drop one that has cost little, as a cold cache does."""
        loss = self._lost_to_saving()
        if loss >= saving.LEAST_LOSS:
            self._findings.report(self._slow_checkpoints())
        if loss >= saving.LEAST_LOSS / 3:
            self._findings.revise(self._slow_checkpoints())
        else:
            self._withdraw(kinds.SLOW_CHECKPOINTS)
        if found := self._starving:
            loss = self._lost_to_data / max(self._seconds, self._starved_for)
            if loss >= hunger.LEAST_LOSS / 3:
                self._findings.revise(hunger.finding(found._replace(loss=loss), self._world))
            else:
                self._withdraw(kinds.WAITS_FOR_DATA)

    @property
    def _seconds(self) -> float:
        """Those from the first step to the latest, or without steps, from the first progress."""
        return self._pace.steps()[1] or self._pace.moved_at - (self._pace.first_at or 0)

    def _withdraw(self, kind: kinds.Kind) -> None:
        if kind.name not in self._known_before:
            self._findings.withdraw(kind, about=None)

    def _look_at_the_data(self, now: float) -> None:
        fresh = {host: each for host, (each, at) in self._hungers.items() if now < at + _FRESH_SECONDS}
        if found := hunger.starving(fresh, self._world):
            # The figures cover a stretch of time, of which a part may have been counted before.
            seconds = min(now - self._starved_at, found.hunger.seconds)
            self._starved_for += seconds
            self._lost_to_data += found.loss * seconds
            # Hosts begin and cease to report at different moments, so a look may lack some of their ranks.
            is_complete = bool(self._starving and len(found.ranks) <= len(self._starving.ranks))
            self._starving, self._starved_at = self._starving if is_complete else found, now
            if (is_complete or len(found.ranks) == self._world) and self._lost_to_data >= min(
                _SHARE_WORTH_A_WORD * self._seconds, _SECONDS_WORTH_A_WORD
            ):
                self._findings.report(hunger.finding(self._starving or found, self._world))

    def _lost_to_saving(self) -> float:
        savings = list(self._savings.values())
        return saving.loss_to(saving.slowest_of(savings).saves, self._seconds) if savings else 0

    def _slow_checkpoints(self) -> Finding:
        return saving.finding(list(self._savings.values()), self._world, self._lost_to_saving())
