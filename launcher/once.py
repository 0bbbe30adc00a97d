"""`once_per_machine`: preprocessing inside a script, under any launcher and with no collective to time out.

It runs in the user's own processes, which agree through files alone. A lock lets one of them call the function. A
marker file then says that it has succeeded, and `try.json` that a call has begun but not succeeded, so that waiters
learn of a failure. `node/prepare/` has the locks and the formats, which `--prepare` uses too.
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
# The ids of the calls that this process has made itself, or whose failure it has raised. It may repeat those.
_known_calls: set[str] = set()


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
            # The marker and the record of a call, as they are before waiting for the locks.
            before = folder.marker(), markers.read(OnceCall, call_file)
            if before[0] and (dir or key is not None):
                folder.catch_up(before[0].token)
                return
            # One process for each machine goes on to the folder, which may be on a slow or lockless file system.
            waited_on_machine = _take_machine_lock(held, os.path.join(node_dir("once"), digest(folder.path) + ".lock"))
            folder.lock()
            held.callback(folder.unlock)
            marker, last_call = folder.marker(), markers.read(OnceCall, call_file)
            # Without `dir` or `key`, only a marker of this run counts: one that was written since this process began.
            if marker and (dir or key is not None or marker != before[0] or _is_from_my_lifetime(marker)):
                folder.unlock()  # other machines can catch up meanwhile
                folder.catch_up(marker.token)
                return
            if last_call and not marker and last_call.id not in _known_calls:
                # A call has begun and left no marker, so it failed or its process died. That is an error here too if it
                # happened while this process waited, or was alive. The failure of an earlier run is tried again.
                witnessed = last_call != before[1] or ((waited_on_machine or folder.waited) and not last_call.error)
                if witnessed or _is_from_my_lifetime(last_call):
                    _known_calls.add(last_call.id)
                    raise LaunchError(_describe_failure(name, last_call))
            folder.begin_work()
            call = OnceCall(os.urandom(8).hex(), _who(), socket.gethostname(), os.getpid(), boot_id(), since_boot())
            _known_calls.add(call.id)
            markers.write(call_file, call)
        except (OSError, NodeError) as error:
            raise LaunchError(
                f"once_per_machine cannot keep its marker: {error}. Give dir= a writable folder."
            ) from None
        try:
            fn()
        except BaseException as error:
            with contextlib.suppress(OSError):
                call.at, call.error = since_boot(), f"{type(error).__name__}: {error}"[:500]
                markers.write(call_file, call)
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
    # Field 19 is the process's start, in clock ticks since the boot. One tick is added to round it up.
    started = (int(stat_fields("self")[19]) + 1) / os.sysconf("SC_CLK_TCK")
    return record.boot == boot_id() and (record.at or 0) > started


def _describe_failure(name: str, last: OnceCall) -> str:
    where = f"{last.who} (pid {last.pid} on {last.host})"
    if last.error:
        return f"once_per_machine: {name} failed in {where} with {last.error}"
    return f"once_per_machine: {name} died in {where}, killed by a signal such as SIGBUS or by the OOM killer"
