"""What the verdict says of a GPU that is out of memory, on torch's real allocator. The rules have their own tests."""

import json

import pytest
from harness import ROOT

JOB = str(ROOT / "tests/support/gpu_jobs/out_of_memory.py")


def verdict_of(gpus, *command, ranks=1):
    job = gpus.launch("--nproc-per-node", str(ranks), *command, status=1, env={"SIMGPU_MEMORY_MIB": "2048"})
    assert job.verdict["kind"] == "cuda-oom", job
    return job.verdict


@pytest.mark.parametrize(
    ("way", "step", "summary", "evidence", "advice"),
    [
        ("parameters", None, "setting up the model, because the model's parameters", "parameters 1020 MiB", "Shard"),
        ("backward", 1, "backward pass of step 1, because the parameters, gradients", "parameters 600 MiB", "Shard"),
        ("large_batch", 7, "forward pass of step 7, likely because this step's batch", "51200x1024", "Cap the"),
        ("kept_graphs", 11, "grows from step to step: `total`", "`total` 900 MiB", ".item()"),
        ("evaluation", 3, "in evaluation after step 3, likely because it runs without", "`losses` has", "no_grad"),
        ("fragmentation", None, "fragmented: torch holds 480 MiB", "unused cache 480 MiB", "expandable_segments"),
    ],
)
def test_the_verdict_says_what_filled_the_gpu(gpus, way, step, summary, evidence, advice):
    verdict = verdict_of(gpus, JOB, way)
    assert summary in verdict["summary"]
    assert evidence in "\n".join(verdict["evidence"])
    assert advice in verdict["advice"][0]
    assert verdict["step"] == step


def test_ranks_that_share_a_gpu_are_told_so(gpus):
    verdict = verdict_of(gpus, JOB, "same_gpu", ranks=2)
    assert "other ranks of this job use the same GPU" in verdict["summary"]
    assert "set_device" in verdict["advice"][0]


@pytest.mark.parametrize(
    ("way", "parts"),
    [
        ("ddp", "parameters 240 MiB, gradients 240 MiB, DDP's buckets 240 MiB, optimizer state"),
        ("fsdp", "parameters 300 MiB, gradients 300 MiB, optimizer state"),
    ],
)
def test_buckets_and_local_shards_are_counted(gpus, way, parts):
    verdict = verdict_of(gpus, "--preload", "torch,torch._dynamo", JOB, way, ranks=2)
    assert "update of step 1, because the optimizer's state does not fit" in verdict["summary"]
    assert parts in "\n".join(verdict["evidence"])


def test_the_census_tells_what_each_variable_keeps(gpus):
    """One process has all the cases, and takes the census itself, since each start of torch costs seconds."""
    script = gpus.script(
        """
        import copy, functools, json, traceback, torch
        from launcher.node.rank import gpu_census

        @functools.lru_cache(None)
        def table(rows):
            return torch.empty(rows, 1024, device="cuda")

        def forward():
            return model(torch.empty(2048, 512, device="cuda")).mean()

        model = torch.nn.Sequential(torch.nn.Linear(512, 512, False, "cuda"), torch.nn.ReLU())
        model.register_buffer("mask", torch.empty(1 << 19, device="cuda"))
        optimizer = torch.optim.Optimizer.__new__(torch.optim.Optimizer)  # its __init__ would import dynamo
        optimizer.param_groups = [{"params": list(model.parameters())}]
        best = [copy.deepcopy(model) for _ in range(4)]
        states = [copy.deepcopy(model.state_dict()) for _ in range(5)]
        ckpt = {"model": copy.deepcopy(model.state_dict())}
        for rows in range(256, 262):
            table(rows)
        total, loss = sum(forward() for _ in range(7)), forward() + forward() + forward()
        loss.register_hook(lambda _: torch.empty(1 << 40, device="cuda"))
        try:
            loss.backward()
        except torch.OutOfMemoryError as error:
            frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
            json.dump(gpu_census.take(str(error), frames, None), open("census.json", "w"))
        """
    )
    gpus.launch("--nproc-per-node", "1", script)
    census = json.loads((gpus / "census.json").read_text())
    assert (census["parameters"], census["largest_buffer"]) == (1 << 20, {"name": "mask", "size": 2 << 20})
    flags = ("has_weights", "is_a_state_dict", "is_left_behind")
    large = [each for each in census["holders"] if each["name"] and each["size"] >= 1 << 20]
    found = {each["name"]: (each["items"], *filter(each.get, flags)) for each in large}
    assert found == {
        "best": (4, "has_weights"),
        "states": (5, "has_weights"),
        "ckpt['model']": (2, "is_a_state_dict"),
        "table": (6,),
        "total": (7, "is_left_behind"),
        "loss": (3,),
    }


def test_the_count_runs_no_code_of_the_script_and_does_not_wait_for_the_gpu(gpus):
    """The script survives one error, which loads nothing of the census. Its GPU sticks as the next one rises."""
    script = gpus.script(
        """
        import collections, gc, os, sys, torch

        def trap(*_, **__):
            if armed:
                open("trapped", "w").close()

        class Subclass(torch.Tensor):
            @classmethod
            def __torch_function__(cls, function, types, args=(), kwargs=None):
                trap()
                return super().__torch_function__(function, types, args, kwargs)

        class Proxy:
            __dict__ = __class__ = property(trap)
            __getattr__ = __len__ = __iter__ = __eq__ = __hash__ = __bool__ = trap

        class Log(collections.deque):
            __len__ = __iter__ = __getitem__ = trap

        def fill():
            while True:
                with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved, lambda saved: trap() or saved):
                    log.append({"out": (weight * torch.empty(25 << 20, device="cuda")).sum()})

        armed = False
        try:
            torch.empty(1 << 40, device="cuda")
        except torch.OutOfMemoryError:
            assert not [name for name in sys.modules if "census" in name]
        weight = torch.nn.Parameter(torch.ones(1, device="cuda"))
        proxy, log, odd = Proxy(), Log(), torch.ones(4, device="cuda").as_subclass(Subclass)
        records = [{"text": [number]} for number in range(100_000)]
        gc.freeze()
        try:
            fill()
        finally:
            print(0, "stuck", file=open(os.environ["SIMGPU_DIR"] + "/faults", "a"), flush=True)
            torch.cuda._sleep(3600 * 10**9)
            armed = True
        """
    )
    verdict = verdict_of(gpus, script)
    assert "`log` takes 1.5 GiB" in verdict["summary"]
    assert not (gpus / "trapped").exists()
