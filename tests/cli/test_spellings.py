"""Every way of writing torchrun, deepspeed or accelerate after `launch` is the dialect, and launch's advice works."""

import os
import re
import shlex
import sys

import pytest
from harness import BIN

import launcher
from launcher.cli import commands
from launcher.config.spellings import Indirect, recognise

SHOW = "print(json.dumps([sys.executable, os.environ['WORLD_SIZE'], *sys.argv[1:]]))"
TORCHRUN = "--nproc_per_node 2 train.py x"
ACCELERATE = "--multi_gpu --num_processes 2 train.py x"


@pytest.fixture
def job_of(project, monkeypatch):
    """Return the job that `launch run LINE` would start, in the project's folder and with its environment active."""
    monkeypatch.chdir(project.path)
    monkeypatch.setattr(os, "environ", {**project.env, "PATH": f"{project / 'env/bin'}:/usr/bin:/bin", "GONE": "1"})
    monkeypatch.setattr(commands, "_launch", lambda job: job)
    return lambda line: commands.run(shlex.split(line))


def test_each_spelling_is_the_dialect_on_the_python_that_it_names(project, job_of):
    python = str(project / "env/bin/python")
    calls = "from torch.distributed.run import main\nmain()\n"
    project.write("long/torchrun", f"#!/bin/sh\n'''exec' \"/a b/python3\" \"$0\" \"$@\"\n' '''\n{calls}")
    project.write("by-path/torchrun", f"#!/usr/bin/env python3\n{calls}")
    project.write("deepspeed/zero.json", "{}")
    (project / "tr").symlink_to("env/bin/torchrun")
    source = project.write("env/lib/python3/site-packages/torch/distributed/run.py", "")
    lines = {
        f"env/bin/torchrun {TORCHRUN}": python,
        f"./tr {TORCHRUN}": python,
        f"--no-python {project / 'env/bin/torchrun'} {TORCHRUN}": python,
        f"long/torchrun {TORCHRUN}": "/a b/python3",
        f"by-path/torchrun {TORCHRUN}": python + "3",
        f"/only/on/hosts/bin/torchrun {TORCHRUN}": "/only/on/hosts/bin/python",
        f"{source} {TORCHRUN}": python,
        f"python -u -W ignore -X faulthandler -m torch.distributed.run {TORCHRUN}": python,
        f"env/bin/python3 -umtorch.distributed.run {TORCHRUN}": python + "3",
        f"python long/torchrun {TORCHRUN}": python,
        f"python -m torch.distributed.launch --use-env {TORCHRUN}": python,
        f"--setup true python -m torch.distributed.run {TORCHRUN}": "python",
        f"--python /given env/bin/torchrun {TORCHRUN}": "/given",
        f"env PYTHON_EXEC=/exec -u GONE env/bin/torchrun {TORCHRUN}": "/exec",
    }
    assert {line: job_of(line).python for line in lines} == lines
    assert "GONE" not in os.environ
    del os.environ["PYTHON_EXEC"]
    others = [
        f"-m torch.distributed.run {TORCHRUN}",
        f"--quiet torchrun --logs_specs=default {TORCHRUN}",
        "--quiet deepspeed --num_gpus 2 train.py x",
        "ds --num_gpus 2 train.py x",
        "env/bin/ds --num_gpus 2 train.py x",
        "-m deepspeed.launcher.runner --num_gpus 2 train.py x",
        f"env/bin/accelerate launch {ACCELERATE}",
        f"accelerate-launch {ACCELERATE}",
        f"python -m accelerate.commands.launch {ACCELERATE}",
        f"-m accelerate.commands.accelerate_cli launch {ACCELERATE}",
    ]
    for line in (*lines, *others):
        job = job_of(line)
        assert (job.mode, job.target, job.args, job.nproc_per_node) == ("script", "train.py", ("x",), 2), line
        assert job.local_rank_arg == ("num_gpus" in line), line
    job = job_of("--env A=1 --max-restarts 3 torchrun --env B=2 --max-restarts 1 train.py")
    assert (job.env, job.max_restarts) == (("A=1", "B=2"), 3)
    # A script of the user's own stays a script, whatever its name and its arguments.
    project.write("ds", "print('mine')")
    for line in (
        "ds", "./ds", "train.py torchrun", "--no-python env A=1 python -m train --strategy deepspeed",
        "--no-python uv run --with accelerate --no-sync tool deepspeed", "--no-python conda run -n deepspeed tool",
    ):  # fmt: skip
        assert job_of(line).dialect.allocation, line


@pytest.mark.parametrize(
    "front",
    ["uv run --frozen --extra gpu", "conda run -n x --no-capture-output", "nohup timeout -s INT 1h", "env -C sub"],
)
def test_a_program_in_front_of_a_launcher_has_to_run_first(front):
    for words in ("torchrun train.py", "python -m torch.distributed.run train.py"):
        assert recognise(f"{front} {words}".split()) == Indirect("torchrun")


def test_torch_distributed_launch_passes_the_local_rank_as_its_torch_does(project, job_of):
    line = "python -m torch.distributed.launch train.py x"
    assert job_of(line).args == ("--local-rank=${local_rank}", "x")
    assert job_of(f"--local-rank-arg {line}").args == ("x",)
    (project / "env/lib/python3/site-packages/torch-1.13.1.dist-info").mkdir(parents=True)
    assert job_of(line).args == ("--local_rank=${local_rank}", "x")
    with pytest.raises(launcher.LaunchError, match="only with --use-env"):
        job_of("python -m torch.distributed.launch --no-python true")


def test_the_ranks_run_once_on_the_launchers_python(project):
    project.script(SHOW)
    python = str(project / "env/bin/python")
    job = project.launch(python, "-m", "torch.distributed.launch", *TORCHRUN.split())
    assert job.said() == {rank: [python, "2", f"--local-rank={rank}", "x"] for rank in (0, 1)}
    # Only running these shows which torchrun they lead to.
    project.write("bin/uv", '#!/bin/sh\nshift; PATH=$PWD/env/bin:$PATH exec "$@"', executable=True)
    project.write("shims/torchrun", '#!/usr/bin/env bash\nexec env/bin/torchrun "$@"', executable=True)
    for words in (["bin/uv", "run", "torchrun"], ["shims/torchrun"]):
        job = project.launch(*words, *TORCHRUN.split())
        assert job.said() == {rank: [python, "2", "x"] for rank in (0, 1)}
        assert len(job.report["ranks"]) == 2
    assert "--rdzv-id" in project.command("env/bin/torchrun", "--help").out


def test_the_advice_for_a_shell_script_works(project):
    project.script(SHOW)
    project.write("run train", '#!/bin/sh\nenv/bin/torchrun --standalone --nproc_per_node 2 "$@"')
    said = project.command("--nproc-per-node", 4, "--name", "n", "run train", "train.py", "a b", status=2).err
    assert project.spawn("bash", "-c", re.search("launch wrap .*", said)[0]).ends().said()[1][1:] == ["2", "a b"]
    assert "launch wrap -- bash x.sh" in project.command("bash", "x.sh", status=2).err


def test_the_library_and_a_batch_job_refuse_a_launcher(here):
    for start in (launcher.run, launcher.submit):
        for target, options in ((BIN / "torchrun", {}), ("torch.distributed.run", {"module": True})):
            with pytest.raises(launcher.LaunchError, match="every rank would start torchrun"):
                start(target, TORCHRUN.split(), dry_run=True, **options)
    said = here.command("sbatch", sys.executable, "-m", "accelerate.commands.launch", "t.py", status=2).err
    assert "every rank would start accelerate" in said
