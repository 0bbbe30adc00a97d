"""A running count of how the processes of one stage have ended."""

from __future__ import annotations

from collections.abc import Mapping

from ..diagnosis.fate import Fate
from ..node.protocol import Message
from ..results import Verdict


class Tally:
    """The diagnosis is imported at the first failure, so that a healthy job never waits for it."""

    def __init__(self, fates: list[Fate]) -> None:
        self.fates = fates
        self.exited = 0
        self.silent = len(fates)  # those that have neither raised nor exited
        self.failures = 0
        self.first_failure = self.last_own = self.first_timeout = -1.0
        self._order = 0
        self._shared: dict[str, str] = {}

    def record(self, fate: Fate, message: Message, now: float) -> None:
        if fate.returncode is not None:
            return
        if not fate.order:
            self._order += 1
            self.silent -= 1
            fate.order = self._order
        if message["type"] == "raised":
            fate.raised = True
        else:
            self.exited += 1
            fate.returncode, fate.stopped = message["returncode"], message["stopped"]
        if message["evidence"] and not fate.cause:
            from ..diagnosis import cause, rules

            found = cause.diagnose(fate.returncode, message["evidence"], fate.host)
            if fate.rank < 0 or len(self.fates) == 1:  # it has no peer to be a victim of
                found = found._replace(blame=rules.OWN)
            if found.traceback:  # ten thousand ranks mostly have the same one
                found = found._replace(traceback=self._shared.setdefault(found.traceback, found.traceback))
            fate.cause = found
            self.failures += 1
            if self.first_failure < 0:
                self.first_failure = now
            if found.blame == rules.OWN:
                self.last_own = now
            elif found.blame == rules.TIMED_OUT and self.first_timeout < 0:
                self.first_timeout = now

    def verdict(self, stage: str, dumps: Mapping[int, Message] | None = None, silence: float | None = None) -> Verdict:
        from ..diagnosis import blame, stacks

        seen = {rank: stacks.from_dump(dump) for rank, dump in (dumps or {}).items()}
        if silence is not None and not self.failures:
            return blame.hang(self.fates, seen, silence)
        return blame.failure(self.fates, stage, seen)
