"""Building one rank's row of `launch top`, in the agent, from the rank's recent samples, its memory and its GPU."""

from __future__ import annotations

from ..wire.progress import Reading
from .history import History


def reading(rank: int, memory: int | None, history: History | None, gpu: tuple[float, int] | None) -> Reading:
    """Return the row. `gpu` is its GPU's share of use and bytes of memory. What is not known is None."""
    sample = history.latest if history else None
    return Reading(
        rank=rank,
        steps=sample.steps if sample else None,
        steps_per_second=history.rate() if history else None,
        waiting=history.waiting() if history else None,
        memory=memory,
        gpu_use=gpu[0] if gpu else None,
        gpu_memory=gpu[1] if gpu else None,
        at=sample.at or None if sample else None,
        split=history.recent_split() if history else None,
    )
