"""A job that does all that could trip the watcher or the probes, which look at it without a pause."""

JOB = """
import collections, gc, threading, torch, torch.distributed as dist
watcher, adapter = (next(m for n, m in sys.modules.items() if n.endswith("rank." + name)) for name in WATCHED)
counts, finalized_on = collections.Counter(), set()
while len(ours := set(sys._current_frames()) - {threading.get_ident()}) < 2: time.sleep(0.01)  # launch's threads
def counted(name, function):
    def call(*args):
        counts[name] += 1
        return function(*args)
    return call
watcher._GLANCE_PERIOD = watcher._IDLE_PERIOD = 1e-6
watcher.Watcher.look = counted("polls", watcher.Watcher.look)
state = next(module for name, module in sys.modules.items() if name.endswith("rank.thread_state")).ThreadState
state.is_asleep = counted("looks at a backward pass", state.is_asleep)
adapter.nccl_status = counted("reads of the recorder's status", adapter.nccl_status)
adapter.counts = counted("reads of the groups' counters", adapter.counts)
scene = next(module for name, module in sys.modules.items() if name.endswith("probes.scene"))
scene.Trainee.is_due = property(counted("looks of the probes", lambda _: True))
sys.setswitchinterval(0.0002)
class Cycle:
    def __init__(self): self.me = self
    def __del__(self): finalized_on.add(threading.get_ident())

device = torch.device("cuda", RANK) if BACKEND == "nccl" else torch.device("cpu")
if BACKEND == "nccl": torch.cuda.set_device(device)
dist.init_process_group(BACKEND)
enough = torch.zeros(1, device=device)
while not enough:
    group = dist.new_group()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4, device=device), process_group=group)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    forward = torch.compile(model, backend="aot_eager") if counts["groups"] % 20 == 2 else model
    for batch in torch.utils.data.DataLoader(torch.ones(8, 4), num_workers=counts["groups"] % 4 == 0):
        forward(batch.to(device)).sum().backward(); optimizer.step(); [Cycle() for _ in range(50)]
    if BACKEND == "nccl":  # a call to CUDA from the watcher would break this capture
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            enough.zero_(); polls = counts["polls"]
            while counts["polls"] < polls + 50: time.sleep(0.001)
    dist.destroy_process_group(group)
    counts["groups"] += 1
    enough.fill_(counts["polls"] > POLLS and counts["groups"] > 8)
    dist.all_reduce(enough, dist.ReduceOp.MIN)
assert threading.get_ident() in finalized_on and not finalized_on & ours  # a DataLoader's threads may collect too
print(json.dumps(counts))
del model, forward, group
dist.destroy_process_group()
"""


def soak(place, polls, backend="gloo"):
    """Return what two ranks did in all. The watcher is still polling when they exit."""
    place.script(f"POLLS, BACKEND, WATCHED = {polls // 2}, {backend!r}, ('watcher', 'torch_adapter')" + JOB)
    job = place.start("--nproc-per-node", 2, "--verbose", "--preload", "torch,torch._dynamo", "train.py").ends(
        timeout=3600
    )
    first, second = job.said().values()
    assert job.report["progress"]["steps"] == 8 * first["groups"], job
    found = {finding["kind"] for finding in job.report["findings"]} - {"waits-for-data"}  # it does, for new workers
    assert (found, "a probe failed" in job.err) == (set(), False), job
    return {name: count + second.get(name, 0) for name, count in first.items()}
