"""Doing several blocking things side by side, from one of the agent's background threads.

concurrent.futures is of no use here. It and `logging` register hooks for `fork` as they are imported, and if the agent
is forking a rank at that moment, the hook for afterwards releases a lock that the one for before never took.
"""

from __future__ import annotations

import threading
from typing import Callable, Generic, Sequence, TypeVar

T = TypeVar("T")
R = TypeVar("R")


class Task(Generic[R]):
    """Work that starts at once, on a thread which does not hold up the agent's exit."""

    def __init__(self, work: Callable[..., R], *args: object) -> None:
        self._results: list[R] = []
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._run, args=(work, args), daemon=True)
        self._thread.start()

    def _run(self, work: Callable[..., R], args: tuple[object, ...]) -> None:
        try:
            self._results.append(work(*args))
        except Exception as error:
            self._error = error

    def result(self) -> R:
        """Wait for the work, and return what it returned or raise what it raised."""
        self._thread.join()
        if self._error:
            raise self._error
        return self._results[0]


def map_side_by_side(function: Callable[[T], R], items: Sequence[T], most_threads: int = 64) -> list[R]:
    """Return the function's result for each item, in their order."""
    pending, results = iter(range(len(items))), {}

    def work() -> None:
        for place in pending:  # the threads share the iterator, so each takes the next item that is left
            results[place] = function(items[place])

    for task in [Task(work) for _ in items[:most_threads]]:
        task.result()
    return [results[place] for place in range(len(items))]


def or_none(work: Callable[[], R]) -> Callable[[], R | None]:
    """Wrap a look at the hardware so that it gives None where it would raise. No job should end for want of one."""

    def guarded() -> R | None:
        try:
            return work()
        except Exception:
            return None

    return guarded
