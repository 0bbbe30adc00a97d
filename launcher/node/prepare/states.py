"""Taking the present state of files and folders, and comparing it with the facts of finished preprocessing.

A file whose size, times and inode are as they were is unchanged. Otherwise its content decides, if that was hashed.
If it was not, nothing can be told, and the file counts as changed.
"""

from __future__ import annotations

import fnmatch
import hashlib
import os
import stat
import time
from typing import Callable, Iterable, Sequence, TypeVar

from ..observe.uses import Sight, sight_of
from ..system import nfs
from ..system.digests import digest
from ..system.procs import read_link
from ..system.threads import map_side_by_side
from . import declared, facts, path_kinds
from .facts import Fact

T = TypeVar("T")
R = TypeVar("R")
_MOST_BYTES_OF_A_FILE = 64 << 20  # of those that are hashed: corpora are too large to read again
_MOST_BYTES, _MOST_FILES = 1 << 30, 200_000  # that are hashed in all, of the inputs and again of the outputs
_ENDS_OF_SOFTWARE = 1 << 20  # a library or a program is known by its size and this many bytes at each end
_THREADS, _BATCH = 16, 256
_LONG_WAIT = 50e-6  # seconds for each item


def in_parallel(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Map a function that may wait for a file server. Threads begin once it does: on a local disk they only slow it."""
    batches = [items[start : start + _BATCH] for start in range(0, len(items), _BATCH)]
    results: list[R] = []
    for done, batch in enumerate(batches, 1):
        began, computed = time.perf_counter(), time.thread_time()
        results += map(function, batch)
        if time.perf_counter() - began > time.thread_time() - computed + _LONG_WAIT * _BATCH:
            rest = map_side_by_side(lambda batch: list(map(function, batch)), batches[done:], _THREADS)
            return results + [result for each in rest for result in each]
    return results


def content_digest(path: str, size: int) -> str:
    """Return the digest of a file of this size, or "" if it cannot be read."""
    hasher = hashlib.sha256()
    try:
        with open(path, "rb", buffering=0) as file:
            if _is_software(path) and size > 2 * _ENDS_OF_SOFTWARE:
                for start in (0, size - _ENDS_OF_SOFTWARE):
                    hasher.update(os.pread(file.fileno(), _ENDS_OF_SOFTWARE, start))
            else:
                while block := file.read(min(size + 1, 1 << 20)):
                    hasher.update(block)
    except OSError:
        return ""
    return hasher.hexdigest()[:24]


def _is_software(path: str) -> bool:
    return path_kinds.is_library(path) or path_kinds.is_system_program(path)


def _goes_by_content(fact: Fact) -> bool:
    """Tell whether a file's content is all that matters. If it was only asked about, its time may."""
    is_code = path_kinds.is_code(fact.path) or path_kinds.is_installed(fact.path)  # Python opens its byte code instead
    return fact.was_opened or fact.is_own or fact.kind == facts.OUTPUT or is_code


def with_digests(files: list[Fact], path_of: Callable[[Fact], str]) -> list[Fact]:
    """Return facts about files with the digests filled in, for the smallest ones and for all software."""
    chosen: list[int] = []  # their places in `files`
    total = 0
    places = (place for place, fact in enumerate(files) if fact.stamp and not fact.value and _goes_by_content(fact))
    for size, place in sorted((files[place].stamp[0], place) for place in places):
        total += size
        is_small = size <= _MOST_BYTES_OF_A_FILE and total <= _MOST_BYTES and len(chosen) < _MOST_FILES
        if is_small or _is_software(files[place].path):
            chosen.append(place)

    def digest_if_unchanged(fact: Fact) -> str:
        value = content_digest(path_of(fact), fact.stamp[0])
        return value if sight_of(path_of(fact))[1:3] == tuple(fact.stamp[:2]) else ""

    digests = dict(zip(chosen, in_parallel(digest_if_unchanged, [files[place] for place in chosen])))
    return [fact._replace(value=digests[place]) if place in digests else fact for place, fact in enumerate(files)]


def names_in(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def names_that_count(fact: Fact, folder: str, names: Iterable[str]) -> set[str]:
    """Pick those of a folder's names that a LISTING or a MODULES is about."""
    if fact.kind == facts.MODULES:
        sought = {name.lower() for name in fact.names}
        return {name for name in names if _is_module(folder, name, sought)}
    picked = set(fnmatch.filter(names, fact.pattern) if fact.pattern else names).difference(fact.names)
    # Logs and tools' hidden files land in the working folder. They count there only if the command asked for such
    # names, or opened one.
    if fact.path == "." and not (fact.pattern.strip("*") or fact.was_opened):
        picked = {name for name in picked if not (path_kinds.is_log(name) or name.startswith("."))}
    return {name for name in picked if not path_kinds.is_noise(name)}


def _is_module(folder: str, name: str, sought: set[str]) -> bool:
    if name.partition(".")[0].lower() not in sought:
        return name.endswith(".pth") and path_kinds.is_installed(folder)
    if "." in name:
        return name.endswith((".py", ".pyc", ".so"))
    # A folder such as wandb/ beside the script is no package.
    return path_kinds.is_installed(folder) or os.path.exists(f"{folder}/{name}/__init__.py")


def names_digest(names: Iterable[str]) -> str:
    return digest(*sorted(names))


class Present:
    """The files as they are now, even where an NFS client remembers otherwise. `output` is the output folder.

    `frozen` has the files that the job's Python is served in place of the live ones, as `rank/frozen.py` gives them.
    """

    def __init__(self, output: str, frozen: dict[str, str] | None = None) -> None:
        self._output, self._here, self.frozen = output, os.getcwd(), frozen or {}
        self._is_on_nfs: dict[str, bool] = {}  # by folder, for those that have been refreshed
        self._devices: dict[int, bool] = {}

    def path_of(self, fact: Fact) -> str:
        folder = self._output if fact.kind in (facts.OUTPUT, facts.LEFT_OVER) else self._here
        return folder if fact.path == "." else os.path.join(folder, fact.path)

    def name_of(self, fact: Fact) -> str:
        """Return a fact's path as the user would name it."""
        return facts.label(self.path_of(fact), self._here)

    def source_of(self, fact: Fact) -> str:
        """Return the path from which this job would read a fact's file."""
        path = self.path_of(fact)
        return path if fact.is_live else self.frozen.get(path, path)

    def names_of(self, fact: Fact) -> str:
        """Return the value that a LISTING or a MODULES has for this job."""
        folder = self.path_of(fact)
        self._refresh(folder)
        held = {os.path.basename(path): copy for path, copy in self.frozen.items() if os.path.dirname(path) == folder}
        names = (name for name in {*names_in(folder), *held} if held.get(name) != "")
        return names_digest(names_that_count(fact, folder, names))

    def sight_of(self, path: str) -> Sight:
        if self._refresh(path.rpartition("/")[0]):
            nfs.revalidate(path)
        return sight_of(path)

    def _refresh(self, folder: str) -> bool:
        """Have NFS forget what it knew of the names in a folder, and on the way there. Return whether it is on NFS."""
        if folder not in self._is_on_nfs:
            if folder:
                self._refresh(folder.rpartition("/")[0])
            try:
                device = os.stat(folder + "/").st_dev
            except OSError:
                device = 0
            if device not in self._devices:
                self._devices[device] = bool(nfs.mount_on(device))
            if self._devices[device]:
                nfs.revalidate(folder + "/")
            self._is_on_nfs[folder] = self._devices[device]
        return self._is_on_nfs[folder]

    def holds(self, fact: Fact, path: str | None = None) -> bool:
        """Tell whether a fact is true of its own path, or of this one."""
        if fact.kind == facts.DECLARED:
            return fact.value == names_digest(set(declared.files(fact.path, self._output)).difference(fact.names))
        if fact.kind in (facts.LISTING, facts.MODULES):
            return fact.value == self.names_of(fact)
        path = path or self.source_of(fact)
        now = self.sight_of(path)
        if fact.kind == facts.LINK:
            return fact.value == read_link(path)
        if fact.kind == facts.ABSENT or not now.kind:
            return fact.is_own or (fact.kind == facts.ABSENT) == (not now.kind)
        if fact.value == facts.CHANGED_MEANWHILE or (now.kind == stat.S_IFREG) != bool(fact.stamp):
            return False
        return not fact.stamp or self._has_the_content(fact, path, now)

    @staticmethod
    def _has_the_content(fact: Fact, path: str, now: Sight) -> bool:
        if now[1:] == tuple(fact.stamp) or (fact.may_grow and now.size > fact.stamp[0]):
            return True
        if now.size != fact.stamp[0]:
            return False
        if fact.value:
            return fact.value == content_digest(path, now.size)
        # The ctime shows an edit that has put the mtime back. What the work has made may be copied and shared.
        is_results = fact.is_own or fact.kind == facts.OUTPUT
        return now.modified == fact.stamp[1] and (is_results or now.changed == fact.stamp[2])
