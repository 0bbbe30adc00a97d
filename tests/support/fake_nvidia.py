"""Gives a test's hosts the simulation's nvidia-smi, and a dmesg, without the rest of the simulation or CUDA's torch."""

import os
import sys
from pathlib import Path

NVIDIA_SMI = Path(__file__).with_name("simgpu") / "nvidia-smi"


def install(place, count=3):
    """Each host then has `count` GPUs. GPU N is on the bus 0000:0M:00, where M is N + 1."""
    folder = place / ".gpus"
    folder.mkdir()
    settings = f"SIMGPU_DIR={folder} SIMGPU_COUNT={count}"
    place.write("bin/nvidia-smi", f'#!/bin/sh\n{settings} exec {sys.executable} -IS {NVIDIA_SMI} "$@"', True)
    place.write("bin/dmesg", f"#!/bin/sh\ncat {folder}/$(uname -n).dmesg", True)
    place.env["PATH"] = f"{place / 'bin'}:{place.env['PATH']}"


def afflict(place, state, host=None):
    """Have GPU 1 of a host answer with these values, in place of those of an earlier call.

    A value of None stands for a field that the driver does not know. "dmesg" is the kernel's log, and "fault" is one of
    the simulation's faults, such as "lost".
    """
    folder, host, state = place / ".gpus", host or os.uname()[1], dict(state)
    (folder / f"{host}.dmesg").write_text(state.pop("dmesg", ""))
    faults = [state.pop("fault")] if "fault" in state else []
    faults += [f"says {name}={'unknown' if value is None else value}" for name, value in state.items()]
    (folder / f"{host}.faults").write_text("".join(f"{host}:1 {fault}\n" for fault in faults))
    (folder / "draft").write_text("".join(path.read_text() for path in folder.glob("*.faults")))
    (folder / "draft").replace(folder / "faults")
