"""Keeping a tally of stacks small. A tally has the seconds that were spent in each stack, as for a flame graph."""

from __future__ import annotations

from typing import Mapping


def add_to(tally: dict[str, float], more: Mapping[str, float], most: int) -> None:
    """Add one tally to another, and thin that to `most` stacks once it has twice as many."""
    for stack, seconds in more.items():
        tally[stack] = tally.get(stack, 0) + seconds
    if len(tally) > 2 * most:
        kept = thinned(tally, most)
        tally.clear()
        tally.update(kept)


def thinned(tally: Mapping[str, float], most: int) -> dict[str, float]:
    """Return about `most` stacks or fewer, with the same seconds in all.

    A stack with little time gives that to its neighbour in alphabetical order, which shares most of its frames. So the
    time below any frame stays right to within a small part of the whole.
    """
    if len(tally) <= most:
        return dict(tally)
    portion, kept, carried = sum(tally.values()) / most, {}, 0.0
    for stack, seconds in sorted(tally.items()):
        if seconds >= portion:
            kept[stack] = seconds
        else:
            carried, last = carried + seconds, stack
            if carried >= portion:
                kept[stack], carried = carried, 0.0
    if carried:
        kept[last] = carried
    return kept
