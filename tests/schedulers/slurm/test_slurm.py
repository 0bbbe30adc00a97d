"""A job in a real Slurm, and how Slurm ends it."""

import random
import re
import sys

import pytest
from harness import LAUNCH, REPORT, proc, wait_until
from samples import IDLE, TWO_BY_TWO, UNRULY

from launcher.text import ranges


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


@pytest.mark.slurm_model
def test_scancel_leaves_nothing_and_never_requeues(slurm):
    lab = slurm()
    lab.script("    signal.signal(15, lambda *_: (time.sleep(1), print('saved'), time.sleep(999)))" + UNRULY)
    job = lab.start(*TWO_BY_TWO, "--requeue", "train.py").sees("] up", 8)
    lab.sh("head", "scancel 1")
    assert job.ends(143).verdict["kind"] == "cancelled"
    assert (job.out.count("] saved"), "launch: the job was cancelled" in job.out) == (4, True)
    assert job.verdict["evidence"][0].endswith("may be incomplete. Slurm left no more time")
    lab.assert_clean()


@pytest.mark.slow
@pytest.mark.slurm_model
def test_the_time_limit(slurm):
    lab = slurm()
    job = lab.start(*TWO_BY_TWO, "--time", "1h", lab.script(IDLE)).sees("] up", 4)
    lab.sh("head", "scontrol update JobId=1 EndTime=now+1")
    assert job.ends(143).verdict["kind"] == "time-limit"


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


def test_a_failed_node_is_no_scancel(slurm):
    lab = slurm("JobRequeue=0")
    job = lab.start(*TWO_BY_TWO, lab.script(IDLE)).sees("] up", 4)
    lab.sh("head", "scontrol update NodeName=node2 State=DOWN Reason=test")
    assert job.wait() != 0
    wait_until(job.report_path.exists, job.__str__)
    assert (job.verdict["kind"], job.verdict["exit_code"]) == ("host-lost", 125)
