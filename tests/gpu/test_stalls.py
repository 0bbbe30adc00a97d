"""What launch says while a job under NCCL goes on, and when --stall-timeout ends it."""

import json
import re

import pytest
from harness import wait_until
from nccl_script import failed, start

OPTIMIZER = "    optimizer = torch.optim.SGD([torch.ones(1, device='cuda', requires_grad=True)], lr=0.1)"


def top(gpus):
    return json.loads(gpus.command("top", "--json").out)


def test_a_rank_that_checkpoints_is_warned_about_and_not_killed(gpus):
    job = start(gpus, OPTIMIZER + """
    def checkpoint(): wait_for("saved")
    for step in range(25):
        (RANK, step) == (1, 5) and checkpoint()
        reduce(); optimizer.step()
    values.tolist()
    while not os.path.exists("done"): optimizer.step(); time.sleep(0.02)""", "--stall-warning", 2, ranks=3)  # fmt: skip
    job.sees("The job runs on")
    assert re.search(r"warning: no progress for .*: rank 1 on \S+ holds up the others; .*rank 1 is in", job.err), str(
        job
    )
    wait_until(lambda: [rank["waiting"] for rank in top(gpus)["ranks"]] == [1, 0, 1], "top to show who waits")
    shown = top(gpus)
    assert (shown["steps"], [rank["steps"] for rank in shown["ranks"]]) == (5, [25, 5, 25])
    (gpus / "saved").touch()
    job.sees("training goes on")
    (gpus / "done").touch()
    seconds = job.ends().report["progress"]["seconds"]
    assert (seconds["stalls"] >= 2, seconds["restarts"]) == (True, 0)


@pytest.mark.parametrize(
    ("accident", "env", "ranks"),
    [
        ("fault('cut')", {}, []),
        ("work(999)", {"TORCH_NCCL_ENABLE_TIMING": "1"}, [2]),
        ("fault('stuck'), fault('says utilization.gpu=0')", {}, [2]),
    ],
    ids=["a-link", "a-kernel-with-timing", "an-idle-gpu"],
)
def test_the_rank_that_reads_the_loss_is_not_blamed_for_a_gpu(gpus, accident, env, ranks):
    job = failed(gpus, OPTIMIZER + f"""
    for step in range(25):
        (RANK, step) == (2, 5) and (torch.cuda.synchronize(), {accident}, time.sleep(0.5))
        reduce(); optimizer.step()
        RANK or print(float(values[0]))
    torch.cuda.synchronize()""", "--stall-warning", 2, "--stall-timeout", 6, env=env)  # fmt: skip
    assert (job.verdict["kind"], job.verdict["ranks"], job.verdict["measured"]) == ("hang", ranks, False), str(job)
    warnings = re.findall(r"warning: no progress for [^:]*: ([^;]*);", job.err)
    assert ("rank 2 on" if ranks else "a GPU or a link is stuck") in warnings[-1]
    assert not any("rank 0" in each for each in warnings)
    assert job.report["progress"]["steps"] == 6


@pytest.mark.parametrize("env", [{}, {"TORCH_NCCL_BLOCKING_WAIT": "1"}], ids=["plain", "blocking"])
def test_a_mismatch_long_after_an_uneven_all_gather(gpus, env):
    job = failed(gpus, """
    dist.all_gather([values.new_zeros(rank + 1) for rank in range(WORLD)], values.new_zeros(RANK + 1))
    for step in range(400): reduce(values[: 7 if (RANK, step) == (2, 100) else 8])
    values.tolist()""", "--stall-timeout", 4, ranks=3, env=env)  # fmt: skip
    assert (job.verdict["kind"], job.verdict["ranks"]) == ("collective-mismatch", [2]), str(job)
    assert (
        "of 7 elements where ranks 0-1 called all_reduce of 8 elements, in collective 103 of" in job.verdict["summary"]
    )


def test_the_replays_of_a_graph_are_steps(gpus):
    job = start(gpus, OPTIMIZER + """
    def train(): work(0.1); reduce(); optimizer.step()
    with torch.cuda.stream(torch.cuda.Stream()): train(), train()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()): train()
    for _ in range(80): graph.replay(); values.tolist()""", "--stall-timeout", 4, ranks=2).ends()  # fmt: skip
    assert (job.report["progress"]["steps"], "warning" in job.err) == (82, False)


def test_a_stuck_gpu_under_a_graph(gpus):
    job = failed(gpus, """
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()): reduce()
    for step in range(9999):
        (RANK, step) == (1, 20) and fault("stuck")
        graph.replay(); values[0].item(); time.sleep(0.02)
    """, "--stall-timeout", 4, ranks=3)  # fmt: skip
    assert (job.verdict["ranks"], "likely" in job.verdict["summary"]) == ([1], True), str(job)


def test_a_frozen_rank_and_a_sleeping_one_in_several_groups(gpus):
    job = failed(gpus, """
    pair, _ = dist.new_subgroups(2)
    for step in range(20):
        (RANK, step) == (3, 5) and (values.tolist(), os.kill(os.getpid(), signal.SIGSTOP))
        (RANK, step) == (1, 5) and read_shard()
        reduce(group=pair); reduce()
    values.tolist()""", "--stall-warning", 2, "--stall-timeout", 5, "--grace", 1)  # fmt: skip
    assert re.search(r"no progress for [^:]*: ranks 1,3 on \S+ hold up the others", job.err), str(job)
    assert job.verdict["ranks"] == [1, 3]


@pytest.mark.parametrize("call", ["RANK == 2 and dist.barrier(side)", "RANK == 2 or dist.barrier(side)"])
def test_ranks_that_wait_for_each_other_under_gloo_and_nccl(gpus, call):
    script = f"    side = dist.new_group(backend='gloo'); dist.barrier(side); {call}; reduce(); values.tolist()"
    job = failed(gpus, script, "--stall-timeout", 4, ranks=3)
    assert (job.verdict["ranks"], job.verdict["measured"]) == ([2], False), str(job)


def test_a_gpu_that_works_off_a_long_queue_is_no_stall(gpus):
    job = start(gpus, "    for _ in range(24): work(0.5); reduce()\n    values.tolist()", "--stall-timeout", 6, ranks=2)
    assert "warning" not in job.ends().err


def test_a_hang_in_nccls_own_start(gpus):
    options = ("--stall-warning", 2, "--stall-timeout", 5)
    job = failed(gpus, "", *options, ranks=2, env={"SIMGPU_FAULT": "1 cut"})
    assert re.search(
        r"warning: after .* making a process group: .*ranks 0-1 wait in init_process_group at common.py", job.err
    ), str(job)
    assert (job.verdict["kind"], job.verdict["ranks"]) == ("hang", [])
    assert "init_process_group" in job.verdict["summary"]
    assert "NCCL_DEBUG" in job.verdict["advice"][0]


@pytest.mark.slow
def test_a_rank_is_slow_only_if_its_gpu_does_not_hide_that(gpus):
    """Rank 0 logs while its GPU works, from the start. Much later, rank 1 decodes while its GPU has nothing to do."""
    job = start(gpus, OPTIMIZER + """
    def log(): time.sleep(0.1)
    def decode(): time.sleep(0.2)
    began = time.monotonic()
    while not values[0].item():
        is_late = time.monotonic() > began + 28
        if RANK == 1 and is_late: decode()
        work(0.3); values.fill_(os.path.exists("done")); reduce(); optimizer.step()
        if RANK == 0 and not is_late: log()""", ranks=3).sees("is slow")  # fmt: skip
    assert [(each["rank"], each["at"][-9:]) for each in top(gpus)["slow"]] == [(1, "in decode")], str(job)
    (gpus / "done").touch()
    assert [each["ranks"] for each in job.ends().report["findings"]] == [[1]]
