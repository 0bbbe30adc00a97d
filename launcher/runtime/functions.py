"""The caller's side of a job whose target or `prepare=` is a Python function, and not a script.

It pickles the call for the hosts, and unpickles what the ranks return or raise. Of what comes from a host, only this is
ever unpickled, and only from the caller's own job.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import inspect
import io
import os
import pickle
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import cloudpickle

from ..errors import LaunchError, RemoteError
from ..node.system.digests import file_digest
from ..results import Verdict


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A cloudpickler that keeps the file names of code, which recent versions blank out: tracebacks need them."""

    def reducer_override(self, value: object) -> Any:
        if not isinstance(value, types.CodeType):
            return super().reducer_override(value)
        build, parts = self.dispatch_table[types.CodeType](value)
        return build, tuple(value.co_filename if part == "<dynamic-code>" else part for part in parts)


def pack(function: Callable[..., object], args: Sequence[Any]) -> bytes:
    """Pickle the caller's import folders, and then a call.

    A module's function is pickled by its name, so the host needs those folders to import it.
    """
    installed = (sys.prefix, sys.base_prefix)
    folders = [os.path.abspath(each) for each in sys.path if not each.startswith(installed) and "-packages" not in each]
    packed = io.BytesIO()
    pickle.dump(folders, packed)
    try:
        _Pickler(packed).dump((function, tuple(args)))
    except Exception as error:
        name = getattr(function, "__name__", "the function")
        raise LaunchError(
            f"{name} or its arguments cannot be pickled ({error}). Create files, locks and connections inside it."
        ) from error
    return packed.getvalue()


def identity(function: Callable[..., object]) -> str:
    """Return a digest that changes when a `prepare=` function does, but not with each session or notebook cell."""
    return hashlib.sha256(ascii(_stable(function, 3)).encode()).hexdigest()


def _is_installed(path: str) -> bool:
    return path.startswith((sys.base_prefix, sys.prefix)) or "-packages/" in path


def _stable(value: Any, depth: int) -> object:
    """Describe a value in a way that is the same in every interpreter, with source text for functions and classes.

    `depth` is 3 for the function itself, whose defaults, globals and closure count too, and falls with each container.
    Containers are taken apart only down to a depth of -3, and deeper ones are pickled whole.
    """
    if isinstance(value, (set, frozenset)):  # their order changes with every interpreter
        return sorted(ascii(_stable(item, depth)) for item in value)
    if isinstance(value, (dict, list, tuple)) and depth > -3:
        return [_stable(item, depth - 1) for item in (value.items() if isinstance(value, dict) else value)]
    if inspect.ismodule(value) and not _is_installed(getattr(value, "__file__", None) or sys.base_prefix):
        with contextlib.suppress(OSError):
            return file_digest(str(value.__file__))
    if isinstance(value, functools.partial):
        return _stable(value.func, depth), _stable((value.args, value.keywords), depth)
    with contextlib.suppress(OSError, TypeError, ValueError):
        if inspect.isclass(value) or (inspect.isfunction(value) and depth < 3):
            return inspect.getsource(value)
        if inspect.isfunction(value):
            found = inspect.getclosurevars(value)
            used = sorted({**found.globals, **found.nonlocals}.items())
            return inspect.getsource(value), _stable([value.__defaults__, value.__kwdefaults__, *used], depth)
    try:
        return hashlib.sha256(cloudpickle.dumps(value)).hexdigest()
    except Exception:  # a module's function is sent by name, so what it uses need not be picklable
        return type(value).__name__


def values(returned: Mapping[int, bytearray], world: int) -> list[Any]:
    """Unpickle what each rank returned. One that left through sys.exit(0) returned nothing, and gets None."""
    results = []
    for rank in range(world):
        try:
            results.append(pickle.loads(returned[rank]) if rank in returned else None)
        except Exception as error:
            fix = "Return plain data, with tensors on the CPU."
            raise LaunchError(f"what rank {rank} returned cannot be unpickled here ({error}). {fix}") from error
    return results


def exception(body: bytearray | None, verdict: Verdict) -> BaseException | None:
    """Rebuild the exception of the rank that the verdict blames, with the remote traceback as its cause."""
    if not verdict.traceback:
        return None
    remote = RemoteError(f"on {verdict.host}:\n{verdict.traceback}")
    with contextlib.suppress(Exception):
        error = pickle.loads(body or b"")
        if isinstance(error, BaseException):
            error.__cause__ = remote
            return error
    return remote
