"""`once_per_machine`: preprocessing inside a script, under any launcher and with no collective to time out.

It runs in the user's own processes, which agree through files alone. A lock lets one of them call the function. A
marker file then says that it has succeeded, and `try.json` that a call has begun and has not, so that waiters learn of
a failure. `node/prepare/` has the locks and the formats, which `--prepare` uses too.
"""

from __future__ import annotations

import contextlib
import os
import socket
import sys
from collections.abc import Callable

import filelock

from .errors import LaunchError
from .node.prepare import markers
from .node.prepare.folder import SharedFolder
from .node.prepare.markers import Marker, OnceCall
from .node.system.digests import digest
from .node.system.private_dir import NodeError, node_dir
from .node.system.procs import boot_id, since_boot, stat_fields

_called: dict[str, list[Callable[[], object]]] = {}  # the functions that this process has passed, by name
_reported: set[str] = set()  # ids of failed calls that this process has been told of, and may now repeat


def once_per_machine(
    fn: Callable[[], object], *, key: str | None = None, dir: str | os.PathLike[str] | None = None
) -> None:
    """Have one process call `fn`, while every other caller waits until it has returned.

    With `dir`, the folder that `fn` writes to, machines that share it do the work once between them. With `dir` or
    `key`, finished work is remembered, under its key; with neither, each run does it once. If `fn` raises, or
    its process dies, every waiter gets a LaunchError.
    """
    name = getattr(fn, "__qualname__", type(fn).__name__)
    if not callable(fn):
        raise LaunchError("once_per_machine takes the function itself: write once_per_machine(build), without ().")
    identity = digest(key) if key is not None else _identify(fn, name, "" if dir else os.path.abspath(sys.argv[0]))
    with contextlib.ExitStack() as held:
        try:
            output = os.path.abspath(dir) if dir else None
            state = os.path.join(output, ".launch") if output else node_dir("once")
            folder = SharedFolder(os.path.join(state, f"once-{identity}"), output, _who(), _say)
            call_file = os.path.join(folder.path, "try.json")
            before = folder.marker(), markers.read(OnceCall, call_file)
            if before[0] and (dir or key is not None):
                folder.catch_up(before[0].token)
                return
            # One process for each machine goes on to the folder, which may be on a slow or lockless file system.
            queued = _take_machine_lock(held, os.path.join(node_dir("once"), digest(folder.path) + ".lock"))
            folder.lock()
            held.callback(folder.unlock)
            marker, last = folder.marker(), markers.read(OnceCall, call_file)
            if marker and (dir or key is not None or marker != before[0] or _is_from_my_lifetime(marker)):
                folder.unlock()  # other machines can catch up meanwhile
                folder.catch_up(marker.token)
                return
            if last and not marker and last.id not in _reported:
                # The call failed, or its process died, while this one was waiting for it.
                witnessed = last != before[1] or ((queued or folder.waited) and not last.error)
                if witnessed or _is_from_my_lifetime(last):
                    _reported.add(last.id)
                    raise LaunchError(_describe_failure(name, last))
            folder.begin_work()
            this = OnceCall(os.urandom(8).hex(), _who(), socket.gethostname(), os.getpid(), boot_id(), since_boot())
            _reported.add(this.id)
            markers.write(call_file, this)
        except (OSError, NodeError) as error:
            raise LaunchError(
                f"once_per_machine cannot keep its marker: {error}. Give dir= a writable folder."
            ) from None
        try:
            fn()
        except BaseException as error:
            with contextlib.suppress(OSError):
                this.at, this.error = since_boot(), f"{type(error).__name__}: {error}"[:500]
                markers.write(call_file, this)
            raise
        try:
            folder.end_work()
            folder.mark(folder.new_marker(identity, signed=True))
            with contextlib.suppress(FileNotFoundError):
                os.unlink(call_file)
        except (OSError, NodeError) as error:
            raise LaunchError(f"once_per_machine cannot record that {name} has finished: {error}") from None


def _identify(fn: Callable[[], object], name: str, script: str) -> str:
    """Return a digest that names a function alike in every rank.

    Lambdas and partials share a name, so they are told apart by the order in which they are passed.
    """
    namesakes = _called.setdefault(name, [])
    if fn not in namesakes:
        namesakes.append(fn)
    return digest(name, namesakes.index(fn), script)


def _take_machine_lock(held: contextlib.ExitStack, path: str) -> bool:
    """Take this machine's lock, and return whether another process had it."""
    lock = filelock.FileLock(path)
    try:
        held.enter_context(lock.acquire(timeout=0))
    except filelock.Timeout:
        held.enter_context(lock.acquire())
        return True
    return False


def _who() -> str:
    return f"rank {os.environ['RANK']}" if "RANK" in os.environ else "a process"


def _say(text: str, warning: bool) -> None:
    print(f"once_per_machine: {'warning: ' if warning else ''}{text}", file=sys.stderr)


def _is_from_my_lifetime(record: Marker | OnceCall) -> bool:
    """Tell whether a record was written on this machine after this process started.

    A rank that comes late must share its siblings' outcome, while a later run starts afresh.
    """
    started = (int(stat_fields("self")[19]) + 1) / os.sysconf("SC_CLK_TCK")
    return record.boot == boot_id() and (record.at or 0) > started


def _describe_failure(name: str, last: OnceCall) -> str:
    where = f"{last.who} (pid {last.pid} on {last.host})"
    if last.error:
        return f"once_per_machine: {name} failed in {where} with {last.error}"
    return f"once_per_machine: {name} died in {where}, killed by a signal such as SIGBUS or by the OOM killer"
