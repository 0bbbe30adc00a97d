"""Deciding whether the finished preprocessing in a folder is up to date for this job, and recording new work.

The agent's `Preparer` asks this. Finished work has a marker, a file with the fingerprint of all that it was done from.
It is stale if this job's fingerprint differs, or if some of its output has vanished.
"""

from __future__ import annotations

import os
from typing import Callable

from ..checks.survey import Survey
from ..system.digests import digest
from ..system.wording import first_few
from ..wire.spec import PrepareSpec
from . import first_markers
from .fingerprint import Fingerprint
from .folder import SharedFolder
from .markers import COMMAND_KEY, VARIABLE_KEY_PREFIX
from .outputs import OutputList


class Freshness:
    """The comparison of a folder's marker with this job's fingerprint, both as they are when it is made.

    Make one only when the work could start at once: while a job waits, its files may be edited.
    """

    def __init__(
        self, task: PrepareSpec, survey: Survey, output: str, folder: SharedFolder, warn: Callable[[str], object]
    ) -> None:
        self._folder, self.marker, self._warn = folder, folder.marker(), warn
        salt = (self.marker and self.marker.salt) or os.urandom(16).hex()
        self._fingerprint = Fingerprint(task, survey, output, salt, warn)
        self._outputs = OutputList(output, folder.path)

    def why_stale(self) -> str:
        """Say why the marker's work has to be redone, or return "" if it is up to date."""
        marker = self.marker
        assert marker
        if marker.parts is None:
            if not first_markers.still_counts(marker.fingerprint, self._folder.marked_at(), self._fingerprint):
                return "its marker is an earlier release's, and does not vouch for all that this job depends on"
        elif changed := self._fingerprint.changes_since(marker):
            return f"{_listed(list(map(_describe_part, changed)))} changed"
        return self.what_vanished()

    def has_a_variable_changed(self) -> bool:
        """Tell whether an `--env` variable is among the reasons why the marker's work is stale."""
        if not self.marker or self.marker.parts is None:
            return False
        return any(key.startswith(VARIABLE_KEY_PREFIX) for key in self._fingerprint.changes_since(self.marker))

    def what_vanished(self) -> str:
        """Say which of the finished work's files are gone, or return "" if none is."""
        marker = self._folder.marker()
        if marker and self._outputs.vanished(self._folder.marked_at()):
            self._folder.catch_up(marker.token)  # this host may not have seen it yet
            if gone := self._outputs.vanished(self._folder.marked_at()):
                return f"{_listed(list(map(_shown, gone)))} vanished"
        return ""

    def adopt(self) -> None:
        """Accept the finished work for this job, and bring an old marker up to the current form.

        This warns if the code reads a variable of the shell that had another value when the work was done.
        """
        then, now = self.marker.exported if self.marker else None, self._fingerprint.exported
        if then is not None and (differing := [name for name in {**then, **now} if then.get(name) != now.get(name)]):
            fix = f"If that matters to the data, pass --env {differing[0]}, or --prepare-force"
            self._warn(
                f"--prepare reads {_listed(differing)}, and the finished work was done with another value. {fix}"
            )
        if self.marker and self.marker.parts is None:
            self._outputs.finish()
            self.marker.parts, self.marker.salt = self._fingerprint.parts, self._fingerprint.salt
            self._folder.mark(self.marker)

    def begin_work(self) -> None:
        self._folder.begin_work()
        self._outputs.begin()

    def finish_work(self) -> str:
        """Write the marker for the work that has just succeeded, and return its token."""
        self._folder.end_work()
        parts, rewritten = self._fingerprint.after_the_work((self.marker and self.marker.rewritten) or [])
        self._outputs.finish()
        marker = self._folder.new_marker(digest(parts))
        marker.parts, marker.salt, marker.rewritten = parts, self._fingerprint.salt, rewritten
        marker.exported = self._fingerprint.exported
        self._folder.mark(marker)
        return marker.token


def _describe_part(key: str) -> str:
    """Word a stored key of `Marker.parts` for the user. The words may change, and the key may not."""
    if key == COMMAND_KEY:
        return "its command"
    if key.startswith(VARIABLE_KEY_PREFIX):
        return f"the variable {key[len(VARIABLE_KEY_PREFIX) :]}"
    return key


def _shown(path: str) -> str:
    return os.path.relpath(path) if path.startswith(os.getcwd() + "/") else path


def _listed(names: list[str]) -> str:
    """Join names as in "a, b and c", or as in "a, b, c and 7 more"."""
    if len(names) > 4:
        return first_few(names, 3)
    return " and ".join(filter(None, (", ".join(names[:-1]), names[-1])))
