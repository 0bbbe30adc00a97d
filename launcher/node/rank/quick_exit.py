"""How a rank that `--preload` has forked ends: with its files flushed, and after an error, quickly.

What was preloaded is frozen by `gc.freeze`, so Python's last collection passes over it. If the script has patched a
function into any of it, all the script's globals would then stay alive, and a file among them would never be flushed.
So at exit the objects are unfrozen, or after an error, the open files are flushed directly.
"""

from __future__ import annotations

import atexit
import contextlib
import gc
import io
import os

from ..system import procs

# The buffered file classes. They are kept by id, since comparing classes would run the code of their metaclass.
_BUFFERED = {id(io.TextIOWrapper), id(io.BufferedWriter), id(io.BufferedRandom)}


class QuickAfterAnError:
    """A context around the script. If that raises, the process skips its slow clean-up.

    Collecting torch's objects, and its native destructors, would each take longer than all else in a restart.
    """

    def __enter__(self) -> None:
        self._has_raised = False
        # This is registered before the script's exit handlers, so it runs after them.
        atexit.register(lambda: _flush_files() if self._has_raised else gc.unfreeze())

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
    """Have C's `exit` flush its streams and end the process, before any library's destructor runs."""
    libc = procs.libc
    # Only glibc has `on_exit`, which passes the exit status to its handler. Handlers run last to first, so `fflush`
    # runs, and then `_exit` with that status.
    if hasattr(libc, "on_exit"):
        libc.on_exit(libc._exit, None)
        libc["__cxa_atexit"](libc.fflush, None, None)
