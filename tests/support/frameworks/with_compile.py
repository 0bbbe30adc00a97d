import torch
import torch.distributed as dist
from proof import Model, report, samples
from torch.utils.data import DataLoader, DistributedSampler

dist.init_process_group("gloo")
model, data = Model(), samples()
compiled = torch.compile(torch.nn.parallel.DistributedDataParallel(model), backend="aot_eager")
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for batch in DataLoader(data, batch_size=4, sampler=DistributedSampler(data)):
    optimizer.zero_grad()
    compiled(**batch)["loss"].backward()
    optimizer.step()
report(model)
dist.barrier()
dist.destroy_process_group()
