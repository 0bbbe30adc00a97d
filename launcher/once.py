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
from collections.abc import Callable, Iterator

import filelock

from .errors import LaunchError
from .node.prepare import markers
from .node.prepare.folder import SharedFolder
from .node.prepare.function_outline import FunctionOutline
from .node.prepare.markers import Marker, OnceCall
from .node.prepare.remembered_call import RememberedCall, project, started_at
from .node.system.digests import digest
from .node.system.private_dir import NodeError, node_dir
from .node.system.procs import boot_id, since_boot

_called: dict[str, list[object]] = {}  # the functions that this process has passed, by name
# The ids of the calls that this process has made itself, or whose failure it has raised. It may repeat those.
_known_calls: set[str] = set()


def once_per_machine(
    fn: Callable[[], object], *, key: str | None = None, dir: str | os.PathLike[str] | None = None
) -> None:
    """Have one process call `fn`, while every other caller waits until it has returned.

    With `dir`, the folder that `fn` writes to, machines that share it do the work once between them. With `dir` or
    `key`, finished work is remembered for as long as its files stay as they are; with neither, each run does it once.
    If `fn` raises, or its process dies, every waiter gets a LaunchError.
    """
    name = getattr(fn, "__qualname__", type(fn).__name__)
    if not callable(fn):
        raise LaunchError("once_per_machine takes the function itself: write once_per_machine(build), without ().")
    with contextlib.ExitStack() as held:
        with _explained("cannot keep its marker", "Give dir= a writable folder."):
            folder, remembered = _open(fn, name, key, os.path.abspath(dir) if dir else None)
            if marker := _finished_work(held, folder, remembered, name):
                folder.unlock()  # other machines can catch up meanwhile
                folder.catch_up(marker.token)
                return
            folder.begin_work()
            call = OnceCall(os.urandom(8).hex(), _who(), socket.gethostname(), os.getpid(), boot_id(), since_boot())
            _known_calls.add(call.id)
            markers.write(_call_file(folder), call)
        try:
            with remembered.watching() if remembered else contextlib.nullcontext():
                fn()
        except BaseException as error:
            with contextlib.suppress(OSError):
                call.at, call.error = since_boot(), f"{type(error).__name__}: {error}"[:500]
                markers.write(_call_file(folder), call)
            raise
        with _explained(f"cannot record that {name} has finished"):
            folder.end_work()
            marker = remembered.record() if remembered else folder.new_marker("", signed=True)
            folder.mark(marker)
            if remembered:
                remembered.accept(marker)
                if remembered.caveat:
                    _say(remembered.caveat, True)
            with contextlib.suppress(FileNotFoundError):
                os.unlink(_call_file(folder))


@contextlib.contextmanager
def _explained(what: str, fix: str = "") -> Iterator[None]:
    try:
        yield
    except (OSError, NodeError) as error:
        raise LaunchError(f"once_per_machine {what}: {error}" + (fix and f". {fix}")) from None


def _open(
    fn: Callable[[], object], name: str, key: str | None, output: str | None
) -> tuple[SharedFolder, RememberedCall | None]:
    """Return the folder of this call's marker, and what judges finished work there, if that is to be remembered."""
    outline = FunctionOutline(fn) if output or key is not None else None
    if key is not None:
        identity = digest(key)
    else:
        # Lambdas and partials share a name, so they are told apart by the order in which they are passed.
        namesakes, this_one = _called.setdefault(name, []), (fn, outline and outline.digest)
        if this_one not in namesakes:
            namesakes.append(this_one)
        identity = digest(name, namesakes.index(this_one), "" if output else os.path.abspath(sys.argv[0]))
    state = os.path.join(output, ".launch") if output else node_dir("once", digest(project()))
    folder = SharedFolder(os.path.join(state, f"once-{identity}"), output, _who(), _say)
    return folder, RememberedCall(folder, output, name, outline, has_a_key=key is not None) if outline else None


def _finished_work(
    held: contextlib.ExitStack, folder: SharedFolder, remembered: RememberedCall | None, name: str
) -> Marker | None:
    """Return the marker of work that serves this call, or None with the locks in `held`, to do the work."""
    # The marker and the record of a call, as they are before waiting for the locks.
    before, call_before = folder.marker(), markers.read(OnceCall, _call_file(folder))
    if before and remembered:
        is_read_only = not os.access(folder.path, os.W_OK)  # it cannot be locked then, but its work can be used
        if remembered.is_decided(before) or (is_read_only and not remembered.why_stale(before)):
            return before
    # One process for each machine goes on to the folder, which may be on a slow or lockless file system.
    waited_on_machine = _take_machine_lock(held, os.path.join(node_dir("once"), digest(folder.path) + ".lock"))
    folder.lock()
    held.callback(folder.unlock)
    marker, last_call = folder.marker(), markers.read(OnceCall, _call_file(folder))
    if marker and remembered:
        if remembered.is_decided(marker):
            return marker
        if not (why := remembered.why_stale(marker)):
            remembered.accept(marker)
            return marker
        _say(f"{name} runs again, since {why}", False)
    elif marker:
        # Without `dir` or `key`, only a marker of this run counts: one that was written since this process began.
        if marker != before or _is_from_my_lifetime(marker):
            return marker
    elif last_call and last_call.id not in _known_calls:
        # A call has begun and left no marker, so it failed or its process died. That is an error here too if it
        # happened while this process waited, or was alive. The failure of an earlier run is tried again.
        witnessed = last_call != call_before or ((waited_on_machine or folder.waited) and not last_call.error)
        if witnessed or _is_from_my_lifetime(last_call):
            _known_calls.add(last_call.id)
            raise LaunchError(_describe_failure(name, last_call))
    return None


def _call_file(folder: SharedFolder) -> str:
    return os.path.join(folder.path, "try.json")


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
    return record.boot == boot_id() and (record.at or 0) > started_at()


def _describe_failure(name: str, last: OnceCall) -> str:
    where = f"{last.who} (pid {last.pid} on {last.host})"
    if last.error:
        return f"once_per_machine: {name} failed in {where} with {last.error}"
    return f"once_per_machine: {name} died in {where}, killed by a signal such as SIGBUS or by the OOM killer"
