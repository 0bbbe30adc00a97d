"""How many tests run at once: a fixed few, and more while the processors have time to spare.

Many tests mostly wait, for a grace period or for Slurm. A few workers would leave the cores idle for that long, and
many would crowd the tests that compute until those miss their deadlines.
"""

import contextlib
import fcntl
import os
import time
from pathlib import Path

SPARE_CORES = 0.3


def idle_seconds():
    """Return the sum over all cores since the boot: see proc_stat(5)."""
    return int(Path("/proc/stat").read_text().split()[4]) / os.sysconf("SC_CLK_TCK")


def has_time_to_spare():
    began, idle = time.monotonic(), idle_seconds()
    time.sleep(0.2)
    return (idle_seconds() - idle) / (time.monotonic() - began) > SPARE_CORES


@contextlib.contextmanager
def turn(folder, at_once):
    """Wait until this worker may run a test. All workers give the same folder."""
    running = folder / f"{os.getpid()}.running"
    with open(folder / "queue", "a") as queue:
        fcntl.flock(queue, fcntl.LOCK_EX)  # one at a time, so that each sees the load of the one before
        while len(list(folder.glob("*.running"))) >= at_once and not has_time_to_spare():
            pass
        running.touch()
    try:
        yield
    finally:
        running.unlink()
