"""What the recorder takes over from the last run of the same `--prepare` command.

A command may answer from a cache of its own, and then does not read what went into that. So the inputs of an earlier
run still count. If one has changed and is not read again, the result is probably stale, which the user has to hear.
"""

from __future__ import annotations

import os

from ..observe.uses import Uses, sight_of
from ..system.procs import read_link
from . import facts, outputs, path_kinds, states
from .conclusions import fact_of
from .facts import Fact, Heading

_CARRIED_OVER = (facts.FILE, facts.ABSENT, facts.PRESENT, facts.LINK, facts.LISTING, facts.MODULES, facts.MADE)
_OF_ONE_PATH = (facts.FILE, facts.ABSENT, facts.PRESENT)


def _subject(fact: Fact) -> tuple[str, ...]:
    return facts.FILE if fact.kind in _OF_ONE_PATH else fact.kind, fact.path, fact.pattern


class EarlierRun:
    """The facts in a folder, before new work replaces them. Of another command's, only the outputs matter."""

    def __init__(self, state: str, command: str, present: states.Present) -> None:
        self._present = present
        heading, found = facts.read(state)
        self.outputs = outputs.earlier_ones(state, found)
        self._outputs = {fact.path: fact for fact in found if fact.kind == facts.OUTPUT}
        if not heading or heading.command != command:
            heading, found = None, []
        self.variables = heading.variables if heading else None
        self._not_read_again = set(heading.not_read_again if heading else ())
        self._facts = [fact for fact in found if fact.kind in _CARRIED_OVER and not fact.declared_by]

    def was_altered(self, output: Fact) -> bool:
        """Tell whether something else has changed an output since the earlier run."""
        return output.path in self._outputs and not self._holds(self._outputs[output.path])

    def _holds(self, fact: Fact) -> bool:
        return self._present.holds(fact, self._present.path_of(fact))

    def carry_over(
        self, new: list[Fact], uses: Uses, outputs: set[str], heading: Heading, has_succeeded: bool
    ) -> list[Fact]:
        """Return a run's facts together with the earlier ones. `outputs` has whole paths.

        This fills in the heading's `not_read_again` and `reused`. After a failure the earlier facts stay as they were,
        so that the next run still sees what has changed.
        """
        path_of, subjects = self._present.path_of, set(map(_subject, new))
        earlier = [fact for fact in self._facts if path_of(fact) not in outputs and not uses.is_own(path_of(fact))]
        unread = [fact for fact in earlier if fact.was_opened and fact.stamp and path_of(fact) not in uses.read]
        if not has_succeeded:
            heading.not_read_again = sorted(self._not_read_again)
            return list({_subject(fact): fact for fact in (*earlier, *new, *unread)}.values())

        made_before = outputs.union(path_of(fact) for fact in earlier if fact.kind == facts.MADE)
        if reused := sorted(path for path in made_before if path in uses.seen and not uses.is_own(path)):
            heading.not_read_again = [fact.path for fact in unread if self._is_ignored_change(fact)]
            heading.reused = [facts.label(path, heading.folder) for path in reused if heading.not_read_again]
        unread_paths = {fact.path for fact in unread}
        others = [fact for fact in earlier if _subject(fact) not in subjects]
        carried = filter(None, states.in_parallel(self._as_it_is_now, others))
        return [*(fact._replace(was_opened=True) if fact.path in unread_paths else fact for fact in new), *carried]

    def _is_ignored_change(self, unread: Fact) -> bool:
        """Tell whether a file that was not read again is data that has changed. Modules have a cache."""
        path = self._present.path_of(unread)
        if path_kinds.is_code(path) or path_kinds.is_installed(path) or not os.path.exists(path):
            return False
        return unread.path in self._not_read_again or not self._holds(unread)

    def _as_it_is_now(self, fact: Fact) -> Fact | None:
        """Return an earlier fact in its present form, or None if its subject is gone."""
        path = self._present.path_of(fact)
        if fact.kind in (facts.LISTING, facts.MODULES):
            return fact._replace(value=states.names_digest(states.names_that_count(fact, path, states.names_in(path))))
        if fact.kind == facts.LINK:
            return fact._replace(value=read_link(path))
        now = fact_of(fact.path, sight_of(path))
        if now.kind == facts.ABSENT and fact.kind != facts.ABSENT:
            return None
        if fact.kind == facts.MADE or (now.stamp and tuple(now.stamp) == tuple(fact.stamp)):
            return fact
        return fact._replace(kind=now.kind, value="", stamp=now.stamp)
