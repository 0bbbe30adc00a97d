"""Adding up a rank's samples to the `Split` of its time. It runs in the agent.

The glances see only the CPU. Where a GPU has gone on working while the rank waited for a batch, that time was not lost,
and is moved from data to compute here.
"""

from __future__ import annotations

from typing import Iterable

from ..rank.phases import COMMUNICATION, COMPUTE, DATA, OTHER, PHASES
from ..wire.progress import Sample, Split

_TIMED_ENOUGH = 0.6  # of the time in data, for the fetches that were timed on the GPU to speak for all of it
_SLIGHT_SHARE = 0.03  # of the time. What the GPU may hide of less than this is not worth a word


class Totals:
    def __init__(self, samples: Iterable[Sample] = ()) -> None:
        self._seconds = dict.fromkeys(PHASES, 0.0)
        self._timed_seconds = self._idle_seconds = 0.0
        self._on_a_gpu = self._lacks_communication = False
        for sample in samples:
            self.add(sample)

    def add(self, sample: Sample) -> None:
        for phase in PHASES if sample.spent else ():
            self._seconds[phase] += sum((sample.spent or {}).get(phase, {}).values())
        if sample.fetching:
            self._timed_seconds += sample.fetching.timed_seconds
            self._idle_seconds += sample.fetching.idle_seconds
        self._on_a_gpu |= sample.on_a_gpu
        self._lacks_communication |= sample.has_peers and not sample.sees_waiting

    @property
    def lost_share_of_data(self) -> float | None:
        """Return how much of the time in data is lost, or None if a GPU may hide any of it."""
        if not self._on_a_gpu:
            return 1
        is_known = self._timed_seconds > _TIMED_ENOUGH * self._seconds[DATA]
        return self._idle_seconds / self._timed_seconds if is_known else None

    def split(self) -> Split | None:
        seconds, lost_share = dict(self._seconds), self.lost_share_of_data
        if not (total := sum(seconds.values())):
            return None
        hidden = 0 if lost_share is None else seconds[DATA] * (1 - lost_share)
        seconds[DATA] -= hidden
        seconds[COMPUTE] += hidden + (seconds.pop(COMMUNICATION) if self._lacks_communication else 0)
        doubtful = [DATA] * (lost_share is None) + [OTHER] * self._on_a_gpu
        unsure = [phase for phase in doubtful if seconds[phase] >= _SLIGHT_SHARE * total]
        return Split({phase: round(each, 3) for phase, each in seconds.items()}, unsure)
