"""What the processes above this one show, read from /proc.

Environment variables are inherited, also through a batch system's queue: a job that is submitted from a rank, or
from a task of mpirun, starts with that process's variables. The tree of processes is not inherited, so it tells
which variables describe this process, and which are left over from the submitter.
"""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator

from ..node.system import procs


def lineage() -> Iterator[int]:
    """Yield this process's id, its parent's, and so on, as far as /proc shows them."""
    pid = os.getpid()
    while pid and (fields := procs.stat_fields(pid)):
        yield pid
        pid = int(fields[1])


def first_of_the_job(daemons: Collection[str]) -> tuple[int, int] | None:
    """Find the nearest ancestor that runs one of these programs.

    Return its pid, and the pid of its child from which this process descends.
    """
    child = None
    for pid in lineage():
        if child and procs.read_text(f"/proc/{pid}/comm").strip().startswith(tuple(daemons)):
            return pid, child
        child = pid
    return None


def environment_at_start(pid: int) -> dict[str, str]:
    """Return the variables with which a process was started. There are none if it is another user's."""
    entries = procs.read_text(f"/proc/{pid}/environ").split("\0")
    return {name: value for name, equals, value in (entry.partition("=") for entry in entries) if equals}


def title(pid: int) -> str:
    """Return a process's command line, as `ps` shows it."""
    return procs.read_text(f"/proc/{pid}/cmdline").replace("\0", " ")


def has_a_terminal(pid: int) -> bool:
    return procs.stat_fields(pid)[4:5] not in ([], ["0"])  # tty_nr in proc(5)
