"""Gives a test's hosts simulated GPUs. The README beside this file says what is simulated."""

import os
import sys
from pathlib import Path

BUILT = Path(sys.prefix, "simgpu")  # scripts/simgpu --install makes it, in the environment with CUDA's torch


def install(place):
    """Have every command of this place, on whichever host, see four GPUs."""
    (place / ".gpus").mkdir()
    place.env |= {
        "SIMGPU_DIR": str(place / ".gpus"),
        "LD_PRELOAD": str(BUILT / "lib/libsimgpu.so"),
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, (str(BUILT / "lib"), place.env.get("LD_LIBRARY_PATH")))),
        "PATH": f"{BUILT / 'bin'}:{place.env['PATH']}",
    }
    return place


# The options that take the simulation along to other hosts.
FORWARDING = ("--env", "SIMGPU_*", "--env", "LD_PRELOAD", "--env", "LD_LIBRARY_PATH", "--env", "PATH")

FOR_THE_DEEP_CHECK = Path(__file__).parent / "trials"  # to be put on PYTHONPATH
