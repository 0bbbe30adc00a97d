"""Real faults in a real DDP job on two hosts of two ranks, and the verdict that each must get."""

import contextlib
import fcntl
import os
import re
from pathlib import Path
from typing import NamedTuple

import pytest
from harness import LAUNCH, REPORT, wait_until

JOB = """
import datetime, mmap, torch, torch.distributed as dist
from torch.utils.data import DataLoader
GUILTY = RANK == {rank}
dist.init_process_group("gloo")
group = dist.new_group(timeout=datetime.timedelta(seconds={timeout}))
def step(): dist.all_reduce(torch.ones(1), group=group)
def load_shard(): time.sleep(999)
def routine(group, slip):
    for number in range(9):
        dist.all_reduce(torch.ones(900), group=group)
        slip() if GUILTY and number == 8 else dist.all_reduce(torch.ones(4), group=group)
    dist.all_reduce(torch.ones(900), group=group)
def mapped(path, size):
    with open(path, "w+b") as file:
        file.truncate(size)
        return mmap.mmap(file.fileno(), size)
dist.barrier()
print("ready")
{body}
while True: step()
"""


class Fault(NamedTuple):
    kind: str
    status: int
    mentions: str
    body: str
    timeout: int = 600
    options: tuple = ()
    measured: bool = True


PRELOAD = ("--preload", "torch")
STOP_A_STALL = (*PRELOAD, "--stall-timeout", 4)
FAULTS = {
    "full-shm": Fault(
        "shm-full", 135, "had 0 B of 16 MiB free at the moment of the crash",
        "if GUILTY: view = mapped('/dev/shm/x', 64 << 20); os.unlink('/dev/shm/x'); view.write(bytes(64 << 20))",
    ),
    "truncated-mapping": Fault(
        "sigbus-mapped-file", 135, "tokens.bin on",
        "if GUILTY: view = mapped('tokens.bin', 1 << 20); open('tokens.bin', 'w'); view[-1]"
    ),
    "oom-kill": Fault("host-oom", 137, "peak memory",
    "wait_for('confined')\nif GUILTY: hoard = [b'x' * (16 << 20) for _ in range(99)]"),
    "segfault": Fault("native-crash", 139, "in string_at", "import ctypes\nif GUILTY: ctypes.string_at(0)"),
    "raise-in-finally": Fault(
        "python-exception", 1, "ValueError: bad batch",
        "try:\n    if GUILTY: raise ValueError('bad batch')\n    step()\nfinally:\n"
        "    del group; dist.destroy_process_group(); time.sleep(GUILTY)",
    ),
    "dataloader-worker": Fault(
        "python-exception", 1, "in collate",
        "def collate(items): return items[0] / (not GUILTY)\nlist(DataLoader([1], num_workers=1, collate_fn=collate))",
    ),
    "compile-backend": Fault(
        "torch-compile", 1, "no such kernel",
        "def backend(graph, inputs):\n    if GUILTY: raise NotImplementedError('no such kernel')\n    return graph\n"
        "class Model(torch.nn.Linear):\n    def forward(self, x): return (x @ self.weight).relu() + self.bias\n"
        "model = torch.compile(torch.nn.parallel.DistributedDataParallel(Model(2, 2)), backend=backend)\n"
        "model(torch.ones(2)).sum().backward()",
    ),
    "straggler": Fault("collective-timeout", 1, "is in load_shard at train.py", "if GUILTY: load_shard()", timeout=4),
    "early-exit": Fault("rank-exited-early", 1, "exited with status 0",
    "if GUILTY: dist.destroy_process_group(); sys.exit(0)"),
    "hang": Fault(
        "hang", 124, "wait in all_reduce at train.py", "beating.set()\nif GUILTY: load_shard()",
        options=(*PRELOAD, "--hang-timeout", 3),  # loading torch holds the GIL, and so silences the heartbeat
    ),
    "stall": Fault(
        "hang", 124, "is in load_shard at train.py", "step()\nif GUILTY: load_shard()", options=STOP_A_STALL
    ),
    "another-size": Fault(
        "collective-mismatch", 1, "called all_reduce of 500 elements where ranks",
        "routine(group, lambda: dist.all_reduce(torch.ones(500), group=group))", options=PRELOAD,
    ),
    "another-collective": Fault(
        "collective-mismatch", 124, "called barrier where ranks", "routine(group, lambda: dist.barrier(group))",
        options=STOP_A_STALL,
    ),
    "skipped-collective": Fault(
        "collective-mismatch", 1, "so it likely skipped the all_reduce", "routine(group, lambda: None)", options=PRELOAD
    ),
    "skipped-in-a-subgroup": Fault(
        "collective-mismatch", 124, "skipped collective 6 of group pair",
        "pair = [dist.new_group(ranks, group_desc='pair') for ranks in ([0, 2], [1, 3])][RANK % 2]\n"
        "for number in range(6):\n    if not (GUILTY and number == 5): dist.all_reduce(torch.ones(2), group=pair)\n"
        "    step()",
        options=STOP_A_STALL, measured=False,
    ),
}  # fmt: skip

# A loaded machine can take longer to import torch than the hang time-out.
_HEARTBEAT = """
import threading
beating = threading.Event()
def beat():
    while not beating.wait(0.3): print("starting")
threading.Thread(target=beat, daemon=True).start()
"""


@contextlib.contextmanager
def oom_counter(exclusive):
    """Test hosts share the kernel's count of OOM kills, so no other SIGKILL may be judged during one."""
    with open(f"/var/tmp/launch-test-oom-{os.geteuid()}.lock", "a") as file:
        fcntl.flock(file, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH)
        yield


@contextlib.contextmanager
def memory_cgroup(limit):
    """Make a memory cgroup beneath our own, and yield the file that moves a process into it."""
    own = Path("/proc/self/cgroup").read_text()
    old = re.search(r"^\d+:memory:(.*)", own, re.M)
    parent = "/sys/fs/cgroup/memory" + old[1] if old else "/sys/fs/cgroup" + own.rpartition("::")[2].strip()
    group = Path(parent) / f"launch-test-{os.getpid()}"
    with oom_counter(exclusive=True):
        if not os.access(parent, os.W_OK) or not (
            old or "memory" in Path(parent, "cgroup.subtree_control").read_text()
        ):
            pytest.skip("it needs root, and a memory cgroup that may have children")
        group.mkdir()
        try:
            (group / ("memory.limit_in_bytes" if old else "memory.max")).write_text(str(limit))
            (group / ("memory.swappiness" if old else "memory.swap.max")).write_text("0")
            yield group / "cgroup.procs"
        finally:
            wait_until(lambda: not (group / "cgroup.procs").read_text(), "the cgroup to empty")
            group.rmdir()


def start_in_cgroup(here, procs, *args):
    """Start `launch`, with a report, in the cgroup whose file `memory_cgroup` has yielded."""
    return here.spawn("sh", "-c", f'echo $$ >{procs}; exec {LAUNCH} "$@"', "sh", "--report", REPORT, *args)


def inject(lab, name, rank, *options):
    """Run the job with one fault in one rank, and insist on the right verdict."""
    fault, host = FAULTS[name], f"node{rank // 2 + 1}"
    lab.script(_HEARTBEAT * (name in ("hang", "stall")) + JOB.format(rank=rank, timeout=fault.timeout, body=fault.body))
    lab.control("shm", host, "16m" if name == "full-shm" else "2g")
    with contextlib.ExitStack() as stack:
        (lab / "confined").unlink(missing_ok=True)
        job = lab.start("--hosts", "node[1-2]:2", *fault.options, *options, "train.py")
        if name == "oom-kill":
            job.sees("ready", 4)
            stack.enter_context(memory_cgroup(200 << 20)).write_text(str(lab.rank_pid(rank)))
            (lab / "confined").touch()
        job.wait()
    verdict = job.verdict
    assert verdict, job
    expected = [fault.kind, [rank], host, fault.measured]
    assert [verdict[key] for key in ("kind", "ranks", "host", "measured")] == expected, job
    assert fault.mentions in " ".join(
        [verdict["summary"], verdict["at"] or "", *verdict["evidence"], verdict["traceback"] or ""]
    ), job
    # Gloo's threads can abort a process that is already on its way out, and the culprit's own status is kept.
    assert job.popen.returncode == fault.status or (fault.status == 1 and "terminate called" in job.err), job
    assert verdict["at"] or fault.kind != "collective-mismatch", job
    assert job.err[job.err.rindex("launch: " + verdict["summary"]) :].count("\n") <= 24, job
    lab.assert_clean()
    return job


TRAINING = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(32, 32))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
def load(): time.sleep(0.1)
def augment(seconds): time.sleep(seconds)
stop, began = torch.zeros(1), time.monotonic()
for step in range(99999):
    load()
    if step == 20: usual = (time.monotonic() - began) / 20; print("settled")
    if step >= 20 and RANK == {slow}: augment(usual / 4)
    if step % 100 == 99 and RANK == 0: time.sleep(1)  # a checkpoint
    model(torch.ones(32)).sum().backward()
    optimizer.step()
    stop.fill_(os.path.exists("enough"))
    dist.all_reduce(stop)
    if stop: break
print(json.dumps({{"steps": step + 1, "rate": (step + 1) / (time.monotonic() - began)}}))
dist.destroy_process_group()
"""


def start_training(lab, slow=None):
    """Return a DDP job on two hosts of two ranks, once it has settled. From then on, rank `slow` is 25% slower."""
    lab.script(TRAINING.format(slow=slow))
    return lab.start("--hosts", "node[1-2]:2", "--preload", "torch,torch._dynamo", "train.py").sees("settled", 4)


def finish_training(lab, job, slow=None):
    """Insist on the right slow rank or none, and on the script's own count and rate."""
    (lab / "enough").touch()
    progress, own = job.ends().report["progress"], job.said()[0]
    named = [] if slow is None else [{"rank": slow, "host": f"node{slow // 2 + 1}", "at": "train.py:11 in augment"}]
    assert progress["slow"] == named, job
    found = [(each["kind"], each["ranks"], each["at"]) for each in job.report["findings"]]
    assert found == [("slow-rank", [each["rank"]], each["at"]) for each in named], job
    assert job.err.count("launch: warning") == 2 * len(named), job  # as it is found, and in the closing lines
    assert progress["steps"] == own["steps"], job
    assert progress["steps_per_second"] == pytest.approx(own["rate"], rel=0.1), job
