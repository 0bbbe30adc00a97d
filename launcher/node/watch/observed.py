"""Folding what a node's ranks have observed into one message, in which ranks that have seen the same share an entry."""

from __future__ import annotations

from ..wire.observations import Observation, Observations
from ..wire.records import dumps

_MOST_ENTRIES = 4096  # that wait to be sent


class Observed:
    """The observations that have yet to go to the controller."""

    def __init__(self) -> None:
        self._entries: dict[tuple[str, str], Observation] = {}  # by their sort and their content

    def add(self, rank: int, observations: Observations) -> None:
        for sort, entries in vars(observations).items():
            for entry in entries:
                key = sort, dumps(entry)
                if key in self._entries or len(self._entries) < _MOST_ENTRIES:
                    folded = self._entries.setdefault(key, entry)
                    folded.ranks = [*folded.ranks, rank]

    def take(self) -> Observations | None:
        by_sort: dict[str, list[Observation]] = {}
        for (sort, _), entry in self._entries.items():
            by_sort.setdefault(sort, []).append(entry)
        self._entries = {}
        return Observations(**by_sort) if by_sort else None  # type: ignore[arg-type]
