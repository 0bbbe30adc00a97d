"""The last rank indexes out of range on its GPU, while the others wait for it in an all-reduce."""

import ctypes
import os

import torch
import torch.distributed as dist
from common import RANK, WORLD, batch, start


def index_out_of_range():
    if "SIMGPU_DIR" in os.environ:
        # A simulated GPU does not run the kernel that would assert. 710 is cudaErrorAssert.
        ctypes.CDLL(None).simgpu_fail_a_kernel(710)
    batch()[torch.tensor([1000], device="cuda")].cpu()


start()
for step in range(3):
    if (RANK, step) == (WORLD - 1, 2):
        index_out_of_range()
    dist.all_reduce(values := batch())
    values.cpu()
