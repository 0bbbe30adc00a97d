"""Keeping the garbage collector from running on the threads that we add to a rank (responder.py).

A collection would run the script's finalizers there, and before 3.11.9 could deadlock in `sys._current_frames`:
https://github.com/python/cpython/issues/106883. Scripts switch the collector on and off themselves, so this changes its
threshold instead.

Making a list, a tuple or an exception is what starts a collection. So between two pauses a thread makes none: it may
wait in a read or for a lock, but not in a poll, which returns a list.
"""

from __future__ import annotations

import os
from _thread import allocate_lock
from gc import get_threshold, set_threshold

_NEVER = (0,)  # a threshold of 0 turns collection off. The tuple is made here so that the call need not make one


class CollectorPause:
    """A time without collections, from `begin` to `end`. One thread at a time is in it, so it is also a lock.

    It is not a context manager, since `with` makes objects.
    """

    def __init__(self) -> None:
        self._lock = allocate_lock()
        self._saved_threshold = 0
        self._spare_tuple: tuple[int, ...] | None = get_threshold()
        os.register_at_fork(after_in_child=self._restore)

    def begin(self) -> None:
        self._lock.acquire()
        # `get_threshold` returns a new tuple, which could start a collection. So free the previous one first: Python
        # reuses it, and does not count that as an allocation.
        self._spare_tuple = None
        self._spare_tuple = get_threshold()
        self._saved_threshold = self._spare_tuple[0]
        set_threshold(*_NEVER)

    def end(self) -> None:
        self._restore()
        self._lock.release()

    def _restore(self) -> None:
        # A threshold that the script has set meanwhile is left alone.
        if self._saved_threshold and not get_threshold()[0]:
            set_threshold(self._saved_threshold)
        self._saved_threshold = 0
