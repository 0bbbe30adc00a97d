"""Jobs with two faults each, under a framework: `launch --nproc-per-node 2 frameworks.py CASE`."""

import math
import sys
import tempfile

import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

torch.manual_seed(3)
DATA = TensorDataset(torch.randn(96, 8), torch.randn(96, 1))


class Regressor(nn.Module):
    """Its loss is NaN from the call `nan_from` on, in rank 1."""

    def __init__(self, nan_from=math.inf):
        super().__init__()
        self.layers, self.calls, self.nan_from = (
            nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 1)),
            0,
            nan_from,
        )

    def forward(self, inputs, labels):
        self.calls += 1
        is_spoilt = self.calls >= self.nan_from and torch.distributed.get_rank() == 1
        return {"loss": (self.layers(inputs) - labels).square().mean() * (math.nan if is_spoilt else 1)}


def trainer():
    from transformers import Trainer, TrainingArguments

    class WithItsOwnLoader(Trainer):
        def get_train_dataloader(self):
            return DataLoader([{"inputs": inputs, "labels": labels} for inputs, labels in DATA], 4)

    with tempfile.TemporaryDirectory() as folder:
        options = {"use_cpu": True, "ddp_backend": "gloo", "save_strategy": "no", "disable_tqdm": True}
        WithItsOwnLoader(Regressor(nan_from=15), TrainingArguments(folder, max_steps=20, **options)).train()


def accelerate():
    from accelerate import Accelerator

    accelerator, original = Accelerator(cpu=True), Regressor()
    _wrapped, optimizer = accelerator.prepare(original, torch.optim.SGD(original.parameters(), lr=0.1))
    loader = DataLoader(DATA, 4, sampler=DistributedSampler(DATA))
    for _ in range(2):
        for batch in loader:
            accelerator.backward(original(*batch)["loss"])
            optimizer.step()
            optimizer.zero_grad()


def lightning():
    from lightning import LightningModule, Trainer

    class Model(LightningModule):
        def __init__(self):
            super().__init__()
            self.regressor = Regressor(nan_from=15)

        def training_step(self, batch):
            return self.regressor(*batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    options = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "use_distributed_sampler": False}
    Trainer(max_steps=20, **options, **quiet).fit(Model(), DataLoader(DATA, 4))


def deepspeed(stage):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would be compiled, which takes minutes
    model = Regressor(nan_from=15)
    groups = [{"params": layer.parameters()} for layer in model.layers[::2]]
    zero = {"stage": int(stage), "reduce_bucket_size": 500, "allgather_bucket_size": 500}
    config = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": zero}
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.Adam(groups), config=config)
    for batch in DataLoader(DATA, 2):
        engine.backward(engine(*batch)["loss"])
        engine.step()


globals()[sys.argv[1]](*sys.argv[2:])
torch.distributed.barrier()
