"""`launch profile`, on real jobs."""

import json
import re

import pytest
from harness import wait_until

PRELOAD = ("--preload", "torch,torch._dynamo")
LOOP = """
    import torch, torch.distributed as dist
    dist.init_process_group("gloo")
    torch.manual_seed(RANK)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    def step():
        model(torch.randn(4)).sum().backward(); optimizer.step(); time.sleep(0.02)
    def train_until(name):
        stop = torch.zeros(1)
        while not stop: step(); dist.all_reduce(stop.fill_(os.path.exists(name)))
"""


def has_stepped(place):
    return json.loads(place.command("top", "--json").out)["steps"]


def steps_in(path):
    names = [event.get("name", "") for event in json.loads(path.read_text())["traceEvents"]]
    return sum(name.endswith("AddmmBackward0") and "evaluate" in name for name in names)


@pytest.mark.torch
@pytest.mark.cluster
@pytest.mark.slow
def test_traces_come_from_each_host_of_a_detached_job_which_goes_on_and_has_a_report(hosts):
    lab = hosts(2)
    lab.command(*PRELOAD, "--hosts", "node[1-2]:2", "--detach", lab.script(LOOP + "    train_until('enough')"))
    wait_until(lambda: has_stepped(lab), "a step", costly=True)
    printed = lab.command("profile", "--steps", 4, "--to", "traces").out
    assert printed.split() == [f"traces/rank-{rank}.json" for rank in range(4)]
    assert [steps_in(lab / name) for name in printed.split()] == [4] * 4
    assert lab.command("profile", "--rank", 3, "--to", "traces").out == "traces/rank-3.2.json\n"
    assert (steps_in(lab / "traces/rank-3.json"), steps_in(lab / "traces/rank-3.2.json")) == (4, 3)
    assert "no running rank 4. It has 0-3." in lab.command("profile", "--rank", 4, status=2).err
    wait_until(lambda: re.search(r"(?s)is running.*  3 +node2", lab.command("report").out), "a split", costly=True)
    (lab / "enough").touch()
    lab.command("attach")
    assert re.findall(r"(?m)^  \d +(node\d) +\d+%", lab.command("report").out) == ["node1"] * 2 + ["node2"] * 2


@pytest.mark.torch
@pytest.mark.slow
def test_it_gives_way_to_the_scripts_own_profiler(here):
    here.script(LOOP + """
    while not torch.autograd._profiler_enabled(): step()  # until launch's is on
    with torch.profiler.profile() as own: print("own"); train_until("second")
    with torch.autograd.profiler.profile() as kept: step()
    print(len(own.key_averages()) > 0, "after"); train_until("enough")
    """)  # fmt: skip
    job = here.start(*PRELOAD, "train.py").sees("starting")
    wait_until(lambda: has_stepped(here), "a step", costly=True)
    for _ in range(2):  # the script's begins during ours, and then is on before ours
        assert "the script is using torch's profiler itself" in here.command("profile", status=1).err
        job.sees("own")
    (here / "second").touch()
    job.sees("True after")
    assert steps_in(here / here.command("profile").out.strip()) == 3
    (here / "enough").touch()
    job.ends()


@pytest.mark.torch
@pytest.mark.slow
def test_a_job_that_ends_during_a_trace_succeeds(here):
    here.script(LOOP + """
    while not torch.autograd._profiler_enabled(): step()
    """)  # fmt: skip
    job = here.start(*PRELOAD, "train.py").sees("starting")
    wait_until(lambda: has_stepped(here), "a step", costly=True)
    asked = here.spawn("launch", "profile", "--steps", 50)
    assert (asked.wait() != 0, "ended" in asked.err, "Traceback" in asked.err) == (True, True, False), asked
    assert "Traceback" not in job.ends().err


@pytest.mark.torch
@pytest.mark.slow
def test_a_worker_that_starts_during_a_trace_does_not_fill_its_memory_with_events(here):
    here.script(LOOP + """
    def resident(): return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    def growth_in_megabytes(_):
        one = torch.ones(1); one.add_(1); before = resident()
        for _ in range(200_000): one.add_(1)
        return resident() - before >> 20
    while not torch.autograd._profiler_enabled(): step()
    print(list(torch.utils.data.DataLoader([0], collate_fn=growth_in_megabytes, num_workers=1)))
    train_until("enough")
    """)  # fmt: skip
    job = here.start(*PRELOAD, "train.py").sees("starting")
    wait_until(lambda: has_stepped(here), "a step", costly=True)
    assert steps_in(here / here.command("profile").out.strip()) == 3
    (here / "enough").touch()
    assert job.ends().said()[0][0] < 10


def test_a_job_without_steps_and_one_that_has_ended_are_refused(here):
    job = here.start(here.script("print('up'); wait_for('go')")).sees("up")
    assert "has taken no optimizer step" in here.command("profile", status=2).err
    (here / "go").touch()
    job.ends()
    assert "no job of yours is running" in here.command("profile", status=2).err
    assert not list(here.path.glob("profile-*"))
