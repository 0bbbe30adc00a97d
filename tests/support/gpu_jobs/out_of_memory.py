"""Runs out of GPU memory in one of several ways. The rank limits itself to 1 GiB, so a GPU of any size will do."""

import argparse
import os
import subprocess
import sys

import torch
from common import GPU, start
from torch import nn

MIB, WIDTH = 1 << 20, 1024  # a layer's weights take 4 MiB, and 256 rows of a batch take 1 MiB


def model_of(mib, device="cuda"):
    """Return layers with this much in parameters. They are not filled, which costs a simulation less."""
    layers = [each for _ in range(mib // 4) for each in (nn.Linear(WIDTH, WIDTH, False, "meta"), nn.ReLU())]
    return nn.Sequential(*layers).to_empty(device=device)


def batch_of(mib):
    return torch.empty(256 * mib, WIDTH, device="cuda")


def train(model, batches, each_step=lambda output: None):
    optimizer = torch.optim.AdamW(model.parameters())
    for mib in batches:
        output = model(batch_of(mib))
        output.mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        each_step(output)


def parameters():
    model_of(1200)


def optimizer_state():
    train(model_of(320), [1])


def activations():
    train(model_of(32), [200])


def large_batch():
    train(model_of(32), [1] * 6 + [200])


def kept_outputs():
    outputs = []
    train(model_of(8), [40] * 100, lambda output: outputs.append(output.detach()))


def kept_graphs():
    model, total = model_of(16), 0
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(100):
        model(batch_of(1)).mean().backward()
        optimizer.step()
        total += model(batch_of(20)).mean()


def evaluation():
    def validate():
        losses = [model(batch_of(1)).mean()]
        while True:
            losses.append(model(batch_of(20)).mean())

    model = model_of(16)
    train(model, [1] * 3)
    validate()


def fragmentation():
    batch_of(960)  # the allocator keeps this block, and cuts the next tensors from it
    pieces = [batch_of(40) for _ in range(24)]
    del pieces[::2]
    batch_of(200)


def another_process():
    hog = "import torch; x = torch.empty(torch.cuda.mem_get_info()[0] - (200 << 20), dtype=torch.int8, device='cuda')"
    command = [sys.executable, "-c", f"import torch; torch.cuda.set_device({GPU}); {hog}; print(flush=True); input()"]
    batch_of(1)
    child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    child.stdout.readline()
    train(model_of(32), [50])


def same_gpu():
    """Two ranks take GPU 0, the second when the first has nearly filled it."""
    torch.distributed.init_process_group("gloo")
    torch.cuda.set_device(0)
    batch_of(1)
    torch.distributed.barrier()
    if os.environ["RANK"] == "0":
        torch.cuda.set_per_process_memory_fraction(1.0)
        _kept = batch_of(torch.cuda.mem_get_info()[0] // MIB - 200)
    torch.distributed.barrier()
    if os.environ["RANK"] == "1":
        model_of(400)
    torch.distributed.barrier()


def ddp():
    start()
    train(nn.parallel.DistributedDataParallel(model_of(240), init_sync=False), [1])


def fsdp():
    from torch.distributed.fsdp import fully_shard

    start()
    model = model_of(300 * torch.distributed.get_world_size(), "meta")
    for module in (*model[::2], model):
        fully_shard(module)
    train(model.to_empty(device="cuda"), [1])


def backward():
    """The error is raised on autograd's thread, and the script wraps it in another."""
    try:
        train(model_of(600), [1])
    except torch.OutOfMemoryError as error:
        raise RuntimeError("training failed") from error


def survived():
    """Halves the batch until it fits."""
    model, mib = model_of(16), 800
    while True:
        try:
            return train(model, [mib])
        except torch.OutOfMemoryError:
            mib //= 2


WAYS = [
    parameters, optimizer_state, activations, large_batch, kept_outputs, kept_graphs, evaluation, fragmentation,
    another_process, same_gpu, ddp, fsdp, backward, survived,
]  # fmt: skip
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("way", nargs="?", default="activations", choices=[way.__name__ for way in WAYS])
way = globals()[parser.parse_args().way]
torch.cuda.set_device(GPU)
torch.cuda.set_per_process_memory_fraction(min(1024 * MIB / torch.cuda.mem_get_info()[1], 1.0))
way()
