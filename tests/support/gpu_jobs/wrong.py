"""Trains wrongly in two ways: past the model's wrapper, and from step 12 on with weights that are NaN.

It fills its tensors with what it wants them to hold, since simulated kernels compute nothing.
"""

import math

import torch
import torch.distributed as dist
from common import RANK, batch, layer, start, work

start()
net = layer()
model = torch.nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.SGD(net.parameters(), lr=0)
for step in range(1, 20):
    net(batch()).mean().backward()
    for parameter in net.parameters():
        parameter.grad.fill_(1 + RANK)
        parameter.data.fill_(step + RANK if step < 12 else math.nan)
    optimizer.step()
    work(0.1)
    torch.cuda.synchronize()
dist.destroy_process_group()
