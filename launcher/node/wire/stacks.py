"""Keeping a tally of stacks small. A tally has the seconds that were spent in each stack, as for a flame graph."""

from __future__ import annotations

import zlib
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

    Stacks with little time are pooled with their neighbours in alphabetical order, which share most of their frames.
    One of each pool gets all its time, and is drawn by its own time. So no frame gains or loses on average.
    """
    if len(tally) <= most:
        return dict(tally)
    portion, kept, drawn, pooled = sum(tally.values()) / most, {}, "", 0.0
    for stack, seconds in sorted(tally.items()):
        if seconds >= portion:
            kept[stack] = seconds
            continue
        if pooled >= portion or (pooled and drawn.partition(";")[0] != stack.partition(";")[0]):
            kept[drawn], pooled = pooled, 0.0
        pooled += seconds
        # A checksum stands in for `random`, whose import hooks into fork: see system/threads.py.
        if zlib.crc32(f"{portion}{stack}".encode(errors="replace")) / 2**32 * pooled <= seconds:
            drawn = stack
    if pooled:
        kept[drawn] = pooled
    return kept
