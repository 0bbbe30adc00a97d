"""How a rank that was forked from `--preload`'s process ends.

What was preloaded is frozen, so Python's last collection passes over it. If the script has patched a function into
any of it, all the script's globals would then stay alive, and a file among them would never be flushed.
"""

from __future__ import annotations

import atexit
import contextlib
import gc
import io
import os

from ..system import procs

# By id, since comparing classes would run the code of their metaclass.
_BUFFERED = {id(io.TextIOWrapper), id(io.BufferedWriter), id(io.BufferedRandom)}


class QuickAfterAnError:
    """Collecting torch's objects, and its native destructors, would each take longer than all else in a restart."""

    def __enter__(self) -> None:
        self._has_raised = False
        atexit.register(lambda: _flush_files() if self._has_raised else gc.unfreeze())  # it runs after the script's

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, Exception):
            self._has_raised = True
            _skip_native_clean_up()


def _flush_files() -> None:
    for each in gc.get_objects():
        if id(type(each)) in _BUFFERED:
            with contextlib.suppress(OSError, ValueError):
                if os.path.isfile(each.fileno()):  # a pipe could block
                    each.flush()


def _skip_native_clean_up() -> None:
    libc = procs.libc
    if hasattr(libc, "on_exit"):  # glibc's. Handlers run last to first, and this one is given the status
        libc.on_exit(libc._exit, None)
        libc["__cxa_atexit"](libc.fflush, None, None)
