"""The command line, before any host is contacted."""

import inspect
import json
import re

import pytest
from harness import LAUNCH

import launcher
from launcher.cli.commands import JOB_COMMANDS
from launcher.cli.names import VIEW_COMMANDS
from launcher.config.job import OPTIONS
from launcher.options import Options


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("--host h t.py", "Did you mean --hosts?"),
        ("--deep t.py", "Did you mean --deep-check?"),
        ("--nproc-per-nod 2 t.py", "Did you mean --nproc-per-node?"),
        ("--nproc-per-node 0 t.py", "whole number from 1"),
        ("--nproc-per-node", "needs a value"),
        ("--hosts --quiet t.py", "needs a value"),
        ("--quiet=1 t.py", "takes no value"),
        ("--hosts nofile t.py", "no hostfile nofile"),
        ("--hosts a:1 --nnodes 2 t.py", "only 1"),
        ("--nnodes 3:2 t.py", "MIN:MAX"),
        ("--grace soon t.py", "a duration"),
        ("--min-shm big t.py", "a size"),
        ("--prepare-dir d t.py", "needs --prepare"),
        ("--prepare-only", "needs --prepare"),
        ("--prepare a.py --prepare b.py t.py", "first.py && python second.py"),
        ("sbatch --prepare missing.py --prepare-only", "no --prepare script"),
        (
            "--timeout 5m t.py",
            "--connect-timeout, --prepare-timeout, --hang-timeout, --node-timeout or --stall-timeout",
        ),
        ("sbatch --hosts node1:2,node2:2 --include node1:1@node2:1 t.py", "only whole hosts"),
        ("sbatch uv run x.py", "--no-python"),
        ("--prepare A=1 t.py", "no shell runs it"),
        ("-m --no-python t", "cannot go with"),
        ("--node-rank 1 --nnodes 2 t.py", "needs --master-addr"),
        ("--node-rank 2 --nnodes 2 --master-addr a t.py", "outside a job of 2"),
        ("--nproc-per-node 2 --debug-rank 2 t.py", "only ranks 0 to 1"),
        ("--env NOT_SET t.py", "not set here"),
        ("--env-file nofile t.py", "cannot read"),
        ("--report . t.py", "is a folder"),
        ("--log-dir /dev/null/x t.py", "cannot create"),
        ("--requeue t.py", "only inside a Slurm job"),
        ("--rdzv_backend c10d t.py", "launch torchrun"),
        ("--no_local_rank t.py", "launch deepspeed"),
        ("--quiet", "no script"),
        ("-H a:1 -H b:1 t.py", "given twice"),
        ("--quiet check", "comes before its options"),
        ("t.sh", "--no-python"),
        ("chek", "Did you mean check?"),
        ("python t.py", "leave out python"),
        ("explain nofile", "cannot read nofile"),
        ("explain", "no earlier run"),
        ("stop", "no job of yours"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(here, args, message):
    job = here.command(*args.split(), status=2)
    assert message in job.err
    assert job.err.count("\n") == 1
    assert job.out == ""


def test_a_program_in_place_of_the_script(here):
    assert "If uv is a program, not a Python file, add --no-python" in here.launch("uv", "run", "x.py", status=125).err


def test_dry_run_plans_uneven_hosts_and_shows_no_value(here):
    env = {"WANDB_API_KEY": "hush1", "PRIVATE_KEY": "hush2"}
    hosts = ("--hosts", "a.invalid:2,b.invalid,c.invalid:3,d.invalid:1", "--nnodes", 3)
    job = here.launch(*hosts, "--env", "X=hush3", "--dry-run", "t.py", env=env)
    assert [rank["host"][0] for rank in job.report["ranks"]] == list("aabccc")
    assert {(rank["returncode"], rank["role"]) for rank in job.report["ranks"]} == {(None, None)}
    forwards, _, left_out = job.out.partition("leaves out")
    assert "WANDB_API_KEY" in forwards
    assert "PRIVATE_KEY" in left_out
    assert "slots unknown" in job.out
    assert "spares      d.invalid" in job.out
    assert "hush" not in job.out + job.err + json.dumps(job.report)


@pytest.mark.slow
def test_help_version_and_completion(here):
    first, everything = here.command("--help").out, here.command("run", "--help").out
    assert first == here.command("--quiet", "-h").out == here.command(status=2).out
    assert len(first.splitlines()) <= 48
    assert all(word in first for word in (*JOB_COMMANDS, *VIEW_COMMANDS, "Examples", "--hosts", "launch run --help"))
    assert [name for name in OPTIONS if not re.search(rf"^  --{name.replace('_', '-')}\b(?!-)", everything, re.M)] == []
    for text in (first, everything, here.command("logs", "--help").out, here.command("accelerate", "--help").out):
        assert (max(map(len, text.splitlines())) <= 80, "<bool>" in text, "…" in text) == (True, False, False)
    for name, flag in (("torchrun", "--rdzv-id"), ("deepspeed", "--no-ssh"), ("sbatch", "--wait"), ("check", "--json")):
        assert flag in here.command(name, "--help", env={"COLUMNS": "160"}).out
    assert here.command("--version").out == f"launch {launcher.__version__}\n"
    for typed, offered in (
        ("launch --hang", "--hang-timeout"),
        ("launch sbatch --part", "--partition"),
        ("launch exp", "explain"),
    ):
        env = {"_LAUNCH_COMPLETE": "complete_bash", "COMP_WORDS": typed, "COMP_CWORD": str(typed.count(" "))}
        assert here.spawn(LAUNCH, env=env).ends().out.split() == [offered]


def test_verbose_traces_stages_and_messages_and_no_value(here):
    here.script("os.environ['SECRET'] and sys.exit(3)")
    job = here.launch("--verbose", "--quiet", "--env", "SECRET=hush", "train.py", env={"HF_TOKEN": "hush"}, status=3)
    traces = re.findall(r"^launch: trace: [\d.]+ (stage \w+|(?:to|from) \S+ \w+)", job.err, re.M)
    words = [trace.split()[-1] for trace in traces]
    expected = ["connect", "check", "train", "Start", "Exited", "Stop", "Idle"]
    assert ([word for word in words if word in expected], "hush" in job.err) == (expected, False)
    assert json.loads(here.command("explain", "--json", here.write("log", job.err)).out)["returncode"] == 3


def test_every_option_is_a_typed_keyword():
    assert list(Options.__annotations__) == list(OPTIONS)
    assert set(OPTIONS) < set(inspect.signature(launcher.run).parameters)


def test_an_agent_that_was_started_ahead_in_vain_is_gone(here):
    here.command("--nproc-per-node", 0, "t.py", status=2)
    here.assert_clean()
