"""`once_per_machine`: preprocessing inside a script, under any launcher and with no collective to time out."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import sys
import time
from collections.abc import Callable

import filelock

from .errors import LaunchError
from .node.prepare.folder import Folder, read_json
from .node.system.digests import digest
from .node.system.private_dir import NodeError, node_dir, write_whole
from .node.system.procs import boot_id, stat_fields
from .node.wire.frames import Message

_called: dict[str, list[Callable[[], object]]] = {}
_reported: set[str] = set()  # failed tries that this process has been told of, and may now repeat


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
            state = os.path.join(os.path.abspath(dir), ".launch") if dir else node_dir("once")
            folder = Folder(os.path.join(state, f"once-{identity}"), _who(), _say)
            before = folder.marker(), read_json(folder.path + "/try.json")
            if before[0] and (dir or key is not None):
                return
            # One process for each machine goes on to the folder, which may be on a slow or lockless file system.
            queued = _queue(held, os.path.join(node_dir("once"), digest(folder.path) + ".lock"))
            folder.lock()
            held.callback(folder.unlock)
            marker, last = folder.marker(), read_json(folder.path + "/try.json")
            if marker and (dir or key is not None or marker != before[0] or _in_my_lifetime(marker)):
                return
            if last and not marker and last["id"] not in _reported:
                witnessed = last != before[1] or ((queued or folder.waited) and "error" not in last)
                if witnessed or _in_my_lifetime(last):
                    _reported.add(last["id"])
                    raise LaunchError(_describe(name, last))
            folder.unmark()
            this = {"id": os.urandom(8).hex(), "who": _who(), **_now()}
            _reported.add(str(this["id"]))
            write_whole(folder.path + "/try.json", json.dumps(this).encode())
        except (OSError, NodeError) as error:
            raise LaunchError(
                f"once_per_machine cannot keep its marker: {error}. Give dir= a writable folder."
            ) from None
        try:
            fn()
        except BaseException as error:
            with contextlib.suppress(OSError):
                failed = {**this, **_now(), "error": f"{type(error).__name__}: {error}"[:500]}
                write_whole(folder.path + "/try.json", json.dumps(failed).encode())
            raise
        try:
            folder.mark(identity, **_now())
            os.unlink(folder.path + "/try.json")
        except (OSError, NodeError) as error:
            raise LaunchError(f"once_per_machine cannot record that {name} has finished: {error}") from None


def _identify(fn: Callable[[], object], name: str, script: str) -> str:
    """Lambdas and partials share a name, so tell them apart by their order, which is the same in every rank."""
    namesakes = _called.setdefault(name, [])
    if fn not in namesakes:
        namesakes.append(fn)
    return digest(name, namesakes.index(fn), script)


def _queue(held: contextlib.ExitStack, path: str) -> bool:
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
    print(f"once_per_machine: {'warning: ' * warning}{text}", file=sys.stderr)


def _now() -> Message:
    return {
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "boot": boot_id(),
        "at": time.clock_gettime(time.CLOCK_BOOTTIME),
    }


def _in_my_lifetime(record: Message) -> bool:
    """A rank that comes late must share its siblings' outcome, while a later run starts afresh."""
    started = (int(stat_fields("self")[19]) + 1) / os.sysconf("SC_CLK_TCK")
    return record.get("boot") == boot_id() and record.get("at", 0) > started


def _describe(name: str, last: Message) -> str:
    where = f"{last['who']} (pid {last['pid']} on {last['host']})"
    if "error" in last:
        return f"once_per_machine: {name} failed in {where} with {last['error']}"
    return f"once_per_machine: {name} died in {where}, killed by a signal such as SIGBUS or by the OOM killer"
