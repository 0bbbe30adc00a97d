"""Tracks an agent's clock, so that the controller can tell that agent until when it may keep its ranks running.

The controller and the agent on each host exchange heartbeats. An agent that hears none for too long stops its ranks. A
heartbeat that only said "carry on" could be held up in the network, and prolong the ranks' life after the controller
had given the host up. So each names a deadline on the agent's own clock, which is known from the readings in the
agent's heartbeats. This module does no I/O, and time is an argument.
"""

from __future__ import annotations

import math

_DRIFT = 0.001  # the most by which two clocks' rates differ


class Lease:
    """What the controller knows of one agent's clock, and of whether that agent's deadline is suspended."""

    def __init__(self) -> None:
        self._ahead = -math.inf  # the agent's clock is at least this far ahead of ours
        self._updated = 0.0  # when `_ahead` was last worked out, on our clock
        self._unanswered_pauses = 0  # requests to pause that the agent has not confirmed yet
        self._paused = False

    @property
    def open_ended(self) -> bool:
        """Tell whether Ctrl-Z may have lifted the agent's deadline."""
        return self._paused or self._unanswered_pauses > 0

    def asked_to_pause(self) -> None:
        """Note that the agent was asked to suspend its deadline, as the launcher is about to be stopped by Ctrl-Z."""
        self._unanswered_pauses += 1

    def heard_pause(self) -> None:
        self._unanswered_pauses = max(self._unanswered_pauses - 1, 0)
        self._paused = True

    def heard_beat(self, their_clock: float, paused: bool, our_clock: float) -> None:
        """Take in the clock reading of an agent's heartbeat.

        A reading that waited behind output is stale, so the best one so far counts, less what the clocks may have
        drifted.
        """
        self._ahead = max(their_clock - our_clock, self._ahead - _DRIFT * (our_clock - self._updated))
        self._updated, self._paused = our_clock, paused

    def until(self, our_clock: float) -> float:
        """Translate a moment on our clock to the agent's clock, erring early."""
        return max(our_clock + self._ahead, 0)
