"""The split of a job's time and its peak memory, in real jobs, and what is kept of them in a long one."""

import itertools
import json
import random
import re
from types import SimpleNamespace

import pytest
from harness import LAUNCH, ROOT, wait_until
from terminal import Terminal

from launcher.control.usage import MOST_POINTS, Usage
from launcher.node.wire import stacks
from launcher.node.wire.from_agent import Tally

TIMED = ROOT / "tests/support/training_jobs/timed.py"
PRELOAD = ("--preload", "torch,torch._dynamo")
# Long phases, so that chance has little room. The script times them itself.
PHASES = """
    import collections, contextlib, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    seconds = collections.Counter()
    @contextlib.contextmanager
    def timed(phase):
        began = time.monotonic(); yield; seconds[phase] += time.monotonic() - began
    class Net(torch.nn.Linear):
        def forward(self, x): time.sleep(0.5 + 0.6 * RANK); return super().forward(x)
    def collate(_): time.sleep(0.6); return torch.ones(4)
    def save_checkpoint(): time.sleep(0.4)
    def train():
        model = torch.nn.parallel.DistributedDataParallel(Net(4, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        batches = iter(torch.utils.data.DataLoader(range(9), collate_fn=collate))
        for step in range(7):
            with timed("data"): batch = next(batches)
            with timed("compute"): loss = model(batch).sum()
            with timed("communication"): loss.backward()
            optimizer.step()
            step or seconds.clear()
            with timed("checkpoint"): save_checkpoint()
            with timed("other"): time.sleep(0.3)
"""


def shares_by_rank(place):
    table = re.search(r"^  rank .*?(?=\n\n|\Z)", place.command("report").out, re.M | re.S)[0].splitlines()
    phases = [name.removesuffix("s") for name in table[0].split()[2:7]]
    return [
        {phase: int(cell[:-1]) / 100 for phase, cell in zip(phases, row.split()[2:], strict=False)} for row in table[1:]
    ]


@pytest.mark.torch
@pytest.mark.slow
@pytest.mark.parametrize("on_a_thread", [False, True])
def test_each_ranks_split_is_that_of_its_own_timers(here, on_a_thread):
    start = "import threading; (thread := threading.Thread(target=train)).start(); thread.join()"
    ending = "print(json.dumps({phase: each / seconds.total() for phase, each in seconds.items()}))"
    job = here.launch(
        *PRELOAD, "--nproc-per-node", 2, here.script(f"{PHASES}    {start if on_a_thread else 'train()'}; {ending}")
    )
    own = job.said()
    assert shares_by_rank(here) == [pytest.approx(own[rank], abs=0.05) for rank in range(2)]
    mean = {phase: (own[0][phase] + own[1][phase]) / 2 for phase in own[0]}
    assert job.report["progress"]["shares"] == pytest.approx(mean, abs=0.05)
    assert re.search(r"finished in .*training .* \(data \d+%, compute \d+%, communication \d+%, checkpoints", job.err)


@pytest.mark.torch
@pytest.mark.slow
def test_an_evaluation_is_not_a_wait_for_its_data(here):
    here.script("""
        import torch
        class Net(torch.nn.Linear):
            def forward(self, x): time.sleep(0.05); return super().forward(x)
        model, loader = Net(4, 1), torch.utils.data.DataLoader(torch.ones(20, 4))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        @torch.no_grad()
        def evaluate():
            for batch in loader: model(batch); time.sleep(0.05)
        for epoch in range(3):
            for batch in loader: model(batch).sum().backward(); optimizer.step()
            evaluate()
    """)
    shares = here.launch(*PRELOAD, "train.py").report["progress"]["shares"]
    assert max(shares, key=shares.get) == "compute"
    assert shares["data"] < shares["other"] / 2


@pytest.mark.torch
@pytest.mark.slow
@pytest.mark.parametrize("framework", ["trainer", "lightning"])
def test_under_a_framework(here, framework):
    """`scripts/bench split` has the accuracy of the shares that chance bears on."""
    job = here.start("--nproc-per-node", 2, TIMED, framework, 8)
    places = set()
    while job.popen.poll() is None and len(places) < 4:
        asked = here.spawn(LAUNCH, "top", "--json")
        rows = json.loads(asked.out)["ranks"] if asked.wait() == 0 else ()
        places.update(row["at"] for row in rows if row["shares"])
    shares, own = job.ends().report["progress"]["shares"], job.said()
    assert places
    assert not [place for place in places if place.endswith(("in trainer", "in lightning"))]
    assert shares["data"] == pytest.approx((own[0]["data"] + own[1]["data"]) / 2, abs=0.05)
    assert min(shares[phase] for phase in ("compute", "communication", "checkpoint")) > 0


@pytest.mark.torch
def test_the_start_is_split_and_a_collective_does_not_end_it(here):
    here.write("env/site-packages/heavy.py", "import time; time.sleep(1.5)")
    here.write("make_cache.py", "import time; time.sleep(1)")
    here.script("""
        sys.path.append("env/site-packages")
        import heavy, torch, torch.distributed as dist
        began = time.monotonic()
        dist.init_process_group("gloo"); dist.barrier(); time.sleep(0.7); dist.barrier(); time.sleep(2)
        optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)], lr=0.1)
        optimizer.step(); print(time.monotonic() - began); optimizer.step()
    """)
    job = here.launch(*PRELOAD, "--prepare", "make_cache.py", "train.py")
    progress = job.report["progress"]
    startup = progress["startup"]
    assert startup["setup"] == pytest.approx(float(job.out.split()[-1]), abs=1)
    assert (startup["imports"] > 1.4, startup["prepare"] > 1) == (True, True)
    assert sum(startup.values()) == pytest.approx(progress["seconds"]["startup"] + startup["prepare"], abs=0.03)
    assert re.search(r"start-up .* \((connecting .*, )?imports .*, set-up .*\), prepare", job.err)


def test_memory_has_a_ranks_workers_and_counts_what_they_share_once(here):
    here.script("""
        shared = b"x" * (200 << 20)
        for worker in range(3):
            if not os.fork(): own = b"y" * (100 << 20); touch(f"up{worker}"); wait_for("go"); os._exit(0)
        wait_for("go")
    """)

    def megabytes():
        return (json.loads(here.command("top", "--json").out)["ranks"][0]["memory"] or 0) >> 20

    job = here.start("train.py")
    wait_until(lambda: all((here / f"up{worker}").exists() for worker in range(3)), "the workers")
    wait_until(lambda: megabytes() >= 500, "top to count the workers", costly=True)
    (here / "go").touch()
    peak = job.ends().report["progress"]["memory"]
    assert 500 <= peak["used"] >> 20 < 560
    assert peak["limit"] > peak["used"]


def test_top_quits_on_q_and_leaves_the_terminal_and_the_job_as_they_were(here):
    job = here.start(here.script("print('up'); wait_for('go')")).sees("up")
    terminal = Terminal(here, "bash", "-c", 'before=$(stty -g); launch top && test "$(stty -g)" = "$before"').shows(
        "rank"
    )
    terminal.type("xq")
    terminal.ends(0)
    assert job.popen.poll() is None
    (here / "go").touch()
    job.ends()


@pytest.mark.torch
def test_on_a_narrow_terminal_top_keeps_the_line(here):
    here.script("""
        import torch
        optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)], lr=0.1)
        def wait_a_little_longer(): time.sleep(1)
        while not os.path.exists("go"): optimizer.step(); wait_a_little_longer()
    """)
    job = here.start(*PRELOAD, "train.py").sees("starting")
    terminal = Terminal(here, LAUNCH, "top", size=(24, 80)).shows("time: other")
    wait_until(lambda: any(row.rstrip().endswith("in wait_a_little_longer") for row in terminal.rows), "the whole line")
    (here / "go").touch()
    job.ends()
    terminal.ends()


def test_a_week_of_points_stays_bounded_and_keeps_its_ends_and_its_peak():
    usage, node, week = Usage(), SimpleNamespace(label="node1", ranks=range(8)), 7 * 86400
    for now in range(2, week + 1, 30):
        usage.hear(node, Tally([], 999 if now == 30002 else 5, 1000, {}))
        usage.add_a_point(now, 2 * now, now)
        assert len(usage.points) <= MOST_POINTS
    times = [point.at for point in usage.points]
    assert (times[0], times[-100:]) == (2, list(range(2, week + 1, 30))[-100:])
    assert max(after - before for before, after in itertools.pairwise(times)) < week / 200
    assert [point.memory for point in usage.points].count(999) == 1


def test_thinned_stacks_keep_the_time_below_each_frame():
    chance, tally, whole = random.Random(0), {}, {}
    for _ in range(50):
        more = {f"{chance.choice('aab')};{chance.randrange(10**6)}": chance.random() for _ in range(200)} | {"c;hot": 9}
        stacks.add_to(tally, more, most=300)
        stacks.add_to(whole, more, most=10**6)
    assert (len(tally) <= 600, tally["c;hot"]) == (True, 450)
    for root in "ab":
        kept, true = (sum(seconds for stack, seconds in each.items() if stack[0] == root) for each in (tally, whole))
        assert kept == pytest.approx(true, rel=0.03)
