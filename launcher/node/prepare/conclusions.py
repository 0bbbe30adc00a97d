"""Turning what a `--prepare` command has used into facts about its inputs. The recorder does that after the work.

An input is stored as it was when the command first looked, so that an edit during the work is seen by the next job.
What the command has made itself is no input, and what it has read and then changed is stored as it was left.
"""

from __future__ import annotations

import os
import stat
from typing import Iterator

from ..observe.uses import Sight, Uses, sight_of
from ..system.paths import folders_above, is_below
from . import declared, facts, path_kinds, states
from .facts import Fact


def fact_of(path: str, sight: Sight) -> Fact:
    if sight.kind == stat.S_IFREG:
        return Fact(facts.FILE, path, stamp=sight[1:])
    return Fact(facts.PRESENT if sight.kind else facts.ABSENT, path)


class Conclusions:
    """The facts of one run. `output` is the real path of its folder.

    `ignored` has files and folders that do not count, such as launch's own, and `scratch` those that may exist for this
    job alone. `outputs` has the whole paths of what this run and earlier ones have left in `output`.
    """

    def __init__(self, uses: Uses, output: str, ignored: list[str], scratch: list[str], outputs: set[str]) -> None:
        self._uses, self._output, self._here, self._outputs = uses, output, os.getcwd(), outputs
        self._ignored = tuple(path + "/" for path in ignored)
        # Whether these exist says nothing: the command makes them if they do not, or has no choice in the matter.
        mere_places = {*uses.wanted_folders, *scratch, output, self._here, "/", "/tmp", "/var/tmp", "/dev/shm"}
        self._mere_places = mere_places.union(*map(folders_above, mere_places))

    def _counts(self, path: str) -> bool:
        is_ignored = (path + "/").startswith(self._ignored) and not is_below(path, self._output)
        return not (is_ignored or path_kinds.never_counts(path))

    def _label(self, path: str) -> str:
        return facts.label(path, self._here)

    def of_paths(self, look_again: bool) -> list[Fact]:
        """Return the facts about single paths. Without `look_again`, the files are not touched, which is quick."""
        seen = self._uses.seen
        paths = [path for path in seen if self._counts(path) and path not in self._outputs]
        sights = states.in_parallel(sight_of, paths) if look_again else [seen[path] for path in paths]
        found = [fact for path, now in zip(paths, sights) if (fact := self._of_path(path, seen[path], now))]
        for path, text in self._uses.links.items():
            is_in_passing = path_kinds.is_in_a_cache(path) or path_kinds.is_system_program(path)
            if self._counts(path) and not (is_in_passing or self._uses.is_own(path)):
                found.append(Fact(facts.LINK, self._label(path), text))
        return found

    def _of_path(self, path: str, first: Sight, now: Sight) -> Fact | None:
        uses, is_opened = self._uses, path in self._uses.read
        if uses.is_own(path):
            if path in uses.read_before_written:
                return fact_of(self._label(path), now)._replace(was_opened=True)
            if path.endswith("-wal") and path[:-4] in uses.read:  # SQLite keeps the latest rows there
                return fact_of(self._label(path), now)._replace(was_opened=True)
            is_read_back = is_opened and now.kind == stat.S_IFREG and not is_below(path, self._output)
            return fact_of(self._label(path), now)._replace(is_own=True) if is_read_back and now.size else None
        if path_kinds.is_in_a_cache(path):  # what is there may go, and more may come. Only an edit counts
            is_content = is_opened and now.kind == stat.S_IFREG and "/refs/" not in path
            return fact_of(self._label(path), now)._replace(is_own=True) if is_content else None
        if first.kind != stat.S_IFREG:
            is_a_probe = path_kinds.is_system_program(path) or (first.kind and path_kinds.is_installed(path))
            return None if is_a_probe or path in self._mere_places else fact_of(self._label(path), first)
        is_in_passing = path_kinds.is_log(path) or path_kinds.is_system_program(path)
        if (path_kinds.is_lock(path) and not first.size) or (is_in_passing and not is_opened):
            return None
        is_code = path_kinds.is_code(path) or path_kinds.is_installed(path)
        by_whole_path = path in uses.by_whole_path and not is_code
        fact = fact_of(self._label(path), now)._replace(was_opened=is_opened, by_whole_path=by_whole_path)
        # The ctime is left out, since the command's own chmod moves that.
        is_unchanged = now._replace(changed=0) == first._replace(changed=0)
        return fact if is_unchanged else Fact(facts.FILE, fact.path, facts.CHANGED_MEANWHILE, was_opened=is_opened)

    def of_named(self, first: dict[str, Sight]) -> Iterator[Fact]:
        """Yield facts about the files among the words of a command that was not wholly seen, such as its script.

        One that has changed since it was as in `first` is taken for an output, unless it is code.
        """
        for word, sight in first.items():
            path = os.path.realpath(word)
            if path not in self._uses.seen and path not in self._outputs and not path_kinds.is_log(path):
                fact = fact_of(self._label(os.path.abspath(word)), sight)
                if sight == sight_of(path):
                    yield fact
                elif path_kinds.is_code(path):
                    yield fact._replace(value=facts.CHANGED_MEANWHILE)

    def of_listings(self) -> Iterator[Fact]:
        uses = self._uses
        inputs = [path for path in uses.read if path not in self._outputs and not uses.is_own(path)]
        with_inputs = {path.rpartition("/")[0] for path in inputs if uses.seen[path].kind == stat.S_IFREG}
        reads_logs = any(path_kinds.is_log(path) for path in inputs if path.rpartition("/")[0] == self._here)
        for folder, patterns in uses.listed_for.items():
            # Training may add to the output folder, which the command lists to find its own files.
            is_for_outputs = is_below(folder, self._output) and folder not in with_inputs
            is_gone = uses.is_own(folder) and not os.path.isdir(folder)
            is_a_librarys = path_kinds.is_installed(folder) or path_kinds.is_in_a_cache(folder)
            if self._counts(folder) and not (is_for_outputs or is_gone or is_a_librarys):
                for pattern in patterns:
                    fact = Fact(facts.LISTING, self._label(folder), pattern=pattern, was_opened=reads_logs)
                    yield self._with_names(fact, folder)
        for folder, names in uses.modules_sought.items():
            if self._counts(folder) and not uses.is_own(folder):
                yield self._with_names(Fact(facts.MODULES, self._label(folder), names=sorted(names)), folder)

    def _with_names(self, fact: Fact, folder: str) -> Fact:
        now = states.names_in(folder)
        first = self._uses.names_in.get(folder, now)
        prefix = folder.rstrip("/") + "/"
        own = {name for name in {*now, *first} if self._uses.is_own(prefix + name) or prefix + name == self._output}
        if fact.kind == facts.LISTING:
            # What it has consumed, as by moving it away, counts if it comes back.
            fact = fact._replace(names=sorted(own.intersection(now)))
        before, after = (states.names_that_count(fact, folder, names) for names in (first, now))
        return fact._replace(value=facts.CHANGED_MEANWHILE if (before ^ after) - own else states.names_digest(after))

    def of_declared(self, pattern: str, first: dict[str, Sight]) -> list[Fact]:
        """Return the facts about a `--prepare-input`, whose files were as in `first` before the work."""
        paths = sorted(set(declared.files(pattern, self._output)))
        found, own = [], set()
        for path, now in zip(paths, states.in_parallel(sight_of, paths)):
            real = self._uses.resolve(os.path.join(self._here, path))
            if real in self._outputs or self._uses.is_own(real):
                own.add(path)
            if path not in own or path in first:
                is_unchanged = path in own or now._replace(changed=0) == first.get(path, Sight())._replace(changed=0)
                fact = fact_of(path, now) if is_unchanged else Fact(facts.FILE, path, facts.CHANGED_MEANWHILE)
                found.append(fact._replace(was_opened=True))
        consumed = {path for path in first if self._uses.is_own(self._uses.resolve(os.path.join(self._here, path)))}
        is_whole = first.keys() - consumed <= set(paths)
        value = states.names_digest(set(paths) - own) if is_whole else facts.CHANGED_MEANWHILE
        found.append(Fact(facts.DECLARED, pattern, value, names=sorted(own)))
        return [fact._replace(declared_by=pattern) for fact in found]

    def of_things_made(self) -> Iterator[Fact]:
        """Yield the files that the command has left outside its folder, such as a library's cache."""
        moved_here = filter(self._uses.is_own, self._uses.seen)
        for path in self._uses.written.union(moved_here) - self._uses.read_before_written:
            is_worthless = path_kinds.is_lock(path) or path_kinds.is_log(path) or not self._counts(path)
            is_a_download = "--" in path and path_kinds.is_in_a_cache(path)
            if not (is_worthless or is_a_download or is_below(path, self._output)) and os.path.isfile(path):
                yield Fact(facts.MADE, self._label(path))


def as_served(found: list[Fact], uses: Uses, present: states.Present) -> list[Fact]:
    """Correct the facts about files that frozen code has held back. The work is that of the copies that it read."""
    by_other_programs = set().union(*uses.files_by_program.values())
    folders = set(map(os.path.dirname, present.frozen))

    def corrected(fact: Fact) -> Fact:
        path = present.path_of(fact)
        if fact.value == facts.CHANGED_MEANWHILE:
            return fact
        if fact.kind in (facts.LISTING, facts.MODULES) and path in folders:
            return fact._replace(value=present.names_of(fact))
        if fact.kind not in (facts.FILE, facts.ABSENT) or (copy := present.frozen.get(path)) is None:
            return fact
        if path in by_other_programs or uses.is_own(path) or (copy and copy not in uses.seen):
            return fact._replace(is_live=True)
        served = fact_of(fact.path, sight_of(copy))
        return fact._replace(kind=served.kind, stamp=served.stamp, was_opened=copy in uses.read)

    return list(map(corrected, found)) if present.frozen else found
