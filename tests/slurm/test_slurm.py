"""A real Slurm, with sshd stopped on its nodes."""

import os
import random
import re
import signal
import sys
import time

import pytest
from harness import EXAMPLES, LAUNCH, REPORT, ROOT, proc, wait_until
from samples import AWKWARD, HELD_EXAMPLE, IDLE, PREPARE_EXAMPLE, SHOW_ENV, UNRULY, trained_weights

from launcher.text import ranges

TWO_BY_TWO = ("sbatch", "--nnodes", 2, "--gpus-per-node", 2, "--wait")
SAVES = "signal.signal(10, lambda *_: (print('warned'), touch('go')))\n"


@pytest.fixture
def slurm(hosts):
    def start(conf=""):
        lab = hosts(2, slurm=True, slurm_conf=conf)
        for host in ("node1", "node2"):
            os.kill(lab.sshd(host), signal.SIGTERM)
        return lab

    return start


def release_when_requeued(lab, job):
    """Slurm would hold a requeued job for a while."""
    job.sees("is pending (BeginTime)")
    revoked = int(time.time())  # slurmd refuses a credential from the second in which it revoked the last one
    wait_until(lambda: time.time() > revoked + 1.1, "the next second")
    lab.sh("head", "scontrol update JobId=1 StartTime=now")


@pytest.mark.torch
@pytest.mark.slow
def test_the_example_is_warned_checkpoints_is_requeued_and_resumes(slurm):
    lab = slurm()
    job = lab.start(*TWO_BY_TWO, "--requeue", *PREPARE_EXAMPLE, lab.script(HELD_EXAMPLE), "--steps=40").sees("holding")
    lab.sh("head", "scancel --batch --signal=USR1 1")
    release_when_requeued(lab, job)
    trained_weights(job.ends().out, 4)
    assert re.search(r"resumed after step 2[1-9]", job.out)
    assert (job.out.count("prepare] wrote"), job.out.count("is requeued (1 of 10)")) == (1, 1)
    lab.assert_clean()


@pytest.mark.torch
@pytest.mark.slow
def test_the_plain_batch_file(slurm):
    lab = slurm()
    (lab / "examples").symlink_to(EXAMPLES)
    lab.spawn("sbatch", "--wait", ROOT / "scripts/train.sbatch", "--steps=40").ends()
    trained_weights((lab / "slurm-1.out").read_text(), 4)


def test_sigbus_comes_back_and_text_stays_data(slurm):
    lab = slurm()
    lab.script(
        "print(json.dumps([os.environ['KEY'], *sys.argv[1:]])); touch(str(RANK))\n"
        "for n in range(4): wait_for(str(n))\nRANK != 2 or os.kill(os.getpid(), 7)"
    )
    lab.write("launcher.py", "raise SystemExit('the user has a module of this name')")
    name = 'a "b" $(c) #d'
    words = (
        *TWO_BY_TWO,
        "--job-name",
        name,
        "--time",
        "1h",
        "--mem",
        "1GiB",
        "--env",
        "KEY=hush 'x'",
        "--sbatch-option",
        "--comment=a b",
    )
    job = lab.launch(*words, "train.py", *AWKWARD, "a\r\nb", status=135)
    assert job.said() == {rank: ["hush 'x'", *AWKWARD, "a\r\nb"] for rank in range(4)}
    assert "launch: rank 2 on node2 was killed by SIGBUS" in job.out
    shown = lab.sh("head", "scontrol show job 1")
    assert all(text in shown for text in (f"JobName={name}\n", "TimeLimit=01:00:00", "Comment=a b", "MinMemoryNode=1G"))
    script = lab.command(*words, "--dry-run", "train.py").out
    assert (script.startswith("#!/bin/bash\n#SBATCH"), "hush" in script) == (True, False)


def test_refusals_are_shown(slurm):
    lab = slurm()
    assert "invalid partition" in lab.command("sbatch", "--partition", "no", lab.script(""), status=2).err
    assert "one line" in lab.command("sbatch", "--job-name", "a\nb", "train.py", status=2).err
    assert "Raise --time" in lab.command("sbatch", "--requeue", "--time", 1, "train.py", status=2).err
    assert "Nothing was submitted" in lab.command("sbatch", "nosuch.py", status=2).err
    assert lab.command("sbatch", "train.py").out.endswith(f"log: {lab.path}/slurm-1.out\n")
    apart = lab.command("sbatch", "--wait", "--sbatch-option=--error=e%j", lab.script("sys.exit(3)", "t.py"), status=3)
    assert "exited with status 3" in apart.out
    assert "folder" in lab.command("sbatch", "--wait", "--sbatch-option=--output=no/x", "t.py", status=125).err


@pytest.mark.parametrize(
    "shape",
    [
        "--gpus-per-node=2 --ntasks-per-node=4",
        "--gpus-per-task=1 --ntasks=4 --cpus-per-task=2",
        "--gres=gpu:2 --ntasks-per-node=1 -c4",
        "--gpus=4 --ntasks=8 --distribution=cyclic --ntasks-per-node=4",
    ],
)
def test_each_agent_gets_its_whole_node_whatever_the_tasks(slurm, shape):
    lab = slurm()
    envs = lab.spawn("salloc", "-N2", *shape.split(), LAUNCH, lab.script(SHOW_ENV)).ends().said()
    found = [
        [envs[rank][name] for name in ("SLURMD_NODENAME", "CUDA_VISIBLE_DEVICES", "SLURM_CPUS_ON_NODE")]
        for rank in sorted(envs)
    ]
    assert found == [[f"node{rank // 2 + 1}", "0,1", "4"] for rank in range(4)]


@pytest.mark.parametrize("shape", ["--gpus=3", "--ntasks=3 --gpus-per-task=1"])
def test_uneven_gpus_are_all_used(slurm, shape):
    lab = slurm()
    envs = lab.spawn("salloc", "-N2", *shape.split(), LAUNCH, lab.script(SHOW_ENV)).ends().said()
    assert sorted(env["CUDA_VISIBLE_DEVICES"] for env in envs.values()) == ["0", "0,1", "0,1"]
    assert "not on the allocation" in lab.spawn("salloc", "-N2", LAUNCH, "torchrun", "train.py").ends().err


@pytest.mark.parametrize(
    ("action", "number", "kind"), [("scancel --signal=USR1 1", 10, "requeued"), ("scancel 1", 15, "cancelled")]
)
def test_under_srun_each_rank_gets_one_signal(slurm, action, number, kind):
    lab = slurm()
    lab.script(
        "for n in (10, 15): signal.signal(n, lambda n, _: (print('got', n), time.sleep(2), sys.exit()))\n" + IDLE
    )
    lab.write("job", "#!/bin/sh\nsrun launch --requeue train.py")
    lab.sh("head", "sbatch -N2 --requeue --output=log job")

    def log():
        return (lab / "log").read_text() if (lab / "log").exists() else ""

    wait_until(lambda: log().count("] up") == 2, log)
    lab.sh("head", action)
    wait_until(lambda: f"kind      {kind}" in log(), log)
    assert re.findall(r"got (\d+)", log()) == [str(number)] * 2


def test_srun_launch_is_one_job(slurm):
    lab = slurm()
    lab.script("print(json.dumps([os.environ['WORLD_SIZE']]))")  # short, since srun mixes lines of over 1 KiB
    said = lab.spawn("srun", "-N2", "--gpus-per-node=2", LAUNCH, "train.py").ends().said()
    assert said == {rank: ["4"] for rank in range(4)}
    assert "--ntasks-per-node=1" in lab.spawn("srun", "-N2", "-n4", LAUNCH, "train.py").ends(2).err


def test_the_agents_port_admits_nobody_else(slurm):
    lab = slurm()
    job = lab.spawn("salloc", "-N2", LAUNCH, "--nnodes", 1, lab.script(IDLE)).sees("] up")
    assert not [
        pid for pid in lab.processes() if re.search("[0-9a-f]{64}", proc(pid, "cmdline") + proc(pid, "environ"))
    ]
    port = re.search(r':(\d+) .*\(\("launch"[^)]*\)\)', lab.sh("head", "ss -ltnp"))[1]
    knock = f"from launcher.node.wire.handshake import *; dial('head', {port}, '', Introduction('node2'))"
    assert "different values of LAUNCH_TOKEN" in lab.spawn(sys.executable, "-c", knock, host="node2").ends(1).err
    (lab / "go").touch()
    job.ends()


def test_a_spare_node_of_the_allocation_takes_over(slurm):
    lab = slurm()
    lab.script("if os.uname()[1] == 'node1': os.kill(os.getppid(), 9); time.sleep(999)")
    job = lab.spawn("salloc", "-N2", LAUNCH, "--report", REPORT, "--nnodes", 1, "--max-restarts", 1, "train.py").ends()
    assert (job.report["ranks"][0]["host"], job.report["history"][0]["kind"]) == ("node2", "host-lost")


def test_scancel_leaves_nothing_and_never_requeues(slurm):
    lab = slurm()
    lab.script("    signal.signal(15, lambda *_: (time.sleep(1), print('saved'), time.sleep(999)))" + UNRULY)
    job = lab.start(*TWO_BY_TWO, "--requeue", "train.py").sees("] up", 8)
    lab.sh("head", "scancel 1")
    assert job.ends(143).verdict["kind"] == "cancelled"
    assert (job.out.count("] saved"), "launch: the job was cancelled" in job.out) == (4, True)
    lab.assert_clean()


def test_ctrl_c_detaches_and_a_signal_to_all_arrives_once(slurm):
    lab = slurm()
    lab.script("for n in (10, 12): signal.signal(n, lambda n, _: print('got', n))\n" + IDLE)
    job = lab.start(*TWO_BY_TWO, "train.py").sees("] up", 4)
    job.signal(signal.SIGINT)
    assert "scancel 1" in job.ends(130).err
    for option, number in (("--full", 10), ("--batch", 12)):
        lab.sh("head", f"scancel {option} --signal={number} 1")
        wait_until(lambda n=number: (lab / "slurm-1.out").read_text().count(f"got {n}") >= 4, "the signal")
    (lab / "go").touch()
    wait_until(job.report_path.exists)
    assert (job.report["ok"], (lab / "slurm-1.out").read_text().count("got")) == (True, 8)


@pytest.mark.slow
def test_the_time_limit(slurm):
    lab = slurm()
    job = lab.start(*TWO_BY_TWO, "--time", "1h", lab.script(IDLE)).sees("] up", 4)
    lab.sh("head", "scontrol update JobId=1 EndTime=now+1")
    assert job.ends(143).verdict["kind"] == "time-limit"


@pytest.mark.slow
def test_slurms_own_warning_and_the_bound_on_requeues(slurm):
    lab = slurm()
    lab.script(SAVES + IDLE)
    options = ("--time", "2m", "--requeue", "--requeue-before", "100s", "--max-requeues", 0)
    job = lab.launch(*TWO_BY_TWO, *options, "train.py", status=143)
    assert (job.out.count("warned"), job.verdict["kind"], "0 requeues" in job.verdict["summary"]) == (
        4,
        "time-limit",
        True,
    )


def test_a_real_failure_after_the_warning_is_not_requeued(slurm):
    lab = slurm()
    job = lab.start(
        *TWO_BY_TWO, "--requeue", lab.script(SAVES + IDLE + "; open('/dev/full', 'wb', 0).write(b'x')")
    ).sees("] up", 4)
    lab.sh("head", "scancel --batch --signal=USR1 1")
    assert job.ends(1).verdict["kind"] == "disk-full"


@pytest.mark.slow
def test_pre_emption(slurm):
    conf = "PreemptType=preempt/partition_prio\nPreemptMode=CANCEL\nPartitionName=urgent Nodes=ALL PriorityTier=9\n"
    lab = slurm(conf + "PartitionName=spare Nodes=ALL GraceTime=60")
    lab.script("signal.signal(15, signal.SIG_IGN)\n" + SAVES + IDLE)
    job = lab.start(*TWO_BY_TWO, "--partition", "spare", "--requeue", "train.py").sees("] up", 4)
    lab.sh("head", "sbatch -p urgent -N2 --exclusive --wrap true")
    release_when_requeued(lab, job)
    assert (job.ends().out.count("warned"), "Slurm pre-empted the job, and is requeued" in job.out) == (4, True)


@pytest.mark.slow
def test_slurms_memory_limit(slurm):
    lab = slurm("JobAcctGatherType=jobacct_gather/linux\nJobAcctGatherFrequency=1\nJobAcctGatherParams=OverMemoryKill")
    job = lab.start(*TWO_BY_TWO, "--mem", "150M", lab.script("hoard = b'x' * (200 << 20) * (RANK == 3)\n" + IDLE))
    assert job.wait() != 0
    assert (job.verdict["kind"], "--mem" in job.verdict["advice"][0]) == ("host-oom", True)


def test_ranges_agree_with_scontrol(slurm):
    lab, chance = slurm(), random.Random(7)

    def span():
        low, width = chance.randrange(120), chance.randrange(4)
        return f"{low:0{width}}" + chance.choice(["", f"-{low + chance.randrange(4):0{width}}"])

    def item():
        groups = [
            f"{chance.choice(['n', 'gpu-', 'r0x'])}[{','.join(span() for _ in range(chance.randint(1, 3)))}]"
            for _ in range(3)
        ]
        return "".join(groups[: chance.randrange(4)]) or f"login{chance.randrange(9)}"

    lists = [",".join(item() for _ in range(chance.randint(1, 3))) for _ in range(150)]
    lab.write("lists", "\n".join(lists) + "\n")
    theirs = lab.sh("head", 'while read -r list; do scontrol show hostnames "$list" | xargs; done <lists').splitlines()
    assert [" ".join(ranges.expand(each)) for each in lists] == theirs
