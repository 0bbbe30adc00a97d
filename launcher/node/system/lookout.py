"""Notices torchrun, deepspeed and accelerate among this process's descendants, by looking at /proc.

Each of them spends a second or more on its imports, so a look every so often finds it before it has started anything.
The processes themselves are left untouched.
"""

from __future__ import annotations

import os
from typing import Collection, Iterator, NamedTuple, Sequence

from . import launchers, procs

# torchrun gives its main thread this name, also where a program calls it: see `run` in torch/distributed/run.py.
_NAME_OF_TORCHRUN = "pt_elastic"


class Sighting(NamedTuple):
    """A process that runs a launcher. If it does so `in_process`, `words` are those of the program that called it."""

    pid: int
    name: str
    words: Sequence[str]
    in_process: bool


class _Image(NamedTuple):
    """What changes when a process starts another program or renames itself. A fork has that of its parent."""

    name: str
    arguments_at: Sequence[str]


def lineage(pid: int) -> Iterator[int]:
    """Yield a process and its ancestors, and after each the leader of its session, which an orphan still has."""
    while pid > 1 and (fields := procs.stat_fields(pid)):
        yield pid
        yield int(fields[3])
        pid = int(fields[1])


class Lookout:
    """Remembers which processes descend from this one, so that a look costs little more than a listing of /proc."""

    def __init__(self) -> None:
        self.known: set[int] = set()  # the launchers that are not to be reported again
        self._strangers: set[int] = set()
        self._descendants: dict[int, _Image | None] = {}

    def look(self, skip: Collection[int] = ()) -> list[Sighting]:
        """List the launchers that are new since the last look, but for those in `skip` or below them. It may block."""
        alive = {int(name) for name in os.listdir("/proc") if name.isdigit()}
        self.known &= alive
        self._strangers &= alive
        self._descendants = {pid: image for pid, image in self._descendants.items() if pid in alive}
        for pid in alive - self._strangers - self._descendants.keys():
            self._descends(pid)
        found = []
        for pid, earlier in self._descendants.items():
            image, parent = _image_of(pid)
            if image == earlier or pid in self.known:
                continue
            self._descendants[pid] = image
            if (sighting := _examine(pid, image, _image_of(parent)[0])) and not set(lineage(pid)) & set(skip):
                self.known.add(pid)
                found.append(sighting)
        return found

    def _descends(self, pid: int) -> None:
        """File a new process, and its ancestors that are new too, as descendants or as strangers."""
        chain = []
        while pid > 0 and pid != os.getpid() and pid not in self._descendants and pid not in self._strangers:
            if not (fields := procs.stat_fields(pid)):
                return  # it has just ended. Its children have a new parent by the next look
            chain.append(pid)
            pid = int(fields[1])
        if pid == os.getpid() or pid in self._descendants:
            self._descendants.update(dict.fromkeys(chain))
        else:
            self._strangers.update(chain)


def _image_of(pid: int) -> tuple[_Image, int]:
    """Return a process's image and its parent."""
    head, _, tail = procs.read_text(f"/proc/{pid}/stat").rpartition(")")
    fields = tail.split()
    return _Image(head.partition("(")[2], fields[45:47]), int(fields[1]) if fields else 0


def _examine(pid: int, image: _Image, of_its_parent: _Image) -> Sighting | None:
    if image == of_its_parent:
        return None
    program, *words = procs.read_text(f"/proc/{pid}/cmdline").rstrip("\0").split("\0")
    if launchers.is_python(program) and image.arguments_at != of_its_parent.arguments_at:
        call = launchers.call_by_python(words, f"/proc/{pid}/cwd")
        if call and call.starts_a_job:
            return Sighting(pid, call.name, call.words, in_process=False)
    if image.name == _NAME_OF_TORCHRUN != of_its_parent.name:
        return Sighting(pid, launchers.NAMES[launchers.TORCHRUN], words, in_process=True)
    return None
