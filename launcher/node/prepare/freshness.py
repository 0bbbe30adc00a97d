"""Deciding whether the finished preprocessing in a folder is up to date for this job, and saying why it is not.

The agent's `Preparer` asks this. Finished work has a marker, which vouches for its facts: all that the command has read
and left. The work is up to date if this job has the same command and variables, and every fact still holds.
"""

from __future__ import annotations

import contextlib
import os
from typing import Iterator, Sequence

from ..rank import frozen
from ..system.digests import digest
from ..system.private_dir import NodeError
from ..system.programs import which
from ..system.wording import listed
from ..wire.spec import PrepareSpec
from . import caveats, declared, facts, path_kinds, states, variables
from .facts import Fact
from .folder import SharedFolder
from .markers import MARKER_VERSION
from .recording import Assignment

_NOT_CHECKED = (facts.MADE, facts.LEFT_OVER)
_DECLARE = "Name what it reads with --prepare-input"


class Freshness:
    """The comparison of a folder's finished work with this job. `program` is the first word that the job executes.

    Make one only when the work could start at once: while a job waits, its files may be edited. Every method may block.
    """

    def __init__(self, task: PrepareSpec, program: str, env: dict[str, str], output: str, folder: SharedFolder) -> None:
        self._task, self._env, self._output, self._folder = task, env, output, folder
        self._program = which(program, env)
        self._program_folder = facts.label(os.path.realpath(os.path.dirname(self._program)), os.getcwd())
        self._present = states.Present(os.path.realpath(output), frozen.copies(env))
        self.marker = folder.marker()
        self._heading, self._facts = facts.read(folder.path)
        # What `why_stale` has found.
        self._inputs_have_changed = False
        self._edits: list[str] = []  # those that are to the user's own code, settings or data
        self._altered_outputs: list[Fact] = []

    def check_inputs(self) -> None:
        for pattern in self._task.inputs:
            if not declared.matches(pattern, self._output):
                raise NodeError(f"no such --prepare-input: {os.path.abspath(pattern)}", "Correct the path.")

    # Whether the work is up to date

    def why_stale(self) -> str:
        """Say why the marker's work is known to be stale, or return ""."""
        assert self.marker
        if self.marker.version != MARKER_VERSION:
            return "its marker is another release's, which did not record what the work read"
        if not self._heading or facts.fingerprint(self._folder.path) != self.marker.fingerprint:
            return "the record of what it read is damaged"
        if self._heading.command != digest(self._task.words):
            self._inputs_have_changed, self._edits = True, ["its command"]
            return "its command changed"
        patterns = self._task.inputs
        checked = [
            fact for fact in self._facts if fact.kind not in _NOT_CHECKED and fact.declared_by in ("", *patterns)
        ]
        broken = [fact for fact, holds in zip(checked, states.in_parallel(self._holds, checked)) if not holds]
        self._altered_outputs = [fact for fact in broken if fact.kind == facts.OUTPUT]
        # The user's own files come first, since an upgrade of one package changes hundreds.
        inputs = sorted((fact for fact in broken if fact.kind != facts.OUTPUT), key=self._is_installed)
        surroundings = list(self._changed_surroundings())
        changed = list(dict.fromkeys([*surroundings, *map(self._describe, inputs)]))
        edited = (fact.path for fact in inputs if self._is_an_edit(fact))
        self._edits = list(dict.fromkeys([*surroundings, *edited]))
        self._inputs_have_changed = bool(changed)
        if changed:
            return f"{listed(changed)} changed"
        if new := sorted(set(patterns).difference(fact.declared_by for fact in checked)):
            return f"--prepare-input {new[0]} is new"
        return self._describe_outputs(self._altered_outputs)

    def why_unsure(self) -> str:
        """Say why it cannot be told whether the work is up to date, or return ""."""
        if not self._heading or not self._heading.unseen or self._task.inputs:
            return ""
        return f"launch cannot see what it reads ({self._heading.unseen})"

    def what_vanished(self) -> str:
        """Say which outputs are gone or empty, or return "". That is all that a restart of the job asks."""
        present, outputs = self._present, [fact for fact in self._facts if fact.kind == facts.OUTPUT]
        sights = states.in_parallel(lambda fact: present.sight_of(present.path_of(fact)), outputs)
        return self._describe_outputs(
            [fact for fact, now in zip(outputs, sights) if not now.kind or (any(fact.stamp[:1]) and not now.size)]
        )

    def _holds(self, fact: Fact) -> bool:
        assert self._heading
        path = self._present.path_of(fact)
        # Another checkout did the work. A file that the command named by its whole path may be meant as it stands.
        theirs = os.path.join(self._heading.folder, fact.path) if fact.by_whole_path else path
        if theirs != path and os.path.exists(theirs) and not self._present.holds(fact, theirs):
            return False
        return self._present.holds(fact)

    def _changed_surroundings(self) -> Iterator[str]:
        heading = self._heading
        assert heading
        if heading.program_folder != self._program_folder:
            yield f"the place of {os.path.basename(self._program)}"
        if heading.looks_upwards and os.path.dirname(heading.folder) != os.path.dirname(os.getcwd()):
            yield "the working folder"
        if heading.variables:
            yield from (f"the variable {name}" for name in variables.changed(heading.variables, self._env))

    def _is_installed(self, fact: Fact) -> bool:
        return path_kinds.is_installed(self._present.path_of(fact))

    def _is_an_edit(self, broken: Fact) -> bool:
        is_there = broken.kind == facts.FILE and os.path.exists(self._present.source_of(broken))
        return is_there and not self._is_installed(broken)

    def _describe(self, fact: Fact) -> str:
        if package := path_kinds.package_of(self._present.path_of(fact)):
            return f"the package {package}"
        folder = "the working folder" if fact.path == "." else fact.path
        if fact.kind == facts.MODULES:
            return f"the modules in {folder}"
        return f"the files in {folder}" if fact.kind in (facts.LISTING, facts.DECLARED) else fact.path

    def _describe_outputs(self, outputs: list[Fact]) -> str:
        paths = self._shown([fact.path for fact in outputs])
        if gone := [path for path in paths if not os.path.exists(path)]:
            return f"{listed(gone)} vanished"
        return f"{listed(paths)} changed after it was made" if paths else ""

    def _shown(self, outputs: Sequence[str]) -> list[str]:
        return [facts.label(os.path.join(self._output, path), os.getcwd()) for path in outputs]

    # Doing it again

    def begin_work(self) -> Assignment:
        """Withdraw the marker, and return what the recorder is to do."""
        task, heading = self._task, self._heading
        self._folder.begin_work()
        for path in map(self._present.path_of, self._altered_outputs):
            with contextlib.suppress(OSError):
                if not os.lstat(path).st_size:  # the command might take it for finished work
                    os.unlink(path)
        is_the_same = bool(self.marker) and not (self._inputs_have_changed or task.force)
        obstruction = heading.unseen if heading and heading.obstructs_tracing and is_the_same else ""
        # The caches of datasets are as good as the outputs were, if nothing but those has changed.
        redo_maps = bool(task.folder or task.inputs) and not (is_the_same and self._altered_outputs)
        return Assignment(
            self._folder.path, self._output, digest(task.words), self._program_folder, [self._program, *task.words],
            self._env, task.inputs, listed(self._edits) if self._edits else "", task.force, redo_maps, obstruction,
        )  # fmt: skip

    # What the user has to know of finished work

    def warnings(self, is_new: bool) -> Iterator[str]:
        """Yield the caveats about the work. `is_new` says that this job has just done it."""
        heading = self._heading
        if not heading or not (self._task.folder or self._task.inputs):
            return
        if unsure := self.why_unsure():
            outcome = "is redone each time" if is_new else "could not be checked"
            yield f"preprocessing {outcome}, since {unsure}. {_DECLARE}"
        yield from caveats.warnings(heading.caveats, is_new)
        left_over = [fact.path for fact in self._facts if fact.kind == facts.LEFT_OVER]
        if old := [path for path in self._shown(left_over) if os.path.exists(path)]:
            yield (
                f"earlier preprocessing left {listed(sorted(old))}, which the latest did not write again."
                " Remove what training should not read"
            )
