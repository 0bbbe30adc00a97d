"""Starting a short script on ranks that have joined under NCCL, and have a tensor called `values`."""

from harness import ROOT

JOBS = ROOT / "tests/support/gpu_jobs"
JOINED = """
    import torch, torch.distributed as dist
    from common import WORLD, fault, set_timeout, start, work
    def read_shard(): time.sleep(999)
    def reduce(tensor=None, **options): dist.all_reduce(values if tensor is None else tensor, **options)
    start()
    values = torch.zeros(8, device="cuda")
    dist.barrier()
"""


def start(gpus, script, *options, ranks=4, env=(), prelude=JOINED):
    preload = "torch,torch._dynamo" if "optim" in script else "torch"
    options = ("--preload", preload, "--nproc-per-node", ranks, *options)
    return gpus.start(*options, gpus.script(prelude + script), env={"PYTHONPATH": str(JOBS), **dict(env)})


def failed(*args, **options):
    job = start(*args, **options)
    assert job.wait() != 0
    return job
