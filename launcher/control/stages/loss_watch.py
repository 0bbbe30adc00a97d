"""Looks for time that a running attempt loses to its data and its checkpoints, and reports that as findings.

It is part of the controller's state machine. The figures come with the hosts' pulses, and the rules are in
diagnosis/findings/.
"""

from __future__ import annotations

import math

from ...diagnosis import kinds
from ...diagnosis.findings import hunger, saving
from ...node.rank.phases import CHECKPOINT, DATA
from ...node.wire.from_agent import Pulse
from ...node.wire.progress import Hunger, Saving
from ..exchange import Exchange
from ..findings import Findings
from ..pace import Pace
from ..roster import Node
from ..usage import Usage

_PERIOD, _FRESH_SECONDS = 1.0, 5.0  # between two looks; for which a host's `Hunger` counts
# A wait for data is said once it has cost this share of the attempt's time, or these seconds. So a slow patch is not.
_SHARE_WORTH_A_WORD, _SECONDS_WORTH_A_WORD = 0.1, 120.0


class LossWatch:
    """Watches an attempt of `world` ranks."""

    def __init__(self, exchange: Exchange, world: int, pace: Pace, findings: Findings) -> None:
        self._exchange, self._world, self._pace, self._findings = exchange, world, pace, findings
        self._hungers: dict[str, tuple[Hunger, float]] = {}  # by host, with the time of its arrival
        self._savings: dict[str, Saving] = {}
        self._looked_at, self._lost_to_data = -math.inf, 0.0
        self._known_before = {finding.kind for finding in findings.all}

    def hear(self, node: Node, pulse: Pulse) -> None:
        now = self._exchange.now
        if pulse.hunger and pulse.hunger.waits and pulse.hunger.longest_waits:
            self._hungers[node.label] = pulse.hunger, now
        if pulse.saving and pulse.saving.saves.count and pulse.saving.saves.steps_between > 0:
            self._savings[node.label] = pulse.saving
        if (pulse.hunger or pulse.saving) and now >= self._looked_at + _PERIOD:
            self._look_at_the_data(now)
            self._look_at_the_checkpoints()
            self._looked_at = now

    def conclude(self, usage: Usage) -> None:
        """Drop what this attempt has found, if in the end it has lost little to that, as with a cold cache."""
        self._look_at_the_checkpoints()
        limits = (
            (kinds.WAITS_FOR_DATA, DATA, hunger.LEAST_LOSS),
            (kinds.SLOW_CHECKPOINTS, CHECKPOINT, saving.LEAST_LOSS),
        )
        for kind, phase, least_loss in limits:
            if kind.name not in self._known_before and usage.most_seconds_in(phase) < least_loss / 3 * self._seconds:
                self._findings.withdraw(kind, about=None)

    @property
    def _seconds(self) -> float:
        return self._pace.steps()[1]

    def _look_at_the_data(self, now: float) -> None:
        fresh = {host: each for host, (each, at) in self._hungers.items() if now < at + _FRESH_SECONDS}
        if found := hunger.starving(fresh, self._world):
            self._lost_to_data += found.loss * min(now - self._looked_at, _FRESH_SECONDS)
            lost = max(self._lost_to_data, found.loss * found.hunger.seconds)
            if lost >= min(_SHARE_WORTH_A_WORD * self._seconds, _SECONDS_WORTH_A_WORD):
                self._findings.report(hunger.finding(found, self._world))

    def _look_at_the_checkpoints(self) -> None:
        if finding := saving.finding(list(self._savings.values()), self._world):
            self._findings.report(finding)
