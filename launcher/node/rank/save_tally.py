"""Counting a rank's checkpoints and their time, from the watcher's glances.

A script may go on with a checkpoint right in its training loop, as by an upload or a barrier after torch.save. No stack
shows that. So the next few lines are *guessed* to belong to it, unless they are seen to run in other steps too.
"""

from __future__ import annotations

from .phases import COMMUNICATION, OTHER, Sighting

_LEAST_PLAIN_GLANCES, _MOST_PLAIN_STACKS, _MOST_LINES = 10, 1024, 256


class SaveTally:
    """All glances that find the rank saving between two steps are one checkpoint."""

    def __init__(self) -> None:
        self._count = self._first_step = self._last_step = self._plain_glances = 0
        self._first_at = self._last_at = self._seconds = self._own_seconds = self._guessed_seconds = 0.0
        self._by_line: dict[str, float] = {}
        self._plain_stacks: set[str] = set()  # those of steps without a call of torch.save in the loop

    def may_go_on_saving(self, seen: Sighting, next_lines: tuple[str, ...]) -> bool:
        """Guess at a glance. `next_lines` follow the loop's call of torch.save, if this step has had one."""
        if not next_lines:
            self._plain_glances += 1
            if len(self._plain_stacks) < _MOST_PLAIN_STACKS:
                self._plain_stacks.add(seen.stack)
            return False
        if seen.phase not in (OTHER, COMMUNICATION) or seen.runs_torch or self._plain_glances < _LEAST_PLAIN_GLANCES:
            return False
        line = next((each for each in seen.stack.split(";") if each in next_lines), None)
        return line is not None and not any(line in stack for stack in self._plain_stacks)

    def note(self, step: int, since: float) -> None:
        """Note that a checkpoint is under way after this step, and was not yet at the time `since`."""
        if step != self._last_step:
            self._count, self._last_step, self._last_at = self._count + 1, step, since
            self._first_step, self._first_at = self._first_step or step, self._first_at or since

    def add(self, at: str, seconds: float, is_waiting: bool, is_a_guess: bool) -> None:
        self._seconds += seconds
        self._own_seconds += 0 if is_waiting else seconds
        self._guessed_seconds += seconds if is_a_guess else 0
        if at in self._by_line or len(self._by_line) < _MOST_LINES:
            self._by_line[at] = self._by_line.get(at, 0) + seconds

    def fields(self, step: int) -> dict[str, object] | None:
        """Return the fields of a `Saves`, once there have been two, and while none is under way."""
        if self._count < 2 or step == self._last_step:
            return None
        return {
            "count": self._count,
            "seconds": self._seconds,
            "own_seconds": self._own_seconds,
            "seconds_between": (self._last_at - self._first_at) / (self._count - 1),
            "steps_between": (self._last_step - self._first_step) / (self._count - 1),
            "at": max(self._by_line, key=self._by_line.__getitem__),
            "is_a_guess": self._guessed_seconds > self._seconds / 2,
        }
