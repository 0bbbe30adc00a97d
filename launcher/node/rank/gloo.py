"""An exit handler for each rank, which lets gloo's threads come to rest before Python shuts down.

gloo is torch's backend for collectives on CPUs. One of its threads (`ProcessGroupGloo::runLoop`) frees a collective's
tensors after the script has moved on, and needs the GIL for that. If Python is shutting down by then, the process
aborts. `destroy_process_group` is no cure: torch's own modules often still hold the group.
"""

from __future__ import annotations

import sys
from io import FileIO
from os import listdir  # functions are bound now, since a script may patch the modules
from time import monotonic, sleep

_TIMEOUT = 5.0
_AT_WORK = b"(pt_gloo_runloop) R "  # the thread's name and state, in its stat file


def let_threads_rest() -> None:
    if "torch.distributed" not in sys.modules:
        return
    deadline = monotonic() + _TIMEOUT
    try:
        # Look twice: one thread may wake another that has just been looked at.
        while (_is_at_work() or _is_at_work()) and monotonic() < deadline:
            sleep(0.002)
    except (OSError, KeyboardInterrupt):
        pass


def _is_at_work() -> bool:
    """Tell whether one of gloo's threads is running.

    A thread that waits for the GIL is found too: each read here releases the GIL, which lets that thread run.
    """
    for thread in listdir("/proc/self/task"):
        try:
            with FileIO(f"/proc/self/task/{thread}/stat") as file:
                if _AT_WORK in file.read(64):
                    return True
        except OSError:
            continue  # the thread has ended
    return False
