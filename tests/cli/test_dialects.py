"""`launch torchrun` and `launch deepspeed`, beside the real ones. Those run only inside a test cluster."""

import importlib.util
import json
import os
import re
import signal
from pathlib import Path

import pytest
from harness import BIN, LAUNCH, ROOT
from peers import DUMP, assert_alike, collect
from samples import IDLE, SHOW_ENV

from launcher.cli.dialects import deepspeed, torchrun


@pytest.mark.torch
@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "env", "differing"),
    [
        ("--nproc_per_node=2 --master-port 29511 --role w --max_restarts 2 --rdzv-id j -m train a=${local_rank} --x",
         {}, ""),
        ("--standalone --virtual-local-rank train.py", {"PET_NPROC_PER_NODE": "cpu"},
         "MASTER_ADDR MASTER_PORT TORCHELASTIC_RUN_ID"),
        ("--nnodes 2 --node_rank NODE --nproc-per 2 --master_addr node1 --no-python python train.py", {},
         "MASTER_PORT"),
        ("--nnodes 2 --rdzv_backend c10d --rdzv_endpoint node1 --rdzv_id 7 train.py", {}, "MASTER_PORT"),
    ],
    ids=["static", "standalone", "two-nodes", "c10d"],
)  # fmt: skip
def test_beside_torchrun(hosts, line, env, differing):
    lab = hosts(2)
    lab.script(DUMP)
    on = {f"node{n + 1}": line.replace("NODE", str(n)).split() for n in range(2 if "nnodes" in line else 1)}
    theirs, ours = (
        collect(lab, *((host, (*program, *words)) for host, words in on.items()), env=env)
        for program in ([BIN / "torchrun"], [LAUNCH, "torchrun"])
    )
    assert_alike(theirs, ours, ["TORCHELASTIC_USE_AGENT_STORE", *differing.split()])


@pytest.mark.torch
@pytest.mark.slow
@pytest.mark.parametrize(
    "line",
    [
        "--hostfile hostfile --num_gpus 8 --num_nodes 4 --master_addr node1 --master_port 29511 train.py "
        "--config conf/32gpu.yaml --nnodes 4 --nproc_per_node 8",
        "-H hostfile -i node1:1@node3 --master_port 29511 --no_local_rank --module train x",
    ],
    ids=["32-ranks", "include"],
)  # fmt: skip
def test_beside_deepspeed(hosts, line):
    lab = hosts(4)
    lab.script(DUMP)
    lab.write("hostfile", "node1 slots=2\nnode2 slots=2\nnode3 slots=1\nnode4 slots=2")
    lab.write(".deepspeed_env", "FROM_FILE=1\nGROWN=/x:$HOME\nA=${UNSET:-/c}\nB=/$(hostname)/`echo b`\nC=run-%n-%h\n")
    theirs, ours = (
        collect(lab, ("head", (*program, *line.split()))) for program in ([BIN / "deepspeed"], [LAUNCH, "deepspeed"])
    )
    assert theirs["rank0.json"][1]["GROWN"].startswith("/x:/")
    assert [theirs["rank1.json"][1][name] for name in "ABC"] in (
        ["/c", f"/node{n}/b", f"run-{n // 2}-node{n}"] for n in (1, 3)
    )
    assert_alike(theirs, ours, ["PATH"])


@pytest.mark.torch
def test_we_know_every_flag_of_the_installed_originals(hosts):
    found = hosts(1).python("""
        import argparse
        from deepspeed.launcher import runner
        from torch.distributed.run import get_args_parser
        argparse.ArgumentParser.parse_args = lambda self, **_: self
        parsers = get_args_parser(), runner.parse_args()
        print(json.dumps([{flag: a.nargs != 0 for a in p._actions[1:] for flag in a.option_strings} for p in parsers]))
    """)
    for theirs, table in zip(json.loads(found.out.splitlines()[-1]), (torchrun.FLAGS, deepspeed.FLAGS), strict=True):
        ours = {flag: bool(option.metavar) for name, option in table.items() for flag in (f"--{name}", *option.aliases)}
        assert {flag[:2] + flag[2:].replace("-", "_"): takes for flag, takes in theirs.items()} == ours


@pytest.mark.torch
def test_we_know_every_variable_that_torchrun_reads():
    folder = Path(importlib.util.find_spec("torch").origin).parent / "distributed"
    paths = (folder / "run.py", *folder.glob("launcher/*.py"), *folder.glob("elastic/**/*.py"))
    read = {name for path in paths for name in re.findall(r'"(TORCH_?ELASTIC_[A-Z_]+)"', path.read_text())}
    manual = (ROOT / "docs/reference/migration.md").read_text()
    assert read > torchrun.IGNORED_VARIABLES.keys()
    assert sorted(name for name in read if name not in manual) == []


def test_every_flag_is_in_the_manual():
    manual = (ROOT / "docs/reference/migration.md").read_text().replace("_", "-")
    assert [name for name in (*torchrun.FLAGS, *deepspeed.FLAGS) if f"`--{name.replace('_', '-')}`" not in manual] == []


def test_the_32_gpu_command_as_written(hosts):
    lab = hosts(4)
    lab.write("hostfile", "node[1-4] slots=8")
    lab.script("print(json.dumps(sys.argv[1:]))")
    line = "deepspeed --num_gpus 8 --num_nodes 4 --master_addr node1 --hostfile hostfile train.py"
    args = ["--config", "conf/32gpu.yaml", "--nnodes", "4", "--nproc_per_node", "8"]
    assert lab.command(*line.split(), *args).said() == {rank: [f"--local_rank={rank % 8}", *args] for rank in range(32)}


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("torchrun --rdzv-backend etcd", "Use c10d"),
        ("torchrun --logs-specs x", "Use --log-dir"),
        ("torchrun --nnodes 2 --rdzv-backend c10d", "needs --rdzv-endpoint"),
        ("torchrun --tee 9", "expected 0 to 3"),
        ("deepspeed --autotuning run", "Run the search with deepspeed"),
        ("deepspeed --launcher_args -x", "Use --ssh-option"),
        ("deepspeed --no_ssh", "needs --node_rank"),
        ("deepspeed --hostfile nosuch", "no hostfile"),
    ],
)
def test_refused_flags_say_what_to_use(here, line, advice):
    assert advice in here.command(*line.split(), "t.py", status=2).err


def test_harmless_flags_say_so_and_ours_mix_in(here):
    here.script("print(os.path.exists('prepared'))")
    job = here.launch(
        "torchrun", "--monitor-interval", 5, "--prepare", "touch prepared", "train.py", env={"PET_START_METHOD": "fork"}
    )
    assert ("True" in job.out, job.err.count("has no effect")) == (True, 2)
    job = here.launch("deepspeed", "--launcher", "OpenMPI", "--no_ssh_check", "--hang-timeout", "1m", "train.py")
    assert job.err.count("has no effect") == 2


def test_torchruns_log_flags(here):
    here.script("print('out', RANK); print('err', RANK, file=sys.stderr)")
    options = (
        "-r",
        "3",
        "-t",
        "0:1,1:2,2:3",
        "--local-ranks-filter",
        "0,1",
        "--log-dir",
        "logs",
        "--quiet",
        "--no-prefix",
    )
    job = here.launch("torchrun", "--nproc-per-node", 3, *options, "train.py")
    assert (job.out, job.err) == ("out 0\n", "err 1\n")
    assert [len(path.read_text().splitlines()) for path in here.path.glob("logs/*/*/*.log")] == [2, 2, 2]


def test_torchrun_passes_on_the_signal_that_it_got(here):
    here.script("signal.signal(10, lambda *_: sys.exit('got USR1'))\n" + IDLE)
    job = here.start("torchrun", "--signals-to-handle", "SIGUSR1", "train.py").sees("] up")
    job.signal(signal.SIGUSR1)
    assert "got USR1" in job.ends(138).err


def test_deepspeeds_files_and_binding(here):
    here.write("venv's.sh", "export D=sourced")
    here.script(
        f"os.environ['CPUS'] = str(os.sched_getaffinity(0))\nopen(f'/tmp/{{os.environ[\"PID\"]}}.deepspeed')\n"
        f"{SHOW_ENV}"
    )
    cpu = max(os.sched_getaffinity(0))
    line = (
        f'PID=$$ exec launch deepspeed --save_pid --venv_script "$0" --bind_cores_to_rank --bind_core_list '
        f"{cpu} train.py"
    )
    job = here.spawn("bash", "-c", line, "venv's.sh").ends()
    env = job.said()[0]
    assert [env[name] for name in ("D", "CPUS", "OMP_NUM_THREADS")] == ["sourced", f"{{{cpu}}}", "1"]
    assert not os.path.exists(f"/tmp/{job.pid}.deepspeed")


@pytest.mark.slow
def test_what_deepspeed_reads_on_one_machine(here):
    here.write("bin/nvidia-smi", '#!/bin/sh\n[ "$1" != -L ] || seq -f "GPU %g: Stand-in" 0 7', executable=True)
    here.write(".deepspeed_env", "CUDA_VISIBLE_DEVICES=0,1\nA=file\nB=%n")
    here.env["PATH"] = f"{here / 'bin'}:{here.env['PATH']}"
    here.script(SHOW_ENV)

    def run(visible, *words):
        job = here.launch("deepspeed", *words, "train.py", env={"CUDA_VISIBLE_DEVICES": visible, "A": "shell"})
        env = job.said()[0]
        assert (env["A"], "B" in env) == ("shell", False)
        return env["WORLD_SIZE"], env["CUDA_VISIBLE_DEVICES"], re.findall("deepspeed would use GPUs (.*?)\\.", job.err)

    assert run("6") == run("6", "--hostfile", "/dev/null") == ("1", "6", [])
    assert run("1,2,3", "--include", "localhost:1,2") == ("2", "1,2", [])
    assert run("4,5,6", "--num_gpus", 2) == ("2", "4,5", ["0,1"])


def test_pdshs_ssh_flags(hosts):
    lab = hosts(2)
    for host in ("node1", "node2"):
        lab.sh(
            host,
            "nft 'table ip nat { chain in { type nat hook prerouting priority 0; tcp dport 2222 redirect to 22; }; }'",
        )
    lab.write("hf", "node1 slots=1\nnode2 slots=1")
    lab.script("print(os.environ.get('NCCL_IB_HCA'))")
    env = {"PDSH_SSH_ARGS": "-2 -a -l%u %h", "AISC_JOB_NAME": "x", "NCCL_IB_HCA": "of head"}
    flags = "-o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null -p "
    job = lab.launch("deepspeed", "-H", "hf", "train.py", env={**env, "PDSH_SSH_ARGS_APPEND": flags + "2222"})
    assert job.out.count("] None") == 2
    job = lab.launch("deepspeed", "-H", "hf", "train.py", env={"PDSH_SSH_ARGS_APPEND": flags + "2223"}, status=125)
    assert "refused" in job.err


@pytest.mark.parametrize("line", ["torchrun --nnodes 2", "deepspeed -H hf --no_ssh"])
def test_the_port_on_which_the_nodes_met_is_the_scripts(hosts, line):
    lab = hosts(2)
    lab.write("hf", "node1 slots=1\nnode2 slots=1")
    lab.script("import socket\nif RANK == 0: socket.create_server(('', 29511))\nsys.exit(ATTEMPT == 0)")
    words = (*line.split(), "--master_addr", "node1", "--master_port", 29511, "--max-restarts", 1)
    for job in [lab.start(*words, "--node_rank", n, "train.py", host=f"node{n + 1}") for n in (0, 1)]:
        assert job.ends().report["attempts"] == 2


def test_an_endpoint_that_is_no_nodes_own(hosts):
    words = ("--nnodes", 2, "--rdzv-backend", "c10d", "--rdzv-endpoint", "node1", "--rdzv-conf", "join_timeout=1")
    assert "--rdzv-conf is_host=1" in hosts(1).launch("torchrun", *words, "t.py", status=125).err


def test_a_line_of_torch_distributed_launch_and_idle_variables(here):
    here.script("print(sys.argv[1:])")
    env = {"TORCHELASTIC_HEALTH_CHECK_PORT": "8080"}
    job = here.launch("torchrun", "--nproc_per_node=2", "--use_env", "train.py", "--local-rank=${local_rank}", env=env)
    assert "['--local-rank=1']" in job.out
    assert "TORCHELASTIC_HEALTH_CHECK_PORT has no effect" in job.err


def test_a_dry_run_creates_nothing(here):
    (here / "tmp").mkdir()
    here.command("torchrun", "--dry-run", "--tee", 3, "train.py", env={"TMPDIR": str(here / "tmp")})
    assert not list((here / "tmp").iterdir())
