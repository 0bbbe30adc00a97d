"""The command line, before any host is contacted."""

import ast
import inspect
import json
import sys

import pytest
from harness import LAUNCH, ROOT

import launcher
from launcher.config import parsers, variables
from launcher.config.job import OPTIONS
from launcher.options import Options


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("--host h t.py", "Did you mean --hosts?"),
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


def test_sizes_and_durations():
    assert [parsers.size(each) for each in ("512M", "8G", "8GiB", "1.5k", 7)] == [512 << 20, 8 << 30, 8 << 30, 1536, 7]
    assert [parsers.duration(each) for each in ("90", "90s", "10m", "2h", "1h30m", 0.5)] == [
        90,
        90,
        600,
        7200,
        5400,
        0.5,
    ]


def test_dry_run_plans_uneven_hosts_and_shows_no_value(here):
    env = {"WANDB_API_KEY": "hush1", "PRIVATE": "hush2"}
    hosts = ("--hosts", "a.invalid:2,b.invalid,c.invalid:3,d.invalid:1", "--nnodes", 3)
    job = here.launch(*hosts, "--env", "X=hush3", "--dry-run", "t.py", env=env)
    assert [rank["host"][0] for rank in job.report["ranks"]] == list("aabccc")
    assert {(rank["returncode"], rank["role"]) for rank in job.report["ranks"]} == {(None, None)}
    forwards, _, left_out = job.out.partition("leaves out")
    assert "WANDB_API_KEY" in forwards
    assert "PRIVATE" in left_out
    assert "slots unknown" in job.out
    assert "spares      d.invalid" in job.out
    assert "hush" not in job.out + job.err + json.dumps(job.report)


def test_env_files(tmp_path):
    text = '\ufeff# c\r\n\r\nexport A = 1 # note\r\nB=\'x # y\'\r\nC="q\\"$D"\r\nD=a=b#c\r\nE=\r\n'
    (tmp_path / "env").write_text(text, encoding="utf-16-le")
    found = {name: value for name, value, _ in variables.from_file(str(tmp_path / "env"))}
    assert found == {"A": "1", "B": "x # y", "C": 'q"$D', "D": "a=b#c", "E": ""}
    for bad in ("hush", "A='hush"):
        (tmp_path / "env").write_text(f"OK=1\n{bad}")
        with pytest.raises(launcher.LaunchError, match="line 2") as caught:
            variables.from_file(str(tmp_path / "env"))
        assert "hush" not in str(caught.value)


def test_help_version_and_completion(here):
    text = here.command("--help", env={"COLUMNS": "160"}).out
    assert all(word in text for word in ("Hosts", "Preprocessing", "Examples", "explain", "--hang-timeout"))
    for name, flag in (("torchrun", "--rdzv-id"), ("deepspeed", "--no-ssh"), ("sbatch", "--wait"), ("check", "--json")):
        assert flag in here.command(name, "--help", env={"COLUMNS": "160"}).out
    assert here.command("--version").out == f"launch {launcher.__version__}\n"
    for typed, offered in (
        ("launch --hang", "--hang-timeout"),
        ("launch sbatch --part", "--partition"),
        ("launch ex", "explain"),
    ):
        env = {"_LAUNCH_COMPLETE": "complete_bash", "COMP_WORDS": typed, "COMP_CWORD": str(typed.count(" "))}
        assert here.spawn(LAUNCH, env=env).ends().out.split() == [offered]


def test_every_option_is_a_typed_keyword_and_in_the_manual():
    assert list(Options.__annotations__) == list(OPTIONS)
    assert set(OPTIONS) < set(inspect.signature(launcher.run).parameters)
    manual = (ROOT / "docs/options.md").read_text()
    assert [name for name in OPTIONS if f"`--{name.replace('_', '-')}" not in manual] == []


def test_starting_a_job_loads_nothing_slow(here):
    here.write("t.py", "")
    job = here.spawn(sys.executable, "-X", "importtime", "-m", "launcher", "t.py").ends()
    loaded = {line.rpartition("|")[2].strip().partition(".")[0] for line in job.err.splitlines()}
    assert "launcher" in loaded
    assert not loaded & {"torch", "typer", "rich", "fabric", "paramiko", "filelock", "cloudpickle", "asyncio"}


LAYERS = [
    "node", "errors results", "text events runs", "options", "diagnosis", "config", "console", "links",
    "control", "slurm", "runtime", "once", "api cli", "__init__ __main__",
]  # fmt: skip


def test_imports_run_one_way():
    level = {name: number for number, names in enumerate(LAYERS) for name in names.split()}
    wrong = []
    for path in (ROOT / "launcher").rglob("*.py"):
        parts = path.relative_to(ROOT / "launcher").with_suffix("").parts
        for found in ast.walk(ast.parse(path.read_text(), feature_version=(3, 8 if parts[0] == "node" else 10))):
            if parts[0] == "node" and isinstance(found, ast.Import | ast.ImportFrom) and not getattr(found, "level", 0):
                name = getattr(found, "module", None) or found.names[0].name
                wrong += [(path, name)] * (name.partition(".")[0] not in sys.stdlib_module_names)
            elif isinstance(found, ast.ImportFrom) and found.level == len(parts):
                for alias in found.names:
                    target = (found.module or alias.name).partition(".")[0]
                    own = level[parts[0]]
                    wrong += [(path, target)] * (level.get(target, 0) > own)
    assert wrong == []
