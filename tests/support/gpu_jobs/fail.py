"""The last rank fails on its GPU, while the others wait for it in an all-reduce."""

import argparse
import ctypes
import os

import torch
import torch.distributed as dist
from common import GPU, RANK, WORLD, batch, start


def run_out_of_memory():
    """Ask for more than there is at once, which takes nothing away from the GPU's other users."""
    torch.empty(2 * torch.cuda.get_device_properties(GPU).total_memory, dtype=torch.uint8, device="cuda")


def index_out_of_range():
    if "SIMGPU_DIR" in os.environ:
        # A simulated GPU does not run the kernel that would assert. 710 is cudaErrorAssert.
        ctypes.CDLL(None).simgpu_fail_a_kernel(710)
    batch()[torch.tensor([1000], device="cuda")].cpu()


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("how", choices=["run_out_of_memory", "index_out_of_range"])
args = parser.parse_args()
start()
for step in range(3):
    if (RANK, step) == (WORLD - 1, 2):
        globals()[args.how]()
    dist.all_reduce(values := batch())
    values.cpu()
