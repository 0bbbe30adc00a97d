"""Where a finding goes, what --stop-on does with it, and the findings that span attempts."""

import json
import re

import pytest
from faults import memory_cgroup, start_in_cgroup
from harness import wait_until
from requeueing import release_when_requeued
from training_cases import PLAIN

QUICK = ("--preload", "torch,torch._dynamo")
STALLS = ("--progress", "step", "--stall-warning", 0.3)
TRAINS = """
    import torch
    torch.manual_seed(0) if "unseeded" not in sys.argv else torch.seed()
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 8))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    def train(steps, scale=1):
        for _ in range(steps):
            (model(torch.randn(4, 8)).square().sum() * scale).backward(); optimizer.step(); optimizer.zero_grad()
"""


@pytest.mark.thorough
def test_a_finding_reaches_every_view_of_the_run(here):
    job = here.start("--quiet", *STALLS, here.script("print('step'); wait_for('go'); print('step')")).sees("runs on")
    assert [each["kind"] for each in json.loads(here.command("top", "--json").out)["findings"]] == ["stall"]
    assert "\nstall: no progress for" in here.command("top").out
    (here / "go").touch()
    assert re.search(r"launch: warning: found stall: no progress for .*; training went on after", job.ends().err)
    assert "succeeded, but launch found stall" in here.command("explain").out
    assert "succeeded (1 finding)" in here.command("ps", "-a").out
    here.write("log", here.command("logs").out)
    assert "no failure found in that log, but launch had found stall" in here.command("explain", "log").out
    healthy = here.launch(here.script("", "empty.py")).report["run_id"]
    assert "findings:\n  - stall\n  + none" in here.command("diff", job.report["run_id"], healthy).out


def test_stop_on_fails_each_attempt(here):
    here.script("print('step'); wait_for('never')")
    job = here.launch(
        *STALLS, "--stop-on", "slow_rank", "--stop-on", "stall", "--max-restarts", 1, "train.py", status=124
    )
    assert [each["kind"] for each in (*job.report["history"], job.verdict)] == ["stall", "stall"]
    assert "runs on" not in job.err
    here.assert_clean()


def test_stop_on_takes_only_kinds_of_finding_and_says_when_it_cannot_work(here):
    here.script("")
    assert "one of replicas-differ, not-finite" in here.launch("--stop-on", "nan", "train.py", status=2).err
    job = here.launch("--stop-on", "not-finite", "--no-watch", "train.py")
    assert "--stop-on not-finite has no effect with --no-watch" in job.err


@pytest.mark.torch
def test_stop_on_fails_a_job_that_has_finished_and_notifies(here):
    notify = ("--notify", 'echo "$LAUNCH_EVENT" >>events')
    job = here.launch(
        "--nproc-per-node", 2, *QUICK, *notify, "--stop-on", "replicas-differ", PLAIN, "Unwrapped", status=1
    )
    assert (job.verdict["kind"], job.verdict["ranks"], job.verdict["measured"]) == ("replicas-differ", [0, 1], False)
    assert (here / "events").read_text().split() == ["finding", "end"]


@pytest.mark.torch
def test_weights_that_are_not_finite_are_not_saved_as_the_job_is_stopped(here):
    here.script(TRAINS + """
    signal.signal(15, lambda *_: sys.exit(touch("saved")))
    train(5); train(5, float("nan")); wait_for("never")""")  # fmt: skip
    job = here.launch("--stop-on", "not-finite", "train.py", status=1)
    assert (job.verdict["kind"], job.verdict["step"], (here / "saved").exists()) == ("not-finite", 6, False)
    assert job.report["ranks"][0]["returncode"] == -9


@pytest.mark.torch
def test_every_node_of_a_job_without_ssh_shows_a_finding(hosts):
    lab = hosts(2)
    meeting = ("--nnodes", 2, "--nproc-per-node", 1, "--master-addr", "node1")
    jobs = [lab.start(*meeting, "--node-rank", n, PLAIN, "NoSampler", host=f"node{n + 1}") for n in (0, 1)]
    for job in jobs:
        assert "finding   same-batches" in job.ends().err
        assert [each["kind"] for each in job.report["findings"]] == ["same-batches"]


RESTARTS = TRAINS + """
    if "sharded" in sys.argv:  # this takes a step with a learning rate of 0, and then loads
        from torch.distributed.checkpoint import state_dict
        state_dict.get_state_dict(model, optimizer)
    if ATTEMPT and "weights" in sys.argv: model.load_state_dict(torch.load("saved")[0])
    if ATTEMPT and "optimizer" in sys.argv: optimizer.load_state_dict(torch.load("saved")[1])
    if "folds" in sys.argv and not ATTEMPT:
        train(20); optimizer = torch.optim.SGD(model.parameters())
    train(4 if "early" in sys.argv else 30)
    torch.save([model.state_dict(), optimizer.state_dict()], "saved")
    train(2)
    ATTEMPT or sys.exit(3)
"""  # fmt: skip


@pytest.mark.torch
@pytest.mark.parametrize(
    ("loads", "says"),
    [("nothing", "has begun"), ("unseeded", "has likely begun"), ("unseeded weights", ""), ("weights optimizer", ""),
     ("early", ""), ("optimizer", "has begun"), ("sharded weights optimizer", ""),
     ("sharded unseeded", "has likely begun"), ("folds", "")],
)  # fmt: skip
def test_a_restart_that_does_not_resume(here, loads, says):
    job = here.launch(*QUICK, "--max-restarts", 1, here.script(RESTARTS), *loads.split())
    expected = [f"after the restart, training {says} at its first step again"] if says else []
    assert [each["summary"] for each in job.report["findings"]] == expected, str(job)
    assert "sharded" not in loads or job.report["progress"]["steps"] == 64


@pytest.mark.torch
@pytest.mark.slow
def test_a_requeue_that_does_not_resume_is_stopped_in_its_first_step(slurm):
    lab = slurm()
    lab.script(TRAINS + """
    signal.signal(10, lambda *_: touch("warned"))
    train(1 if os.path.exists("warned") else 20)
    print("trained"); wait_for("never" if os.path.exists("warned") else "warned")""")  # fmt: skip
    options = ("--nproc-per-node", 1, "--wait", "--requeue", "--stop-on", "not-resumed")
    job = lab.start("sbatch", "--nnodes", 1, *options, "train.py").sees("trained")
    lab.sh("head", "scancel --batch --signal=USR1 1")
    release_when_requeued(lab, job)
    assert "launch: after the requeue, training has begun at its first step again" in job.ends(1).out


@pytest.mark.torch
@pytest.mark.slow
@pytest.mark.cluster
def test_a_leak_in_a_worker_is_announced_and_named_when_memory_runs_out(here):
    here.script(TRAINS + """
    torch.distributed.init_process_group("gloo")
    model, kept = torch.nn.parallel.DistributedDataParallel(model), []
    class Leaky(torch.utils.data.IterableDataset):
        def __iter__(self):
            while True:
                # Once the warning is out, there is nothing more to wait for.
                kept.append(b"x" * RANK * (40 if os.path.exists("hurry") else 1) * 2**20); time.sleep(0.03)
                yield 0
    for _ in torch.utils.data.DataLoader(Leaky(), num_workers=1): train(1)""")  # fmt: skip
    with memory_cgroup(1 << 30) as procs:
        job = start_in_cgroup(here, procs, "--nproc-per-node", 2, *QUICK, "train.py").sees("finding ")
        (here / "hurry").touch()
        wait_until(lambda: job.popen.poll(), job.__str__)
    assert re.search(r"the workers of rank 1 on \S+ grows by .* limit of 1 GiB was about", job.err), str(job)
    assert (job.verdict["kind"], job.verdict["ranks"]) == ("host-oom", [1]), str(job)
    assert "because the memory of the workers of rank 1" in job.verdict["summary"]
    assert "dataset" in job.verdict["advice"][0]
