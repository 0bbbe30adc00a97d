"""Until when an agent may keep its ranks. No I/O, and time is an argument.

A beat that only said "carry on" could be held up in the network, and prolong an agent's life after we had given it
up. So each beat names a moment on the agent's own clock, which we know from the readings in its beats.
"""

from __future__ import annotations

import math

_DRIFT = 0.001  # the most by which two clocks' rates differ


class Lease:
    def __init__(self) -> None:
        self._ahead = -math.inf  # the agent's clock is at least this far ahead of ours
        self._updated = 0.0
        self._unanswered_pauses = 0
        self._paused = False

    @property
    def open_ended(self) -> bool:
        """Tell whether Ctrl-Z may have lifted the agent's deadline."""
        return self._paused or self._unanswered_pauses > 0

    def asked_to_pause(self) -> None:
        self._unanswered_pauses += 1

    def heard_pause(self) -> None:
        self._unanswered_pauses = max(self._unanswered_pauses - 1, 0)
        self._paused = True

    def heard_beat(self, their_clock: float, paused: bool, our_clock: float) -> None:
        """A reading that waited behind output is stale, so the best one so far counts."""
        self._ahead = max(their_clock - our_clock, self._ahead - _DRIFT * (our_clock - self._updated))
        self._updated, self._paused = our_clock, paused

    def until(self, our_clock: float) -> float:
        """Translate a moment to the agent's clock, erring early."""
        return max(our_clock + self._ahead, 0)
