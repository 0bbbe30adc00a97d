"""A job that splits its own time by timers, as a yardstick for launch's split: `timed.py CASE SECONDS`.

Rank 1 waits longer for each batch than rank 0, so rank 0 waits for rank 1. Each rank prints its shares as JSON.
"""

import collections
import contextlib
import json
import sys
import tempfile
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.data import DataLoader

CASES = "plain", "python", "compiled", "trainer", "lightning"  # in "python", a batch takes 4 ms that hold the GIL
case, seconds = sys.argv[1], float(sys.argv[2])
assert case in CASES
dist.init_process_group("gloo")
rank, batch = dist.get_rank(), {"x": torch.randn(64, 512)}


class Timers:
    def __init__(self):
        self.seconds, self.phase, self.since = collections.Counter(), None, None

    def switch(self, phase):
        now = time.perf_counter()
        if self.since:
            self.seconds[self.phase] += now - self.since
            self.since = now
        self.phase = phase

    def after_a_step(self):
        self.since = self.since or time.perf_counter()
        self.switch("other")

    @contextlib.contextmanager
    def within(self, phase):
        self.switch(phase)
        yield
        self.switch("other")

    def is_enough(self):
        with self.within("communication"):
            votes = torch.tensor(float(self.seconds.total() > seconds))
            dist.all_reduce(votes)
        return bool(votes)


def collate(_):
    with timers.within("data"):
        until = time.perf_counter() + 0.004
        while case == "python" and time.perf_counter() < until:
            pass
        if case != "python":
            time.sleep(0.005 + 0.015 * rank)
    return batch


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Sequential(nn.Linear(512, 512), nn.GELU()) for _ in range(4)))

    def forward(self, x):
        return {"loss": self.layers(x).square().mean()}


def plain(folder):
    model = nn.parallel.DistributedDataParallel(net)
    run = torch.compile(model, backend="aot_eager") if case == "compiled" else model
    optimizer = torch.optim.AdamW(net.parameters())
    for step, each in enumerate(loader, 1):
        timers.switch("compute")
        run(**each)["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 5 == 0:
            with timers.within("checkpoint"):
                torch.save([net.state_dict(), optimizer.state_dict()], f"{folder}/checkpoint.pt")
            if timers.is_enough():
                break


def trainer(folder):
    import transformers

    class Timed(transformers.Trainer):
        def training_step(self, *args):
            timers.switch("compute")
            return super().training_step(*args)

        def _save_checkpoint(self, *args, **options):
            with timers.within("checkpoint"):
                super()._save_checkpoint(*args, **options)

        def _maybe_log_save_evaluate(self, *args, **options):
            super()._maybe_log_save_evaluate(*args, **options)
            self.control.should_training_stop = self.state.global_step % 5 == 0 and timers.is_enough()

    options = {"max_steps": 10**6, "save_steps": 5, "save_total_limit": 1, "max_grad_norm": 0, "disable_tqdm": True}
    arguments = transformers.TrainingArguments(folder, use_cpu=True, ddp_backend="gloo", **options)
    Timed(net, arguments, data_collator=collate, train_dataset=loader.dataset).train()


def lightning(folder):
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net

        def training_step(self, batch):
            timers.switch("compute")
            return self.net(**batch)["loss"]

        def on_after_backward(self):
            timers.switch("compute")  # the backward pass is within the optimizer's step here

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    class Saver(lightning.pytorch.callbacks.ModelCheckpoint):
        def _save_checkpoint(self, trainer, path):
            with timers.within("checkpoint"):
                super()._save_checkpoint(trainer, path)

        def on_train_batch_end(self, trainer, *args):
            super().on_train_batch_end(trainer, *args)
            trainer.should_stop = trainer.global_step % 5 == 0 and timers.is_enough()

    options = {"callbacks": Saver(folder, every_n_train_steps=5), "logger": False, "enable_progress_bar": False}
    fitter = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, **options)
    loop = fitter.fit_loop.epoch_loop  # which has a collective of its own in each step
    loop._broadcast_sigterm_tensor = timers.within("communication")(loop._broadcast_sigterm_tensor)
    fitter.fit(Model(), loader)


timers, net, loader = Timers(), Net(), DataLoader(range(10**5), collate_fn=collate)
# After the last gradient, all that is left of a backward pass is the wait for the other rank.
next(net.parameters()).register_post_accumulate_grad_hook(lambda _: timers.switch("communication"))
register_optimizer_step_pre_hook(lambda *_: timers.switch("compute"))
register_optimizer_step_post_hook(lambda *_: timers.after_a_step())
with tempfile.TemporaryDirectory() as temporary:
    {"trainer": trainer, "lightning": lightning}.get(case, plain)(temporary)
    timers.switch("other")
print(json.dumps({phase: each / timers.seconds.total() for phase, each in timers.seconds.items()}))
