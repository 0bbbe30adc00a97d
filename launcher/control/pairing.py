"""Picks the pairs of hosts whose links the deep check (stages/deep_check.py) tests with an all-reduce.

The pairs come in rounds. Those of one round run at the same time, so no host is in two of them.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")
FULL_MESH = 8  # up to this many hosts, every pair is tested


def rounds(hosts: Sequence[T]) -> list[list[tuple[T, T]]]:
    """Return the pairs to test, round by round.

    Each round pairs the hosts whose indexes differ by one XOR mask. For a few hosts every mask is used, which gives
    every pair. For more, only masks of a single bit are, so the number of rounds grows with the logarithm.
    """
    bits = max(len(hosts) - 1, 0).bit_length()
    masks = range(1, 1 << bits) if len(hosts) <= FULL_MESH else [1 << bit for bit in range(bits)]
    found = []
    for mask in masks:
        pairs = [(place, place ^ mask) for place in range(len(hosts)) if place < place ^ mask < len(hosts)]
        found.append([(hosts[one], hosts[other]) for one, other in pairs])
    # One more round pairs the remaining neighbours, as in a ring. It also gives the last host a second partner.
    if len(hosts) > FULL_MESH:
        found.append([(hosts[place], hosts[place + 1]) for place in range(1, len(hosts) - 1, 2)])
    return [each for each in found if each]


def at_once(pairs: Iterable[tuple[T, T]]) -> list[tuple[T, T]]:
    """Return those of the pairs that fit in one round. Of two with a host in common, the earlier one is taken."""
    taken: set[T] = set()
    found = []
    for pair in pairs:
        if taken.isdisjoint(pair):
            taken.update(pair)
            found.append(pair)
    return found
