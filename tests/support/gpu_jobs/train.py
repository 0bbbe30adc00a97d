"""Trains under NCCL, in one of several layouts. One rank may meet an accident at some step."""

import argparse
import time

import torch
import torch.distributed as dist
from common import RANK, WORLD, batch, fault, layer, set_timeout, start, work

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--layout", choices=["ddp", "fsdp", "pipeline", "grid"], default="ddp")
parser.add_argument("--steps", type=int, default=12)
parser.add_argument("--gpu-time", type=float, default=0.02, help="seconds a step")
parser.add_argument("--log-time", type=float, default=0, help="seconds of rank 0's CPU, while its GPU works")
parser.add_argument("--read", choices=["first", "all", "none"], default="first", help="the ranks that read the loss")
parser.add_argument("--timeout", type=float, default=600, help="NCCL's, from the step of the accident on")
parser.add_argument("--accident", help="absent, mismatch, spin, or a fault of a simulated GPU, such as stuck")
parser.add_argument("--rank", type=int, default=1)
parser.add_argument("--at", type=int, default=5)
args = parser.parse_args()


def load_shard():
    time.sleep(3600)


def write_metrics():
    time.sleep(args.log_time)


def meet_the_accident():
    if args.accident == "absent":
        load_shard()
    elif args.accident == "spin":
        work(3600)
    elif args.accident != "mismatch":
        torch.cuda.synchronize()  # so that the GPU meets it in this step too
        fault(args.accident)


def data_parallel(model):
    def forward_and_backward():
        loss = model(batch()).square().mean()
        work(args.gpu_time)
        loss.backward()
        return loss.detach()

    return model, forward_and_backward


def ddp():
    return data_parallel(torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(layer(), layer())))


def fsdp():
    from torch.distributed.fsdp import fully_shard

    model = torch.nn.Sequential(layer(), layer())
    for module in (*model, model):
        fully_shard(module)
    return data_parallel(model)


def pipeline():
    """torch's own 1F1B schedule, with a stage on each rank."""
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    model, example = layer(), batch()[: 32 // WORLD].requires_grad_()
    stage = PipelineStage(model, RANK, WORLD, batch().device, input_args=example, output_args=example)
    schedule = Schedule1F1B(stage, WORLD, loss_fn=torch.nn.functional.mse_loss)

    def forward_and_backward():
        work(args.gpu_time)
        schedule.step(*([batch()] if RANK == 0 else []), target=batch() if RANK == WORLD - 1 else None)
        return torch.zeros((), device="cuda")

    return model, forward_and_backward


def grid():
    """Pairs of ranks for tensor and expert parallelism, and data parallelism across the pairs."""
    tensor, _ = dist.new_subgroups(2, group_desc="tensor")
    data, _ = dist.new_subgroups_by_enumeration([list(range(first, WORLD, 2)) for first in (0, 1)], group_desc="data")
    model = layer()

    def forward_and_backward():
        dist.all_reduce(batch(), group=tensor)
        dist.all_to_all_single(batch(), batch(), group=tensor)
        loss = data_parallel(model)[1]()
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad, group=data)
        return loss

    return model, forward_and_backward


start()
model, forward_and_backward = globals()[args.layout]()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(args.steps):
    is_unlucky = args.accident and (RANK, step) == (args.rank, args.at)
    if step == args.at:
        set_timeout(args.timeout)
    if is_unlucky:
        meet_the_accident()
    loss = forward_and_backward()
    dist.all_reduce(torch.zeros(7 if is_unlucky and args.accident == "mismatch" else 3, device="cuda"))  # metrics
    optimizer.step()
    optimizer.zero_grad()
    if RANK == 0 and args.log_time:
        write_metrics()
    if args.read == "all" or (args.read == "first" and RANK == 0):
        value = float(loss)
        if RANK == 0 and step % 10 == 0:
            print("step", step, "loss", value)
torch.cuda.synchronize()
dist.destroy_process_group()
