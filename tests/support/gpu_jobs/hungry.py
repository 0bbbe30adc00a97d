"""Waits for two batches in each step: for one while the GPU is idle, and for one while it has work. It never ends."""

import time

import torch
from common import batch, layer, start, work


def collate(_):
    time.sleep(0.1)


start()
model = torch.nn.parallel.DistributedDataParallel(layer())
optimizer = torch.optim.SGD(model.parameters(), lr=0)
batches = iter(torch.utils.data.DataLoader(range(10**9), collate_fn=collate))
while True:
    next(batches)
    began = time.monotonic()
    model(batch()).mean().backward()
    optimizer.step()
    work(0.3)  # a real GPU's clock makes that 0.15 s or more
    next(batches)
    torch.cuda.synchronize()
    print(f"lost {0.1 / (0.1 + time.monotonic() - began):.3f}")
