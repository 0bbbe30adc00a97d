"""A DDP job that loses time in one way, or in none: `losing.py CASE`. It runs until there is a file called `enough`.

Long sleeps stand for its work, so that on a crowded machine a rank's wait for a core does not make it a slow one.
"""

import itertools
import os
import sys
import time

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader


class Samples:
    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        is_slow = case in ("slow-workers", "spawned-workers") or (case == "one-slow-worker" and rank == 1)
        time.sleep((0.2 + 0.002 * rank) if is_slow else 0.001)  # the line of waits-for-data
        if case == "slow-rank" and rank == 1:
            time.sleep(0.08)  # the line of slow-rank
        return torch.full((8,), float(index % 97 + rank))


def hand_over(model):
    torch.save(model.state_dict(), "weights.pt")
    time.sleep(1 if case == "slow-checkpoints" else 0.03)  # the line of slow-checkpoints


def train_and_save_model():
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
    optimizer, stop = torch.optim.SGD(model.parameters(), lr=1e-6), torch.zeros(1)
    workers = {"num_workers": int(case != "slow-rank")}
    if case == "spawned-workers":
        workers["multiprocessing_context"] = "spawn"
    loader = DataLoader(Samples(), 4, **workers)
    if case == "short-epochs":
        os.register_at_fork(before=lambda: time.sleep(1))  # as a large process takes to fork
        loader = DataLoader(range(16), 4, num_workers=1, collate_fn=lambda _: torch.randn(4, 8))  # the line of a loader
    for step, batch in enumerate(itertools.chain.from_iterable(itertools.repeat(loader)), 1):
        model(batch).mean().backward()
        optimizer.step()
        time.sleep(0.2)
        if step % 10 == 0 and rank == 0 and case == "inline-checkpoints":
            torch.save(model.state_dict(), "weights.pt")
            time.sleep(1)  # the line of an upload
        elif step % 10 == 0 and rank == 0:
            hand_over(model)
        if step == 5:
            print("settled")
        dist.all_reduce(stop.fill_(os.path.exists("enough")))
        if stop:
            break


case, rank = sys.argv[1], int(os.environ["RANK"])
if __name__ == "__main__":
    train_and_save_model()
