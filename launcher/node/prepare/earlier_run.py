"""What the recorder takes over from the last run of the same `--prepare` command.

A command may answer from a cache of its own, and then does not read what went into that. So the inputs of an earlier
run still count. If one has changed and is not read again, the result is probably stale, which the user has to hear.
"""

from __future__ import annotations

import contextlib
import os

from ..observe.uses import Uses, sight_of
from ..system.private_dir import write_whole
from ..system.procs import read_link
from ..system.wording import listed
from . import caveats, facts, outputs, path_kinds, states
from .conclusions import fact_of
from .facts import Caveat, Fact

_CARRIED_OVER = (facts.FILE, facts.ABSENT, facts.PRESENT, facts.LINK, facts.LISTING, facts.MODULES, facts.MADE)
_OF_ONE_PATH = (facts.FILE, facts.ABSENT, facts.PRESENT)


def _subject(fact: Fact) -> tuple[str, ...]:
    return facts.FILE if fact.kind in _OF_ONE_PATH else fact.kind, fact.path, fact.pattern


class EarlierRun:
    """The facts in a folder, before new work replaces them. Of another command's, only the outputs matter."""

    def __init__(self, state: str, output: str, command: str, present: states.Present) -> None:
        self._present = present
        heading, found = facts.read(state)
        self.outputs = outputs.earlier_ones(state, found)
        self._outputs = {fact.path: fact for fact in found if fact.kind == facts.OUTPUT}
        self.caveats = [*heading.caveats] if heading else []
        # This file is there from a run's start until its facts are written, so one that is found was a killed run's.
        self._sign = os.path.join(state, "at-work")
        if os.path.exists(self._sign):
            began = os.stat(self._sign).st_mtime
            left = outputs.sort_out(output, lambda _, changed_at: changed_at >= began, set())[0]
            self.outputs.update(fact.path for fact in left)
            self.caveats += caveats.of_a_failed_try(left, present.name_of)
        else:
            write_whole(self._sign, b"")
        if not heading or heading.command != command:
            heading, found = None, []
        self.variables = heading.variables if heading else None
        self._facts = [fact for fact in found if fact.kind in _CARRIED_OVER and not fact.declared_by]

    def note_the_end(self) -> None:
        """Call this once the new run's facts are written."""
        with contextlib.suppress(FileNotFoundError):  # the command may have removed the whole folder
            os.unlink(self._sign)

    def was_altered(self, output: Fact) -> bool:
        """Tell whether something else has changed an output since the earlier run."""
        return output.path in self._outputs and not self._present.holds(self._outputs[output.path])

    def vanished(self) -> list[str]:
        """Return the whole paths of the outputs that are gone."""
        return [path for path in map(self._present.path_of, self._outputs.values()) if not os.path.exists(path)]

    def _standing(self, uses: Uses, outputs: set[str]) -> tuple[list[Fact], list[Fact]]:
        """Return the facts that are not about the new run's own files, and those of files that it has not read again.

        `outputs` has whole paths.
        """
        path_of = self._present.path_of
        standing = [fact for fact in self._facts if path_of(fact) not in outputs and not uses.is_own(path_of(fact))]
        return standing, [
            fact for fact in standing if fact.was_opened and fact.stamp and path_of(fact) not in uses.read
        ]

    def carry_over(self, new: list[Fact], uses: Uses, outputs: set[str], has_succeeded: bool) -> list[Fact]:
        """Return a run's facts together with the earlier ones.

        After a failure those stay as they were, so that the next run still sees what has changed.
        """
        standing, unread = self._standing(uses, outputs)
        if not has_succeeded:
            return list({_subject(fact): fact for fact in (*standing, *new, *unread)}.values())
        subjects, unread_paths = set(map(_subject, new)), {fact.path for fact in unread}
        others = [fact for fact in standing if _subject(fact) not in subjects]
        carried = filter(None, states.in_parallel(self._as_it_is_now, others))
        return [*(fact._replace(was_opened=True) if fact.path in unread_paths else fact for fact in new), *carried]

    def caveats_of_its_caches(self, uses: Uses, outputs: set[str]) -> list[Caveat]:
        """Name the earlier results that a run has used, if it has not read the data again that has changed since."""
        standing, unread = self._standing(uses, outputs)
        made_before = outputs.union(self._present.path_of(fact) for fact in standing if fact.kind == facts.MADE)
        reused = [facts.label(path, os.getcwd()) for path in made_before if path in uses.seen and not uses.is_own(path)]
        ignored = [fact.path for fact in unread if reused and self._is_changed_data(fact)]
        return caveats.raise_one(caveats.STALE, reused, listed(ignored)) if ignored else []

    def _is_changed_data(self, fact: Fact) -> bool:
        """Code is left out, since Python reads a module from its own cache."""
        path = self._present.path_of(fact)
        is_data = not (path_kinds.is_code(path) or path_kinds.is_installed(path))
        return is_data and os.path.exists(path) and not self._present.holds(fact)

    def _as_it_is_now(self, fact: Fact) -> Fact | None:
        """Return an earlier fact in its present form, or None if its subject is gone."""
        path = self._present.source_of(fact)
        if fact.kind in (facts.LISTING, facts.MODULES):
            return fact._replace(value=self._present.names_of(fact))
        if fact.kind == facts.LINK:
            return fact._replace(value=read_link(path))
        now = fact_of(fact.path, sight_of(path))
        if now.kind == facts.ABSENT and fact.kind != facts.ABSENT:
            return None
        if fact.kind == facts.MADE or (now.stamp and tuple(now.stamp) == tuple(fact.stamp)):
            return fact
        return fact._replace(kind=now.kind, value="", stamp=now.stamp)
