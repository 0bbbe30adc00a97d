"""Waiting on the agent's event loop for a condition that no event announces, by checking it on a timer."""

from __future__ import annotations

from typing import Callable

from ..wire.loop import Loop


def poll_until(
    loop: Loop, is_met: Callable[[], bool], then: Callable[[], object], timeout: float, period: float
) -> None:
    """Call `then` as soon as the condition is met, which may be at once, or else after `timeout` seconds."""
    deadline = loop.now + timeout

    def check() -> None:
        if is_met() or loop.now >= deadline:
            then()
        else:
            loop.later(period, check)

    check()
