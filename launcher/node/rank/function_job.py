"""The body of a rank in a function job, one that `launcher.run()` was given a Python function for.

It unpickles the function from a file that the agent has left open, calls it, and writes the pickled result or exception
into a pipe, which leads back to the caller.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import sys
from typing import Any

from ..location import NODE_FOLDER
from . import descriptors


def call() -> None:
    cloudpickle = _bundled_cloudpickle()
    pid = os.getpid()

    def send(body: bytes) -> None:
        if os.getpid() != pid:  # a process that the function forked must not send a result
            return
        if (fd := descriptors.find("value")) is None:
            raise RuntimeError("the function closed the descriptor that carries its result. Use os.closerange().")
        with open(fd, "wb") as pipe:
            pipe.write(body)

    # Opened anew, since the ranks of a node would otherwise share one file offset.
    with open(f"/proc/self/fd/{descriptors.find('payload')}", "rb") as payload:
        sys.path[:0] = pickle.load(payload)
        function, args = pickle.load(payload)
    _add_to_main(function, args)
    try:
        value = function(*args)
    except Exception as error:
        with contextlib.suppress(Exception):  # an error that cannot be pickled is still reported as text
            send(cloudpickle.dumps(error))
        raise
    try:
        body = cloudpickle.dumps(value if "RANK" in os.environ else None)
    except Exception as error:
        raise TypeError(f"the function's return value cannot be pickled: {error}") from None
    send(body)


def _add_to_main(function: Any, args: tuple[Any, ...]) -> None:
    """Put the caller's classes and functions where plain pickle, and so torch.save, looks for them."""
    used = [function, *args, *getattr(getattr(function, "func", function), "__globals__", {}).values()]
    for value in (*used, *map(type, used)):
        if getattr(value, "__module__", None) == "__main__" and isinstance(getattr(value, "__qualname__", None), str):
            vars(sys.modules["__main__"]).setdefault(value.__qualname__, value)


def _bundled_cloudpickle() -> Any:
    """Import the copy that came with the agent: a pickle is only good for the version that wrote it."""
    sys.path.insert(0, os.path.dirname(NODE_FOLDER) + "/carried")
    try:
        return __import__("cloudpickle")
    finally:
        del sys.path[0]
