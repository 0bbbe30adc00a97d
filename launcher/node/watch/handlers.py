"""Checking early whether the ranks would survive the signal with which `--requeue` warns of the time limit.

A rank with no handler dies of it, unsaved, hours later. So the agent looks at the ranks' handlers with each heartbeat,
and warns the user as soon as training has begun without one.
"""

from __future__ import annotations

import signal

from ..system import signal_masks
from ..wire.outbox import Outbox

_FIRST_STEP_TIMEOUT = 60.0  # by its first step a script has its handlers; one that shows none gets this long
_ADVICE_FOR_PYTHON = (
    "In every rank, set a flag from signal.signal(signal.{}, ...), and checkpoint once it is set. Lightning installs"
    " none here: it needs a callback that does so, and fit(ckpt_path=...), as in launch's examples/with_lightning.py"
)
_ADVICE_FOR_A_WRAPPER = "Only the program that launch starts gets it: in a shell script, start the training with exec"


class HandlerCheck:
    """The check for one attempt. It warns once, and says so if the handlers appear after all."""

    def __init__(self, outbox: Outbox, number: int, is_python: bool) -> None:
        self._is_python = is_python
        self._outbox, self._number, self._name = outbox, number, signal.Signals(number).name
        self._due_at = outbox.loop.now + _FIRST_STEP_TIMEOUT
        self._warned = False
        self._good_looks = 0

    def look(self, pids: list[int], has_stepped: bool) -> None:
        """Look at these ranks. It takes two good looks to settle, since a new rank has the agent's handlers
        at first.
        """
        if self._good_looks == 2 or not pids:
            return
        all_handle_it = not any(signal_masks.would_die_of(pid, self._number) for pid in pids)
        self._good_looks = self._good_looks + 1 if all_handle_it else 0
        if self._good_looks == 2 and self._warned:
            self._outbox.note(f"its ranks now handle {self._name}")
        elif not (all_handle_it or self._warned) and (has_stepped or self._outbox.loop.now > self._due_at):
            self._warned = True
            self._outbox.note(
                f"a rank has no handler for {self._name}, so --requeue's warning would kill it before it saves. "
                + (_ADVICE_FOR_PYTHON.format(self._name) if self._is_python else _ADVICE_FOR_A_WRAPPER),
                warning=True,
            )
