"""Function jobs on the caller's side. This is the only place that unpickles, and only what its own job returned."""

from __future__ import annotations

import contextlib
import hashlib
import inspect
import os
import pickle
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import cloudpickle

from .errors import LaunchError, RemoteError
from .results import Verdict


def pack(function: Callable[..., object], args: Sequence[Any]) -> bytes:
    """Pickle the caller's own import folders, then the call: a module's function travels by name."""
    installed = (sys.prefix, sys.base_prefix)
    folders = [os.path.abspath(each) for each in sys.path if not each.startswith(installed) and "-packages" not in each]
    try:
        return pickle.dumps(folders) + bytes(cloudpickle.dumps((function, tuple(args))))
    except Exception as error:
        name = getattr(function, "__name__", "the function")
        raise LaunchError(
            f"{name} or its arguments cannot be pickled ({error}). Create files, locks and connections inside it."
        ) from error


def identity(function: Callable[..., object]) -> str:
    """Return what changes when a `prepare=` function does, but not with each session or notebook cell."""
    try:
        source = inspect.getsource(function)
        found = inspect.getclosurevars(function)
    except (OSError, TypeError, ValueError):
        return hashlib.sha256(cloudpickle.dumps(function)).hexdigest()
    hasher = hashlib.sha256(source.encode())
    used = {**found.globals, **found.nonlocals, "": (function.__defaults__, function.__kwdefaults__)}
    for _, value in sorted(used.items()):
        try:
            hasher.update(inspect.getsource(value).encode() if inspect.isfunction(value) else cloudpickle.dumps(value))
        except Exception:  # a module's function is sent by name, so what it uses need not be picklable
            hasher.update(type(value).__name__.encode())
    return hasher.hexdigest()


def values(returned: Mapping[int, bytearray], world: int) -> list[Any]:
    """A rank that left through sys.exit(0) returned nothing."""
    results = []
    for rank in range(world):
        try:
            results.append(pickle.loads(returned[rank]) if rank in returned else None)
        except Exception as error:
            fix = "Return plain data, with tensors on the CPU."
            raise LaunchError(f"what rank {rank} returned cannot be unpickled here ({error}). {fix}") from error
    return results


def exception(body: bytearray | None, verdict: Verdict) -> BaseException | None:
    """Rebuild the culprit's exception, with the remote traceback as its cause."""
    if not verdict.traceback:
        return None
    remote = RemoteError(f"on {verdict.host}:\n{verdict.traceback}")
    with contextlib.suppress(Exception):
        error = pickle.loads(body or b"")
        if isinstance(error, BaseException):
            error.__cause__ = remote
            return error
    return remote
