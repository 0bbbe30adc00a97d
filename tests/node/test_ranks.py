"""What a rank is given, on one machine."""

import json
import os
import sys

import pytest
from harness import REPORT
from samples import AWKWARD, SHOW_ENV, with_gpus

from launcher.node.checks import binding


def test_arguments_arrive_unchanged(here):
    assert here.launch(here.script("print(json.dumps(sys.argv[1:]))"), *AWKWARD).said() == {0: AWKWARD}


def test_variables_of_torchrun_and_deepspeed(here):
    stale = {"RANK": "7", "TORCHELASTIC_USE_AGENT_STORE": "True", "ODD.NAME": "kept", "LAUNCH_TOKEN": "x"}
    envs = here.launch("--nproc_per_node=2", here.script(SHOW_ENV), env=stale).said()
    expected = {
        "RANK": "1", "LOCAL_RANK": "1", "ROLE_RANK": "1", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "LOCAL_SIZE": "2",
        "NODE_RANK": "0", "GROUP_RANK": "0", "CROSS_RANK": "0", "CROSS_SIZE": "1", "MASTER_ADDR": "127.0.0.1",
        "TORCHELASTIC_USE_AGENT_STORE": "False", "TORCHELASTIC_RESTART_COUNT": "0", "OMP_NUM_THREADS": "1",
        "ODD.NAME": "kept", "LAUNCH_TOKEN": None, "_LAUNCH_FDS": None, "CUDA_VISIBLE_DEVICES": None,
    }  # fmt: skip
    assert {name: envs[1].get(name) for name in expected} == expected
    assert envs[0]["MASTER_PORT"] == envs[1]["MASTER_PORT"]


def test_later_settings_win(here):
    here.write("env", "C=file\nD=file\nRANK=9")
    options = ("--setup", "export B=setup C=setup D=setup; echo hello", "--env-file", "env", "--env", "D=flag")
    job = here.launch(*options, here.script(SHOW_ENV), env=dict.fromkeys("ABCD", "own"))
    env = job.said()[0]
    assert [env[name] for name in (*"ABCD", "RANK", "PATH")] == ["own", "setup", "file", "flag", "0", here.env["PATH"]]
    assert ":setup] hello" in job.err


def test_setup_comes_before_the_interpreter_is_looked_up(here):
    here.write("bin/mine", f'#!/bin/sh\nMINE=yes exec {sys.executable} "$@"', executable=True)
    job = here.launch("--setup", "PATH=$PWD/bin:$PATH", "--python", "mine", here.script(SHOW_ENV))
    assert job.said()[0]["MINE"] == "yes"
    assert "nosuch: command not found" in here.launch("--setup", "nosuch", "train.py", status=125).verdict["summary"]


IDENTITY = """
    import multiprocessing
    def double(x): return 2 * x
    if __name__ == "__main__":
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            own = [sys.argv, sys.path, __file__, __package__, getattr(__spec__, "name", None), sorted(globals())]
            print(json.dumps([*own, pool.map(double, [2]), sys.stdin.read(), signal.getsignal(15)]))
"""


@pytest.mark.thorough
@pytest.mark.parametrize("preload", [(), ("--preload", "decimal")])
@pytest.mark.parametrize("how", [["sub/t.py"], ["-m", "sub.t"], ["sub"]])
def test_a_script_sees_what_plain_python_shows_it(here, how, preload):
    text = IDENTITY.replace("pool.map(double", "pool.map(abs") if how == ["sub"] else IDENTITY
    here.script(text, "sub/t.py")
    here.script(text, "sub/__main__.py")
    plain = json.loads(here.spawn(sys.executable, "-u", *how, "x").ends().out)
    assert here.launch(*preload, *how, "x").said()[0] == plain


def test_the_scripts_folder_may_shadow_any_module(here):
    for name in ("tokenize", "launcher", "json", "shim", "traceback"):
        here.write(f"{name}.py", "MINE = True")
    here.write("t.py", "import launcher, shim\nraise KeyError(launcher.MINE and shim.MINE)")
    job = here.launch("--prepare", "tokenize.py", "t.py", status=1)
    assert job.verdict["summary"].endswith("raised KeyError: True")
    assert "shim.py" not in job.err


def test_a_program_and_the_rank_argument(here):
    job = here.launch("--no-python", "--local-rank-arg", "--nproc-per-node", 2, "--no-prefix", "echo", "x")
    assert sorted(job.out.splitlines()) == ["--local_rank=0 x", "--local_rank=1 x"]


@pytest.mark.parametrize(
    ("inherited", "options", "ranks", "visible"),
    [
        (None, (), 4, None),
        ("3,1", (), 2, "3,1"),
        ("", (), 1, ""),
        (None, ("--include", "localhost:0,2"), 2, "0,2"),
        ("3,GPU-a1,2", ("--include", "localhost:1,2"), 2, "GPU-a1,2"),
        ("3,1,2", ("--exclude", "localhost:0"), 2, "1,2"),
    ],
)
def test_slots_index_the_visible_gpus(here, inherited, options, ranks, visible):
    with_gpus(here)
    env = {} if inherited is None else {"CUDA_VISIBLE_DEVICES": inherited}
    envs = here.launch(*options, here.script(SHOW_ENV), env=env).said()
    assert [each.get("CUDA_VISIBLE_DEVICES") for each in envs.values()] == [visible] * ranks


def test_a_slot_beyond_the_visible_gpus_is_refused(here):
    with_gpus(here)
    job = here.launch("--include", "localhost:2", here.script(""), env={"CUDA_VISIBLE_DEVICES": "0,1"}, status=125)
    assert "only 2 GPUs" in job.verdict["summary"]


def test_a_given_port_is_kept_and_a_taken_one_is_refused(here):
    hold = "import socket; s = socket.create_server(('', int(os.environ['MASTER_PORT']))); print(s.getsockname()[1])"
    first = here.start("--no-prefix", here.script(hold + "; wait_for('go')")).sees("\n", 2)
    port = int(first.out)
    assert here.launch("--master-port", port, "train.py", status=125).verdict["kind"] == "port-in-use"
    (here / "go").touch()
    first.ends()
    assert int(here.launch("--no-prefix", "--master-port", port, "train.py").out) == port


def test_it_runs_with_closed_standard_streams(here):
    here.script("touch('ran')")
    job = here.spawn("bash", "-c", 'exec launch --report "$0" train.py <&- >&- 2>&-', REPORT).ends()
    assert job.report["ok"]
    assert (here / "ran").exists()


@pytest.mark.parametrize("mode", ["cores", "node"])
def test_binding(here, mode):
    job = here.launch("--bind", mode, here.script("print(json.dumps(sorted(os.sched_getaffinity(0))))"))
    assert job.said()[0] == binding.plan(mode, 1, [], [], os.sched_getaffinity(0))[0]


def test_binding_on_two_sockets(tmp_path, monkeypatch):
    """Eight cores with two threads each, in four NUMA nodes; each core has its own last-level cache."""
    files = {f"node/node{n}/cpulist": f"{2 * n}-{2 * n + 1},{2 * n + 8}-{2 * n + 9}" for n in range(4)}
    for cpu in range(16):
        files[f"cpu/cpu{cpu}/topology/thread_siblings_list"] = f"{cpu % 8},{cpu % 8 + 8}"
        files[f"cpu/cpu{cpu}/cache/index3/shared_cpu_list"] = f"{cpu % 8},{cpu % 8 + 8}"
        files[f"cpu/cpu{cpu}/topology/physical_package_id"] = str(cpu % 8 // 4)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(binding, "SYSFS", str(tmp_path))

    def plan(mode, cores=()):
        return binding.plan(mode, 2, [3, 3], list(cores), set(range(16)))

    assert plan("node") == [[6, 7, 14, 15]] * 2
    assert plan("socket") == [[4, 5, 6, 7, 12, 13, 14, 15]] * 2
    assert plan("exclusive") == plan("core-complex") == [[6, 14], [7, 15]]
    assert plan("cores") == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert plan("cores", [1, 3, 4, 5]) == [[1, 3], [4, 5]]


def test_setup_may_activate_an_environment(here):
    here.spawn(sys.executable, "-m", "venv", "--without-pip", "other").ends()
    here.script("print(json.dumps([sys.prefix, os.umask(0)]))")
    setup = ("--setup", "umask 027; source other/bin/activate")
    assert here.launch(*setup, "train.py").said()[0] == [str(here / "other"), 0o027]
    assert here.launch(*setup, "--python", sys.executable, "train.py").said()[0][0] == sys.prefix
