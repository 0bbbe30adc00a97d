"""What the jobs on GPUs share. They run on real GPUs and on simulated ones, where losses mean nothing."""

import datetime
import os
from pathlib import Path

import torch
import torch.distributed as dist

RANK, WORLD = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
GPU = int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count()
WIDTH = 256


def start():
    if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > torch.cuda.device_count():
        # NCCL refuses two ranks on one GPU, unless it takes them for two hosts: see getHostHash in its misc/utils.cc.
        # They then talk over sockets, and must not be taken for hosts that NVLink joins.
        os.environ.update(NCCL_HOSTID=f"rank{RANK}", NCCL_NET="Socket", NCCL_SOCKET_IFNAME="lo", NCCL_MNNVL_ENABLE="0")
    torch.cuda.set_device(GPU)
    dist.init_process_group("nccl", device_id=torch.device("cuda", GPU))


def set_timeout(seconds):
    """Have NCCL's watchdog give up sooner from now on. A short time-out from the start would end a slow start."""
    c10d = dist.distributed_c10d
    for group in list(c10d._world.pg_map):
        (getattr(dist, "set_timeout", None) or c10d._set_pg_timeout)(datetime.timedelta(seconds=seconds), group)


def fault(kind):
    """Break this rank's simulated GPU: 'stuck', 'cut', 'slow 3' or 'error 214'."""
    with Path(os.environ["SIMGPU_DIR"], "faults").open("a") as file:
        print(f"{os.uname().nodename}:{GPU} {kind}", file=file)


def work(seconds):
    """Keep the GPU busy for about this long, and return at once."""
    torch.cuda._sleep(int(seconds * 1e9))


def layer():
    return torch.nn.Sequential(torch.nn.Linear(WIDTH, WIDTH, device="cuda"), torch.nn.GELU())


def batch():
    return torch.ones(32, WIDTH, device="cuda")
