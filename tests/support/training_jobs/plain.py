"""Small jobs in plain torch, each healthy or with one fault: `launch --nproc-per-node 2 plain.py CASE [cuda]`.

A case is a subclass of `Job` that changes one thing. `expects` is the kind of finding that it should get, and `says` a
part of its summary. Each rank ends by printing a digest of its weights and its random state.
"""

import contextlib
import gc
import hashlib
import itertools
import json
import math
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, Subset, get_worker_info

RANK, WORLD = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
DEVICE = sys.argv[2] if sys.argv[2:] else "cpu"
torch.manual_seed(7)
INPUTS, LABELS = torch.randn(192, 12), torch.arange(192) // 32  # sorted by class, as folders of images are


class Points(Dataset):
    def __init__(self, inputs=INPUTS, labels=LABELS, noise=0.0):
        self.inputs, self.labels, self.noise = inputs, labels, noise
        self.generator = torch.Generator().manual_seed(RANK)

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        return self.inputs[index] + self.noise * torch.randn(12, generator=self.generator), self.labels[index]


def average(tensors):
    for tensor in tensors:
        dist.all_reduce(tensor)
        tensor /= WORLD


def exchange_tokens():
    dist.all_to_all_single(torch.empty(48, device=DEVICE), torch.ones(48, device=DEVICE))


class Job:
    expects, says, epochs = "", "", 3

    def join(self):
        if DEVICE == "cuda":
            from common import start

            start()
        else:
            dist.init_process_group("gloo")

    def build(self):
        return nn.Sequential(nn.Linear(12, 24), nn.Tanh(), nn.Linear(24, 24), nn.Tanh(), nn.Linear(24, 6)).to(DEVICE)

    def wrap(self):
        return DistributedDataParallel(self.net)

    def parameters(self):
        return list(self.net.parameters())

    def make_loader(self):
        return DataLoader(Points(), batch_size=6, sampler=DistributedSampler(Points()))

    def batches(self, epoch):
        if hasattr(self.loader.sampler, "set_epoch"):
            self.loader.sampler.set_epoch(epoch)
        return self.loader

    def forward(self, inputs):
        return self.model(inputs)

    def loss(self, inputs, labels):
        return nn.functional.cross_entropy(self.forward(inputs), labels)

    def backward(self, inputs, labels):
        self.loss(inputs, labels).backward()

    def update(self):
        self.optimizer.step()

    def log(self):
        if dist.is_initialized():
            average([torch.ones(2, device=DEVICE)])

    def after_an_epoch(self):
        pass

    def run(self):
        self.join()
        self.net = self.build()
        self.model = self.wrap()
        self.optimizer, self.loader, self.step = torch.optim.AdamW(self.parameters(), lr=0.01), self.make_loader(), 0
        for epoch in range(self.epochs):
            for inputs, labels in self.batches(epoch):
                self.step += 1
                self.backward(inputs.to(DEVICE), labels.to(DEVICE))
                self.update()
                self.optimizer.zero_grad()
                self.log()
            self.after_an_epoch()
        weights = (getattr(each, "to_local", each.detach)().detach() for each in self.parameters())
        state = [*weights, torch.get_rng_state(), *([torch.cuda.get_rng_state()] if DEVICE == "cuda" else [])]
        digest = hashlib.sha256(b"".join(each.cpu().flatten().view(torch.uint8).numpy().tobytes() for each in state))
        counters = torch._dynamo.utils.counters
        print(json.dumps([digest.hexdigest(), dict(counters["stats"]), sum(counters["graph_break"].values())]))
        if dist.is_initialized() and self.model is self.net:  # if a DDP is freed after its group, torch can deadlock
            dist.destroy_process_group()


# Replicas


class Healthy(Job):
    pass


class PastTheWrapper(Job):
    expects, says = "replicas-differ", "since step 1: the model is called past"

    def forward(self, inputs):
        return self.model.module(inputs)  # the line of PastTheWrapper


class PastTheWrapperAfterAnEpoch(Job):
    expects, says = "replicas-differ", "since step 19 at the latest: the model is called past"

    def forward(self, inputs):
        return (self.net if self.step > 16 else self.model)(inputs)


class Unwrapped(Job):
    expects, says = "replicas-differ", "likely because the model has no wrapper"

    def wrap(self):
        return self.net

    def after_an_epoch(self):
        results = torch.ones(900, device=DEVICE)
        dist.all_gather([results.clone() for _ in range(WORLD)], results)


class NoGroup(Job):
    expects, says = "replicas-differ", "without a process group"
    wrap = Unwrapped.wrap

    def join(self):
        pass

    def make_loader(self):
        return DataLoader(Points(), batch_size=12, shuffle=True)


class Sweep(NoGroup):
    expects = ""

    def update(self):
        self.optimizer.param_groups[0]["lr"] = 0.01 * (1 + RANK)
        super().update()


class NeverSyncs(Job):
    expects, says = "replicas-differ", "under no_sync"

    def backward(self, inputs, labels):
        with self.model.no_sync():
            super().backward(inputs, labels)


class SyncsTheWrongHalf(Job):
    expects, says, unsynced = "replicas-differ", "under no_sync", 1

    def backward(self, inputs, labels):
        for half in (0, 1):
            with self.model.no_sync() if half == self.unsynced else contextlib.nullcontext():
                super().backward(inputs[half::2], labels[half::2])


class Accumulates(SyncsTheWrongHalf):
    expects, unsynced = "", 0


class LocalSgd(NeverSyncs):
    expects = ""

    def update(self):
        super().update()
        if self.step % 40 == 0:
            average(each.data for each in self.parameters())


class AveragesAtTheEnd(Job):
    wrap = Unwrapped.wrap

    def after_an_epoch(self):
        if self.step == 48:
            average([nn.utils.parameters_to_vector(self.parameters()).detach()])


class ByHand(Job):
    wrap = Unwrapped.wrap

    def update(self):
        average(each.grad for each in self.parameters())
        super().update()


class ByHandWithoutABroadcast(ByHand):
    expects, says = "replicas-differ", "began with different weights"

    def build(self):
        torch.manual_seed(RANK)
        return super().build()


class AveragesAfterTheStep(ByHand):
    expects, says = "replicas-differ", "not those that the optimizer uses"

    def update(self):
        self.optimizer.step()
        average(each.grad for each in self.parameters())


class DropsTheWrapper(Job):
    expects, says = "replicas-differ", "has let go of the model's wrapper"

    def after_an_epoch(self):
        self.model = self.net
        gc.collect()


class Joins(Job):
    def batches(self, epoch):
        with self.model.join():
            yield from itertools.islice(super().batches(epoch), 16 - 7 * RANK)

    def log(self):
        pass


class FitsAProbe(Job):
    def after_an_epoch(self):
        probe = nn.Linear(12, 6).to(DEVICE)
        optimizer = torch.optim.SGD(probe.parameters(), lr=0.1)
        for _ in range(20):
            probe(INPUTS[RANK::WORLD].to(DEVICE)).square().mean().backward()
            optimizer.step()


class SchedulerInOneRank(Job):
    expects, says = "replicas-differ", "different settings"

    def after_an_epoch(self):
        if RANK == 0:
            self.optimizer.param_groups[0]["lr"] /= 2


class LoadsInOneRank(Job):
    expects, says = "replicas-differ", "on their own"

    def after_an_epoch(self):
        if RANK == 0 and self.step == 16:
            self.net.load_state_dict(self.build().state_dict())


class SkipsInOneRank(Job):
    expects, says = "replicas-differ", "do not all call optimizer.step()"

    def update(self):
        if (RANK, self.step) != (1, 10):
            super().update()


class HeadOutside(Job):
    expects, says = "replicas-differ", "parameters outside the model's wrapper"

    def wrap(self):
        return nn.Sequential(DistributedDataParallel(self.net[:-1]), self.net[-1])


class ExpertsOutside(HeadOutside):
    expects = ""

    def update(self):
        exchange_tokens()
        super().update()


class UnfrozenLate(Job):
    expects, says = "replicas-differ", "added or unfrozen after"

    def wrap(self):
        self.net[0].requires_grad_(False)
        return super().wrap()

    def after_an_epoch(self):
        self.net[0].requires_grad_(True)


class Compiled(Job):
    def wrap(self):
        return torch.compile(super().wrap(), backend="aot_eager")


class CompilesTheWholeStep(Job):
    def wrap(self):
        self.backward = torch.compile(self.backward, backend="aot_eager")
        self.update = torch.compile(self.update, backend="aot_eager")
        return super().wrap()


class Sharded(Job):
    def wrap(self):
        from torch.distributed.fsdp import fully_shard

        return fully_shard(self.net, mesh=dist.init_device_mesh(DEVICE, (WORLD,)))


# Numbers that are not finite


class BadSample(Job):
    expects, says = "not-finite", "NaN since step 19, and it began in the loss of rank 1"

    def loss(self, inputs, labels):
        return super().loss(inputs * (math.nan if (RANK, self.step) == (1, 19) else 1), labels)

    def update(self):
        super().update()
        if DEVICE == "cuda":
            torch.cuda._sleep(60_000_000)  # since only some of the steps are looked at if they are very quick
            torch.cuda.synchronize()


class ShardedBadSample(BadSample, Sharded):
    pass


class InBfloat16(BadSample):
    def build(self):
        return super().build().bfloat16()

    def forward(self, inputs):
        return super().forward(inputs.bfloat16())


class GoesBackAfterANan(BadSample):
    expects = ""

    def after_an_epoch(self):
        if self.net[0].weight.isnan().any():
            self.optimizer.state.clear()
            self.net.load_state_dict(self.snapshot)
        self.snapshot = {name: each.clone() for name, each in self.net.state_dict().items()}


class Scaled(Job):
    def backward(self, inputs, labels):
        self.scaler = getattr(self, "scaler", None) or torch.amp.GradScaler(DEVICE, 2.0**26, growth_interval=8)
        with torch.autocast(DEVICE, torch.float16):
            loss = self.loss(inputs, labels)
        self.scaler.scale(loss).backward()

    def update(self):
        self.scaler.step(self.optimizer)
        self.scaler.update()


class ScalerSkipsForever(Scaled):
    expects, says, epochs = "not-finite", "the loss of ranks 0-1 has been NaN", 5

    def loss(self, inputs, labels):
        return super().loss(inputs, labels) * (math.nan if self.step > 30 else 1)


class TrainsAMask(Job):
    def build(self):
        net = super().build()
        net[-1].bias.data[0] = -math.inf  # a class that is never to be chosen
        return net

    def loss(self, inputs, labels):
        return super().loss(inputs, labels.clamp(min=1))


# Batches


class NoSampler(Job):
    expects, says = "same-batches", "ranks 0-1 train on the same batches"

    def make_loader(self):
        return DataLoader(Points(), batch_size=12, shuffle=True)  # the line of NoSampler


class ShardedNoSampler(NoSampler, Sharded):
    pass


class CompiledNoSampler(NoSampler, Compiled):
    pass


class UnwrappedNoSampler(NoSampler):
    wrap = Unwrapped.wrap


class SlicesItsShare(NoSampler):
    expects = ""

    def loss(self, inputs, labels):
        return super().loss(inputs[RANK::WORLD], labels[RANK::WORLD])


class CompiledSlicesItsShare(SlicesItsShare, Compiled):
    pass


class SequenceParallel(NoSampler):
    expects = ""

    def update(self):
        exchange_tokens()
        super().update()


class Augmented(Job):
    expects, says = "same-batches", "likely train on the same batches"

    def make_loader(self):
        return DataLoader(Points(noise=0.1), batch_size=12, shuffle=True)


class NoiseOnTheDevice(NoSampler):
    says = Augmented.says

    def forward(self, inputs):
        return super().forward(inputs + RANK / 100)


class EmbedsItsTimestepsFirst(NoiseOnTheDevice):
    def forward(self, inputs):
        self.net[1](torch.full((3,), float(RANK), device=DEVICE))
        return super().forward(inputs)


class GoesOnWithoutASampler(Job):
    expects, says = "same-batches", NoSampler.says

    def after_an_epoch(self):
        self.earlier, self.loader = self.loader, NoSampler.make_loader(self)


class DropsOutWithItsOwnSeed(Job):
    expects, says = "same-batches", Augmented.says

    def build(self):
        torch.manual_seed(RANK)
        return super().build().insert(2, nn.Dropout(0.2))

    def make_loader(self):
        return DataLoader(Points(), batch_size=12)


class SamplesItsOwnAnswers(NoSampler):
    expects = ""

    def loss(self, inputs, labels):
        answers = torch.randint(6, labels.shape, generator=self.loader.dataset.generator)
        return super().loss(inputs, answers.to(DEVICE))


class OwnShardOfSortedData(Job):
    """Each rank has the same order and the same labels, and other samples."""

    def make_loader(self):
        return DataLoader(Subset(Points(), range(RANK, 192, WORLD)), batch_size=6, shuffle=True)


class SharedPrompts(Job):
    """The first layer gets the same in each rank, and only the labels are the rank's own."""

    def batches(self, epoch):
        return ((INPUTS[rows], (LABELS[rows] + RANK) % 6) for rows in torch.randint(192, (16, 6)))


class DrawsWithOneSeed(Job):
    expects, says = "same-batches", Augmented.says

    def batches(self, epoch):
        return ((INPUTS[rows], LABELS[rows]) for rows in torch.randint(192, (16, 6)))


class Benchmark(Job):
    def batches(self, epoch):
        return itertools.repeat((INPUTS[:6], LABELS[:6]), 16)


class Stream(IterableDataset):
    def __init__(self, by_worker):
        self.by_worker = by_worker

    def __iter__(self):
        worker, rows = get_worker_info(), range(RANK, 192, WORLD)
        return (Points()[row] for row in (rows[worker.id :: worker.num_workers] if self.by_worker else rows))


class WorkersRepeat(Job):
    expects, says, epochs = "same-batches", "the 2 workers of a DataLoader", 1

    def make_loader(self):
        return DataLoader(Stream(by_worker=not self.expects), batch_size=6, num_workers=2)


class WorkersShare(WorkersRepeat):
    expects, epochs = "", 2


class NoSetEpoch(Job):
    expects, says = "same-order", "from step 17 on has the order of the first: its DistributedSampler"

    def batches(self, epoch):
        return self.loader


class SeedsInEachEpoch(Job):
    expects, says = "same-order", "although its RandomSampler shuffles"
    make_loader = OwnShardOfSortedData.make_loader

    def batches(self, epoch):
        torch.manual_seed(0)
        return self.loader


class Shuffler(torch.utils.data.Sampler):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(torch.randperm(192, generator=torch.Generator().manual_seed(self.epoch))[RANK::WORLD].tolist())


class OwnSamplerWithoutAnEpoch(NoSetEpoch):
    says = "although its Shuffler shuffles"

    def make_loader(self):
        return DataLoader(Points(), batch_size=6, sampler=Shuffler())


class WarmsUp(Job):
    def batches(self, epoch):
        return itertools.chain(itertools.islice(super().batches(epoch), 0 if epoch else 6), self.loader)


class Evaluates(Job):
    def after_an_epoch(self):
        for inputs, _ in DataLoader(Points(), batch_size=6, sampler=DistributedSampler(Points(), 1, 0)):
            self.net(inputs.to(DEVICE))


if __name__ == "__main__":
    globals()[sys.argv[1]]().run()
