"""Under NCCL, a job sees and does the same with launch as with torchrun, however closely launch looks at it."""

import json
import re

from harness import BIN, wait_until
from soak import soak

JOB = """
    environment = dict(os.environ)
    import ctypes, hashlib, pickle, torch, torch.distributed as dist
    torch.cuda.set_device(RANK)
    dist.init_process_group("nccl", device_id=torch.device("cuda", RANK))
    torch.manual_seed(RANK)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8, device="cuda"))
    optimizer = torch.optim.Adam(model.parameters(), capturable=True)  # whose count of steps is on the GPU
    value, graph, side = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    for _ in range(20):
        model(torch.randn(4, 8, device="cuda")).sum().backward(); optimizer.step(); time.sleep(0.03)

    # Rank 0 captures while a collective of its own is open. Asking CUDA about that would break the capture.
    count = torch.ones(1, device="cuda")
    work = dist.all_reduce(count, async_op=True) if RANK == 0 else None
    with torch.cuda.stream(side):
        graph.capture_begin()
        value.fill_(7)
        touch(f"capturing{RANK}"); wait_for("looked")
        graph.capture_end()
    (work or dist.all_reduce(count, async_op=True)).wait()
    graph.replay()
    assert (value.item(), count.item()) == (7, 2)

    entries = pickle.loads(torch._C._distributed_c10d._dump_nccl_trace(True, False, False))["entries"]
    states = torch.get_rng_state(), torch.cuda.get_rng_state()
    json.dump({
        "environment": environment,
        "collectives": [[each["profiling_name"], each["input_sizes"]] for each in entries],
        "generators": [hashlib.sha256(state.numpy()).hexdigest() for state in states],
        "contexts": [torch._C._cuda_hasPrimaryContext(gpu) for gpu in range(torch.cuda.device_count())],
        "kernels": ctypes.CDLL(None).simgpu_kernels_launched(),
        "memory": [torch.cuda.memory_allocated(), torch.cuda.max_memory_reserved()],
    }, open(f"seen{RANK}.json", "w"))
    dist.destroy_process_group()
"""
# These would cost time in every step.
SLOWING = r".*NCCL_(ENABLE_TIMING|DESYNC_DEBUG|BLOCKING_WAIT|NAN_CHECK|DEBUG)|CUDA_LAUNCH_BLOCKING|.*DISTRIBUTED_DEBUG"
SETTINGS = r"(NCCL|TORCH|PYTORCH|CUDA|CUBLAS|OMP|LD)_.*|(LOCAL_|GROUP_)?(RANK|WORLD_SIZE)"


def seen(place):
    """Take what each rank has written, and the GPU of every context that any process has made."""
    ranks = [json.loads((place / f"seen{rank}.json").read_text()) for rank in (0, 1)]
    for each in ranks:
        assert not [name for name in each["environment"] if re.fullmatch(SLOWING, name)]
        each["environment"] = {name: text for name, text in each["environment"].items() if re.fullmatch(SETTINGS, name)}
    contexts = sorted(place.path.glob(".gpus/hosts/*/*/*"))
    for path in (*contexts, *place.path.glob("seen*"), *place.path.glob("capturing*"), place / "looked"):
        path.unlink()
    return ranks, [path.parent.name for path in contexts]


def test_as_under_torchrun(gpus):
    gpus.script(JOB)
    gpus.write("looked", "")
    gpus.spawn(BIN / "torchrun", "--standalone", "--nproc-per-node", 2, "train.py").ends()
    expected, contexts = seen(gpus)
    assert contexts == ["0", "1"]
    assert len(expected[0]["collectives"]) > 20
    assert expected[0]["kernels"] > 20
    for rank in expected:
        rank["environment"]["TORCH_FR_BUFFER_SIZE"] = "2000"  # which is this torch's default

    for preload in ((), ("--preload", "torch,torch._dynamo")):
        job = gpus.start("--nproc-per-node", 2, "--stall-warning", "2s", *preload, "train.py")
        wait_until(lambda job=job: len(list(gpus.path.glob("capturing*"))) == 2 or job.popen.poll(), job.__str__)
        job.sees("wait_for")  # in the warning of a stall
        assert "wait_for" in gpus.command("stacks").out
        assert len(json.loads(gpus.command("top", "--json").out)["ranks"]) == 2
        gpus.write("looked", "")
        assert job.ends().report["progress"]["steps"] >= 20
        assert seen(gpus) == (expected, contexts)


def test_a_soak(gpus):
    assert soak(gpus, 5_000, "nccl")["polls"] > 5_000
