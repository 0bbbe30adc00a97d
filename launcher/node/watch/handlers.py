"""Checking early whether the ranks would survive the signal with which `--requeue` warns of the time limit.

A rank with no handler dies of it, unsaved, hours later. So the agent looks at the ranks' handlers with each heartbeat,
and warns the user as soon as training has begun without one.
"""

from __future__ import annotations

import signal

from ..system import signal_masks
from ..wire.outbox import Outbox

# A script should have its handlers by its first training step. If no step is seen, the warning comes after this many
# seconds instead.
_FIRST_STEP_TIMEOUT = 60.0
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
        self._warn_after = outbox.loop.now + _FIRST_STEP_TIMEOUT
        self._warned = False
        self._passes_in_a_row = 0

    def look(self, pids: list[int], has_stepped: bool) -> None:
        """Check whether all these ranks handle the signal, and warn if training has begun and one does not.

        Checking ends after two passes in a row. One is not enough, since a rank that has just been forked still has the
        agent's handlers.
        """
        if self._passes_in_a_row == 2 or not pids:
            return
        all_handle_it = not any(signal_masks.would_die_of(pid, self._number) for pid in pids)
        self._passes_in_a_row = self._passes_in_a_row + 1 if all_handle_it else 0
        if self._passes_in_a_row == 2 and self._warned:
            self._outbox.note(f"its ranks now handle {self._name}")
        elif not (all_handle_it or self._warned) and (has_stepped or self._outbox.loop.now > self._warn_after):
            self._warned = True
            self._outbox.note(
                f"a rank has no handler for {self._name}, so --requeue's warning would kill it before it saves. "
                + (_ADVICE_FOR_PYTHON.format(self._name) if self._is_python else _ADVICE_FOR_A_WRAPPER),
                warning=True,
            )
