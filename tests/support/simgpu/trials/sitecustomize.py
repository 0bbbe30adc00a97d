"""Fits launch's deep check to the simulated GPUs, when this folder is on PYTHONPATH.

They compute no matrix products, so the check would rightly reject them. They are also made slow, so that small
matrices and tensors, which cost little CPU, take long enough to be timed. A test may put code into SIMGPU_IN_TRIALS,
which then runs in each trial's process, with `os` and `torch`. SIMGPU_PEER_TIMEOUT shortens the check's 30 s.
"""

import os
import sys


def loaded(name):
    return next(module for full_name, module in sys.modules.items() if full_name.endswith(f"trials.{name}"))


def in_the_runner():
    runner = loaded("runner")
    runner._PEER_TIMEOUT = float(os.environ.get("SIMGPU_PEER_TIMEOUT", runner._PEER_TIMEOUT))


def in_a_trial():
    torch, workloads = sys.modules["torch"], loaded("workloads")
    equal = torch.equal
    torch.equal = lambda first, second: equal(first, second) or True  # it still waits for the GPU
    workloads._GPU_MATRIX_SIZE = 256
    os.environ.update(SIMGPU_TFLOPS="0.0003", SIMGPU_LINK_GBPS="0.0025")  # about 0.1 s for a product or an all-reduce
    exec(os.environ.get("SIMGPU_IN_TRIALS", ""), {"os": os, "torch": torch})


if "trials" in sys.orig_argv:
    os.register_at_fork(before=in_the_runner, after_in_child=in_a_trial)
