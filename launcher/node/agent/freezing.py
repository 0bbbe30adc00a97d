"""Fitting frozen code into the agent's stages: changed files are held back before processes start.

`node/freeze/holder.py` decides which. What the processes have written is reported before the agent says that they are
done, so that every host knows it before the next ones start.
"""

from __future__ import annotations

import time
from typing import Callable

from ..freeze.holder import Holder
from ..processes.command import memory_file
from ..wire import from_agent
from ..wire.frozen import ANY_JSON, CODE
from ..wire.outbox import Outbox
from ..wire.spec import Spec

_A_MOMENT, _STILL_IMPORTING = 0.5, 5.0


class Freezing:
    """One agent's `holder`, and the moments at which that is asked."""

    def __init__(self, spec: Spec, outbox: Outbox) -> None:
        self.holder = Holder(spec, outbox, memory_file())
        self._loop, self._is_a_program = outbox.loop, spec.mode == "program"
        self._is_the_first = True  # nothing of the job has started yet
        self._follows_preprocessing = bool(spec.prepare)
        self._briefed_at = time.monotonic()
        self._prepare: Callable[[], object] | None = None  # while it waits for the holder
        outbox.before_sending = self._before_sending
        self._asked_at = -_STILL_IMPORTING
        self._listen()

    def _listen(self) -> None:
        """Look for the ranks' questions. A process that has just asked about one module is likely to ask about more."""
        is_busy = self._loop.now < self._asked_at + _STILL_IMPORTING
        self._loop.later(0.01 if is_busy else 0.25, self._listen)
        if self.holder.answer_the_ranks():
            self._asked_at = self._loop.now

    def before_preparing(self, prepare: Callable[[], object]) -> None:
        """Call `prepare` once the holder has decided, unless that is called off meanwhile."""

        def decided(_: None) -> None:
            if self._prepare is prepare:
                self.holder.watch.begin(CODE, is_preparing=True)
                prepare()

        self._prepare = prepare
        self._loop.background(self._decide, decided)

    def call_off_preparing(self) -> None:
        self._prepare = None

    def before_an_attempt(self) -> None:
        """In a thread: have the holder decide."""
        self._is_the_first = self._is_the_first and not self._follows_preprocessing  # perhaps on another host
        self._decide()

    def _decide(self) -> None:
        """The job's first processes do not wait for the copy, nor even for a comparison if they start at once."""
        is_the_first, self._is_the_first = self._is_the_first, False
        if not is_the_first or time.monotonic() > self._briefed_at + _A_MOMENT:
            self.holder.decide(may_wait=not is_the_first)

    def ranks_start(self) -> None:
        # Python's writes are seen, which leaves only those of native code. Of a program, none are.
        self.holder.watch.begin(CODE if self._is_a_program else ANY_JSON)

    def _before_sending(self, message: from_agent.Message) -> None:
        if isinstance(message, (from_agent.Prepared, from_agent.Idle)):
            self.holder.watch.end(has_run=not (isinstance(message, from_agent.Prepared) and message.skipped))
            self.holder.report()
