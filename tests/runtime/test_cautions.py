"""One line for a job that would run, but not as it was meant to."""

import re
import subprocess

import pytest
from harness import wait_until
from samples import IDLE


def commit(place):
    for words in ("init -q", "add train.py", "-c user.name=t -c user.email=t@example.invalid commit -qm t"):
        subprocess.run(["git", *words.split()], cwd=place.path, check=True)


def test_code_that_is_edited_before_a_restart(here):
    here.script(
        "if ATTEMPT == 1: open('train.py', 'a').write('#')\nopen('out.json', 'a').write('1')\nexit(ATTEMPT < 2)"
    )
    commit(here)
    job = here.launch("--max-restarts", 2, "train.py", "--out", here.write("out.json", ""))
    assert re.findall(r"restarting \((\d)|: (\S+) changed since", job.err) == [("1", ""), ("2", ""), ("", "train.py")]
    assert job.report["commit"].endswith("-dirty")


def test_code_that_is_edited_while_the_job_is_queued(slurm):
    lab = slurm()
    lab.write("model.py", "")
    lab.script("import model")
    commit(lab)
    job = lab.start("sbatch", "--hold", "--wait", "train.py").sees("Submitted")
    lab.write("model.py", "# edited")
    lab.sh("head", "scontrol release 1")
    assert "warning: model.py changed since the job was submitted" in job.ends().out
    assert job.report["commit"]


@pytest.mark.torch
@pytest.mark.parametrize("has_a_group", [False, True])
def test_ranks_that_train_without_a_process_group(here, has_a_group):
    script = f"""
        import torch, torch.distributed as dist
        optimizer = torch.optim.SGD((model := torch.nn.Linear(2, 2)).parameters(), lr=0.1)
        optimizer.step(); time.sleep(0.7 * {has_a_group})  # a warm-up, which a sample sees
        if {has_a_group}: dist.init_process_group("gloo")
        for _ in range(3): model(torch.ones(2)).sum().backward(); optimizer.step()
        if {has_a_group}: dist.destroy_process_group()
    """
    job = here.launch("--nproc-per-node", 2, "--preload", "torch,torch._dynamo", here.script(script))
    assert job.report["progress"]["steps"] >= 3
    assert job.err.count("without a process group") == (not has_a_group)


def test_jobs_on_the_same_slots(hosts):
    lab = hosts(2)
    lab.script(IDLE)
    listed = ("--hosts", "node[1-2]:2", "--nnodes", 1)
    jobs = [lab.start(*listed, *more, "train.py") for more in ((), ("--include", "node1:1"))]
    apart = [lab.start(*words, "train.py") for words in ((*listed, "--exclude", "node1"), (), ())]
    wait_until(lambda: all("] up" in job.out for job in jobs + apart))
    (lab / "go").touch()
    ids = [job.ends().report["run_id"] for job in jobs]
    assert any(f"node1: run {ids[1 - n]} is already using slot 1." in jobs[n].err for n in (0, 1))
    assert not any("warning" in job.ends().err for job in apart)
    assert "warning" not in lab.launch(*listed, "train.py").err
