"""Ends well if NCCL can all-reduce between two ranks on one GPU. It forks them itself, so launch plays no part."""

import multiprocessing.connection
import os
import socket
import sys

import torch
import torch.distributed as dist


def rank(number):
    os.environ.update(RANK=str(number), LOCAL_RANK=str(number))
    from common import start

    start()
    dist.all_reduce(count := torch.ones(1, device="cuda"))
    assert count.item() == 2
    dist.destroy_process_group()


with socket.create_server(("127.0.0.1", 0)) as free:
    port = free.getsockname()[1]
os.environ.update(WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
ranks = [multiprocessing.get_context("fork").Process(target=rank, args=[number], daemon=True) for number in (0, 1)]
for each in ranks:
    each.start()
while ranks:
    multiprocessing.connection.wait([each.sentinel for each in ranks])
    ranks = [each for each in ranks if each.exitcode != 0]
    if any(each.exitcode for each in ranks):
        sys.exit(1)  # which ends the other too
