"""A launcher that every rank starts is stopped before it doubles the job, and any other is left alone."""

import sys

import pytest
from harness import BIN

from launcher.config.job import build
from launcher.control.stages.doubling import Doubling
from launcher.node.agent.nested_job import describe
from launcher.node.system.lookout import Sighting
from launcher.node.wire.from_agent import StartsLauncher

RUNS = "touch(f'ran-{os.getpid()}')"
# It is as slow to start as the real one, which is what the agent counts on, and costs no CPU.
STAND_IN = "import subprocess, sys, time; time.sleep(1.5); subprocess.run([sys.executable, *sys.argv[1:]])"
TORCHRUN = "[sys.executable, '-m', 'torch.distributed.run', 'train.py'"


def runs(place):
    return len(list(place.path.glob("ran-*")))


def assert_stopped(job, place, name):
    assert job.verdict["kind"] == "nested-launcher", job
    assert job.verdict["summary"].startswith(f"ranks 0-1 each started {name},")
    assert job.report["attempts"] == 1
    assert runs(place) == 0
    place.assert_clean()


@pytest.mark.torch
def test_a_shell_script_is_stopped_and_the_advice_works(here):
    here.script(RUNS)
    here.write("run.sh", 'torchrun --master_port $((20000 + RANDOM % 9999)) --nproc_per_node 2 "$@"; touch went-on')
    words = ("--nproc-per-node", 2, "--max-restarts", 2, "--no-python", "bash", "run.sh", "train.py", "a b")
    job = here.launch(*words, status=2)
    assert_stopped(job, here, "torchrun")
    assert not (here / "went-on").exists()
    here.spawn("bash", "-c", job.verdict["advice"][1]).ends()
    assert runs(here) == 2


@pytest.mark.torch
@pytest.mark.parametrize("front", [(), ("--no-python", sys.executable)], ids=["under the shim", "as a program"])
def test_a_tool_that_calls_torchrun_is_stopped(here, front):
    here.script("import torch\n" + RUNS)
    here.script("""
        from torch.distributed.run import main
        touch(f"imported-{RANK}"); wait_for(f"imported-{1 - RANK}")
        main(["--nproc-per-node=2", "train.py"])
    """, "tool.py")  # fmt: skip
    assert_stopped(here.launch("--nproc-per-node", 2, *front, "tool.py", status=2), here, "torchrun")


def test_launch_in_each_rank_of_two_hosts_is_stopped(hosts):
    lab = hosts(2)
    lab.script(RUNS)
    lab.script(f"subprocess.run([{str(BIN / 'launch')!r}, 'train.py'])", "outer.py")
    job = lab.launch("--hosts", "node[1-2]:1", "outer.py", status=2)
    assert_stopped(job, lab, "launch")
    assert job.verdict["advice"][1].split() == [sys.executable, "outer.py"]


@pytest.mark.thorough
def test_one_ranks_evaluation_and_a_job_for_each_rank_are_left_alone(here):
    here.script(RUNS)
    here.write("torch/__init__.py", "")
    here.write("torch/distributed/run.py", STAND_IN)
    here.script(f"""
        started = [subprocess.Popen({TORCHRUN}, f"--part={{RANK}}"])]
        started.append(subprocess.Popen({TORCHRUN}], env={{"GPU": str(RANK)}}))
        if RANK == 0: started.append(subprocess.Popen({TORCHRUN}, "evaluate"]))
        assert not any([each.wait() for each in started])
    """, "outer.py")  # fmt: skip
    assert here.launch("--nproc-per-node", 2, "outer.py").err.count("for jobs that differ") == 1
    assert runs(here) == 5


def test_which_launchers_are_one_job():
    def news(words, name="torchrun", **env):
        return describe(0, Sighting(1, name, words.split(), in_process=False), env, {"OLD": "1"})

    assert news("--master-port 1 --rdzv_id=a t.py", OLD="1").job == news("--master-port 2 --rdzv_id=b t.py").job
    assert news("t.py /tmp/tmp.aaaaaaaaaa", ID="abc").job == news("t.py /tmp/tmp.bbbbbbbbbb", ID="def").job
    assert (
        len({news(words).job for words in ("t.py 1000", "t.py 2000", "--node_rank 0 t.py", "--node_rank 1 t.py")}) == 4
    )
    joining = {"t.py": 1, "--nnodes 1:4 t.py": 4, "--nnodes=2 --node-rank=0 t.py": 1}
    assert {words: news(words).copies_that_join for words in joining} == joining
    assert news("t.py", PET_NNODES="3").copies_that_join == 3
    assert news("launch --num_processes 1 t.py", "accelerate") is None


@pytest.mark.parametrize(
    ("hosts_of_the_ranks", "starting", "copies_that_join", "is_doubled"),
    [
        ("aabb", (0, 1), 1, True),
        ("aabb", (0, 2), 1, False),  # once on each host
        ("aabb", (0, 0), 1, False),  # rank 0 evaluates twice
        ("ab", (0, 1), 1, True),
        ("ab", (0, 1), 2, False),  # the two nodes of one job
        ("ab", (0, 1), 0, False),  # they may be that
        ("aabb", (0, 2, 1), 2, True),
    ],
)
def test_which_ranks_double_a_job(hosts_of_the_ranks, starting, copies_that_join, is_doubled):
    doubling = Doubling(build("train.py", (), {}), len(hosts_of_the_ranks))
    for rank in starting:
        doubling.hear(hosts_of_the_ranks[rank], StartsLauncher(rank, "torchrun", "job", copies_that_join))
    assert bool(doubling.verdict()) == is_doubled
