"""A rank's *landmarks*: the moments in each step that a hook sees, which cut its time into exactly timed *legs*.

probes/timing.py notes them on the script's own thread, and time_split.py reads them on the watcher's.
"""

from __future__ import annotations

from _collections import deque  # type: ignore[import-not-found]
from time import monotonic

# The legs, by what begins them: the script; a fetch from a DataLoader; its end; a backward pass; an optimizer's turn;
# its end. Each lasts until the next landmark, whichever that is.
START, FETCH, AFTER_A_FETCH, BACKWARD, TURN, AFTER_A_TURN = range(6)


class Landmarks:
    def __init__(self) -> None:
        self.loop: frozenset[tuple[str, str]] = frozenset()  # the files and names of the functions that lead to a step
        # Of the last call of torch.save: the count of steps then; the file and name of the user's function that made
        # it; or if that is the training loop, the lines that follow the call.
        self.save: tuple[int, tuple[str, str] | None, tuple[str, ...]] = -1, None, ()
        self._seconds = [0.0] * 6  # of each leg
        # Each of the latest has its time, the leg that it begins, and all the seconds of that leg until then.
        self._latest: deque[tuple[float, int, float]] = deque([(monotonic(), START, 0.0)], maxlen=64)

    def begin(self, leg: int) -> None:
        now, (since, last_leg, _) = monotonic(), self._latest[-1]
        self._seconds[last_leg] += now - since
        self._latest.append((now, leg, self._seconds[leg]))

    def has_had(self, leg: int) -> bool:
        return self._seconds[leg] > 0

    def at(self, moment: float) -> tuple[int, float, int | None]:
        """Return the leg at a recent moment, all its seconds until then, and the leg after it if that has begun."""
        following, last = None, self._latest[-1]
        # The other thread may add to the deque, so a search goes through a copy.
        for since, leg, seconds in (last,) if last[0] <= moment else reversed(tuple(self._latest)):
            if since <= moment:
                return leg, seconds + moment - since, following
            following = leg
        return leg, seconds, None
