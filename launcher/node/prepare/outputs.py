"""Finding what preprocessing has left in its folder, so that a later job sees when some of it is gone or damaged.

That happens when a scratch disk is purged, or other work writes the same file. The work is then done again.
"""

from __future__ import annotations

import os
import stat
from typing import Callable, Iterable, Iterator

from ..observe.uses import sight_of
from . import facts, markers, path_kinds, states
from .facts import Fact

_MOST_ENTRIES = 500_000  # if the folder has more, only those nearest the top are looked at


def earlier_ones(state: str, earlier: list[Fact]) -> set[str]:
    """Name what earlier runs of the work have left, by their facts, or by the list of an earlier release."""
    if not earlier and (listed := markers.read(markers.FirstOutputs, os.path.join(state, "outputs.json"))):
        return {os.path.join(folder, name) for folder, names in listed.names.items() for name in names}
    return {fact.path for fact in earlier if fact.kind in (facts.OUTPUT, facts.LEFT_OVER)}


def sort_out(
    output: str, is_new: Callable[[str, float], bool], earlier: set[str], elsewhere: Iterable[str] = ()
) -> tuple[list[Fact], list[Fact]]:
    """Return facts about the files that the work has just made, and about those of `earlier` that it has not.

    `is_new` is asked with a file's whole path and its ctime. Any other file, such as a checkpoint, may come and go.
    `elsewhere` has the whole paths of further files that may be outputs.
    """
    paths = [*_files(output), *{*elsewhere, *(path for path in earlier if path.startswith("/"))}]
    made, kept = [], []
    for path, (sight, changed) in zip(paths, states.in_parallel(lambda path: _look(os.path.join(output, path)), paths)):
        fact = Fact(facts.OUTPUT, path, stamp=sight[1:] if sight[0] == stat.S_IFREG else ())
        if sight[0] and is_new(os.path.join(output, path), changed):
            made.append(fact)
        elif sight[0] and path in earlier:
            kept.append(fact)
    return made, kept


def is_a_result(path: str) -> bool:
    return not (path_kinds.is_lock(path) or path.endswith(".log"))


def _look(path: str) -> tuple[tuple[int, ...], float]:
    """Return the state of what a path leads to, and the ctime of the path itself, which may be a link."""
    try:
        return sight_of(path), os.lstat(path).st_ctime
    except OSError:
        return (0,), 0


def _files(output: str) -> Iterator[str]:
    """Yield all but the folders, from the top down. Locks, logs and byte code are no results."""
    folders, count = [""], 0
    for folder in folders:
        try:
            with os.scandir(f"{output}/{folder}") as listed:
                entries = [entry for entry in listed if not path_kinds.is_noise(entry.name)]
        except OSError:
            continue
        for entry in entries:
            if (count := count + 1) > _MOST_ENTRIES:
                return
            if entry.is_dir(follow_symlinks=False):
                folders.append(f"{folder}{entry.name}/")
            elif is_a_result(entry.name):
                yield folder + entry.name
