"""The two load tests of the deep check: matrix products on one device, and an all-reduce among several.

Each checks its result and measures its speed. runner.py calls it in a process of its own, and passes it the torch
module. The code is the same on GPUs and on CPUs, for which `gpu` is None.
"""

from __future__ import annotations

import contextlib
import datetime
import signal
import time
from typing import Any, Iterator

from ..wire.trials import LONGEST, AllReducePart, Trial

# How long to multiply, how long one all-reduce should take, and of how many all-reduces the median is taken.
_PRODUCTS_SECONDS, _ALL_REDUCE_SECONDS, _REPEATS = 0.5, 0.1, 5
_CPU_MATRIX_SIZE, _GPU_MATRIX_SIZE = 384, 8192
TIMED_OUT = -signal.SIGALRM  # the exit status of a process whose all-reduce has taken too long


class WrongResult(RuntimeError):
    """A device or a link has worked without an error, and given the wrong numbers."""


def _device(torch: Any, gpu: int | None) -> Any:
    torch.set_num_threads(1)
    if gpu is None:
        return torch.device("cpu")
    torch.cuda.set_device(gpu)
    return torch.device("cuda", gpu)


@contextlib.contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """Have the kernel end this process with `TIMED_OUT`, unless the block is left in time.

    A thread that waits for a GPU cannot be interrupted. torch's own time-out for NCCL is of no use here, since its
    watchdog sleeps for another minute before it acts (`Watchdog::runLoop` in c10d/ProcessGroupNCCL.cpp).
    """
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def multiply(torch: Any, gpu: int | None) -> Trial:
    """Multiply matrices for a moment, and return the operations per second.

    Entries of -1, 0 and 1 make every product exact, even in half precision, so any difference is a fault.
    """
    device = _device(torch, gpu)
    size, dtype = (_CPU_MATRIX_SIZE, torch.float32) if gpu is None else (_GPU_MATRIX_SIZE, torch.float16)
    left, right = (torch.randint(-1, 2, (size, size), dtype=torch.float32) for _ in range(2))
    row_sums = left @ right.sum(1)
    left, right = left.to(device, dtype), right.to(device, dtype)
    first = left @ right
    is_right = torch.equal(first.sum(1, dtype=torch.float32).cpu(), row_sums)
    began, count = time.monotonic(), 0
    while is_right and (seconds := time.monotonic() - began) < _PRODUCTS_SECONDS:
        is_right = torch.equal(left @ right, first)  # comparing also waits for the GPU to finish
        count += 1
    if not is_right:
        raise WrongResult("a matrix product came out wrong")
    model = "CPU" if gpu is None else torch.cuda.get_device_name(gpu)
    return Trial(2 * size**3 * count / seconds, model, gpu is not None)


def all_reduce(torch: Any, gpu: int | None, meeting: AllReducePart, peer_timeout: float) -> Trial:
    """Join a process group, and return the bandwidth of its all-reduce in bytes per second.

    The tensor grows until one all-reduce takes a while, so that a slow link is measured and does not time out. If an
    all-reduce takes more than `peer_timeout` seconds, the process ends with the status `TIMED_OUT`.
    """
    device, dist = _device(torch, gpu), torch.distributed
    rank, world, timeout = meeting.first_rank + (gpu or 0), meeting.world, datetime.timedelta(seconds=peer_timeout)
    store = dist.TCPStore(meeting.address, meeting.port, world, rank == 0, timeout)
    # NCCL's watchdog is given so long that it never times out first.
    backend, patience = ("gloo", timeout) if gpu is None else ("nccl", datetime.timedelta(seconds=LONGEST))
    dist.init_process_group(backend, store=store, rank=rank, world_size=world, timeout=patience)
    if gpu is not None:
        # NCCL starts in its first call, which can be slow on a healthy host. So only the whole trial's limit holds.
        dist.all_reduce(torch.zeros(1, device=device))

    def slowest_of_all(seconds: float) -> float:
        """Return the slowest rank's time. All ranks get the same answer, and so make the same calls."""
        shared = torch.tensor([seconds], device=device)
        dist.all_reduce(shared, dist.ReduceOp.MAX)
        return float(shared.item())

    @_time_limit(peer_timeout)
    def timed(elements: int) -> float:
        values = torch.full((elements,), rank + 1.0, device=device)
        slowest_of_all(0)  # acts as a barrier, so that all ranks start together
        began = time.monotonic()
        dist.all_reduce(values)
        values[0].item()  # waits for the GPU to finish
        seconds = time.monotonic() - began
        is_right = bool((values == world * (world + 1) / 2).all())  # the sum of 1 to `world`
        # An all-reduce also ends, with its sum unfinished, when its communicator is aborted. The next call then raises.
        slowest = slowest_of_all(seconds)
        if not is_right:
            raise WrongResult("an all-reduce came out wrong")
        return slowest

    elements, most_elements = 1 << 16, 1 << (22 if gpu is None else 26)
    timed(elements)  # a warm-up, since NCCL makes each connection at its first use
    # A size that seems slow is timed a second time, in case that was chance.
    while elements < most_elements and (timed(elements) < _ALL_REDUCE_SECONDS or timed(elements) < _ALL_REDUCE_SECONDS):
        elements *= 4
    seconds = sorted(timed(elements) for _ in range(_REPEATS))[_REPEATS // 2]
    dist.destroy_process_group()
    # The bus bandwidth, as nccl-tests counts it. An element has 4 bytes.
    return Trial(4 * elements / seconds * 2 * (world - 1) / world, on_a_gpu=gpu is not None)
