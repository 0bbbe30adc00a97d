"""The fingerprint of a `--prepare` command: digests of all that its result depends on.

That is the command itself, its code, the paths that it names, its `--prepare-input`s and the user's variables. The
agent stores the fingerprint in the marker of finished work. A later job whose own differs does the work again.
"""

from __future__ import annotations

import os
import re
from typing import Callable

from ..checks.survey import Survey
from ..code import training
from ..code.sources import Sources
from ..system.digests import digest
from ..system.paths import is_within
from ..system.private_dir import NodeError
from ..wire.spec import PrepareSpec
from . import contents
from .markers import COMMAND_KEY, VARIABLE_KEY_PREFIX, Marker

# The most files in a folder that the command names, unless it is a --prepare-input. Listing more would hold up every
# start.
_MOST_NAMED_FILES = 50_000
_NOT_FILES = ("/proc/", "/sys/", "/dev/std", "/dev/fd/")
# Variables that are taken to have no effect on the data, so that a change in one gets no warning.
_NOT_ABOUT_DATA = re.compile(
    r"HOME|USER|(OLD)?PWD|TE?MP(DIR)?|HOSTNAME|(LAUNCH|SLURM|SLURMD|SSH)_.*|.*(PATH|_TOKEN|_KEY|_THREADS|_DEVICES)"
)


class Fingerprint:
    """What preprocessing depends on at this moment. Building one reads files, and may block.

    `parts` has a digest for each thing that counts. Its keys are stored: they are paths, or the keys that `markers.py`
    defines. The values of variables are digested with `salt`, since they may be secrets.
    """

    def __init__(
        self, task: PrepareSpec, survey: Survey, output: str, salt: str, warn: Callable[[str], object]
    ) -> None:
        self.task, self.output, self.salt, self._warn = task, output, salt, warn
        self.sources = Sources(task.words if not task.is_function else [], survey.python, survey.env)
        if not self.sources.is_complete:
            warn("cannot tell which modules --prepare imports. Name them with --prepare-input")
        self.variables = {setting.name: setting.value for setting in survey.spec.env if setting.affects_data}
        self.parts = {COMMAND_KEY: digest(task.words)}
        self.parts.update({VARIABLE_KEY_PREFIX + name: digest(salt, value) for name, value in self.variables.items()})
        self.code = [*self.sources.programs, *self.sources.imported]
        self.parts.update({_label(path): contents.of_path(path, output) or "" for path in self.code})
        self._inputs = {_label(pattern): pattern for pattern in task.inputs}
        self.parts.update({label: self._of_input(pattern) for label, pattern in self._inputs.items()})
        # The other paths that the command names, and then their digests, both by their key in `parts`.
        self._named_paths = {_label(path): path for path in self.sources.named if self._may_count(path)}
        self._named_paths = {label: path for label, path in self._named_paths.items() if label not in self.parts}
        self.named = self._of_named()
        self.parts.update(self.named)
        code_files = [_label(path) for path in (*self.code, *self.named) if path in self.code or training.is_code(path)]
        if lacking := training.missing_variables_warning(survey.spec.not_forwarded, code_files, survey.env):
            warn(lacking)
        others = [name for name in survey.env if name not in self.variables and not _NOT_ABOUT_DATA.fullmatch(name)]
        # These are the shell's variables that the code reads. They may well differ with every job, so they are not
        # among the `parts`, and a change only gets a warning.
        self.exported = {name: digest(salt, survey.env[name]) for name in training.readers_of(others, code_files)}

    def changes_since(self, marker: Marker) -> list[str]:
        """Return the keys of the parts that differ from a marker's. If the command differs, return only its key."""
        old, new = marker.parts or {}, self.parts
        if old.get(COMMAND_KEY) != new[COMMAND_KEY]:
            return [COMMAND_KEY]
        return [label for label in {**new, **old} if old.get(label) != new.get(label)]

    def after_the_work(self, rewritten_before: list[str]) -> tuple[dict[str, str], list[str]]:
        """Return the parts to store, and the keys of the named paths that changed while the work ran.

        A path that the command wrote is stored as it is now, and one that it read as it was before the work. A changed
        path counts as written by the command if it is new, lies in the output, or is in `rewritten_before`, which the
        last run returned. One change alone is not enough, since the user may edit an input at any time.
        """
        parts, now = dict(self.parts), self._of_named()
        rewritten = [label for label in {**now, **self.named} if now.get(label) != self.named.get(label)]
        for label in rewritten:
            is_inside = is_within(self._named_paths[label], self.output)
            if is_inside or label not in self.named or label in rewritten_before:
                parts[label] = now.get(label, "")
        for label, pattern in self._inputs.items():
            if contents.begins_within(pattern, self.output):
                parts[label] = self._of_input(pattern, may_be_gone=True)
        return {label: value for label, value in parts.items() if value}, rewritten

    def _of_input(self, pattern: str, may_be_gone: bool = False) -> str:
        paths = contents.matches(pattern, self.output)
        if not paths and not may_be_gone:
            raise NodeError(f"no such --prepare-input: {os.path.abspath(pattern)}", "Correct the path.")
        return digest(*((_label(path), contents.of_path(os.path.normpath(path), self.output)) for path in paths))

    def _may_count(self, path: str) -> bool:
        """Tell whether a path that the command names may be an input.

        A folder that holds the whole project is no input: the command names it only as a location, and its content
        changes with every run.
        """
        is_output = os.path.realpath(path) == os.path.realpath(self.output)
        return not (is_output or is_within(".", path) or os.path.abspath(path).startswith(_NOT_FILES))

    def _is_narrowed(self, path: str) -> bool:
        """Tell whether the user has said, with --prepare-input, which part of this folder is read."""
        return any(contents.begins_within(pattern, path) for pattern in self.task.inputs)

    def _of_named(self) -> dict[str, str]:
        """Return the present digests of the paths that the command names, by key. Missing paths are left out."""
        found = {}
        for label, path in self._named_paths.items():
            if self.sources.named[path] and not self._is_narrowed(path):
                paths = [each for each in contents.matches(path, self.output) if _holds_data(each)]
            else:
                paths = [path] if os.path.isfile(path) else []
            digests = [contents.of_path(os.path.normpath(each), self.output, _MOST_NAMED_FILES) for each in paths]
            if None in digests:
                self._warn(f"{label} has too many files to check unasked. If --prepare reads it, add --prepare-input")
            elif paths:
                found[label] = digest(*zip(map(_label, paths), digests))
        return found


def _holds_data(path: str) -> bool:
    return os.path.isfile(path) or os.path.isdir(path)


def _label(path: str) -> str:
    """Return a path's key in `parts`.

    It is relative for a path in the working folder, so that two checkouts of a project share finished work.
    """
    whole, here = os.path.abspath(path), os.getcwd()
    return os.path.relpath(whole, here) if whole.startswith(here + "/") else os.path.normpath(path)
