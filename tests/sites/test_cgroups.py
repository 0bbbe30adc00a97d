"""Limits on memory and cores under cgroup v2, on hosts from scripts/machines."""

import pytest
from machines import OnNfs

HOARD = "print('up'); wait_for('go'); hoard = b'x' * (RANK == {rank}) * (400 << 20); time.sleep(999)"


@pytest.fixture
def lab(machines):
    with OnNfs(machines()) as lab:
        yield lab
        lab.sh("node1 node2", "cd /sys/fs/cgroup/logins; echo max >memory.max; echo 0 >memory.oom.group")
        lab.sh("node1", "echo max >/sys/fs/cgroup/logins/cpu.max")


def limit(lab, host, as_a_group):
    lab.sh(host, f"cd /sys/fs/cgroup/logins; echo 200M >memory.max; echo {int(as_a_group)} >memory.oom.group")


def burst(lab, *jobs):
    for job in jobs:
        job.sees("] up")
    (lab / "go").touch()


def test_a_rank_alone_is_measured(lab):
    limit(lab, "node2", as_a_group=False)
    job = lab.start("--hosts", "node[1-2]", lab.script(HOARD.format(rank=1)))
    burst(lab, job)
    verdict = job.ends(137).verdict
    assert (verdict["kind"], verdict["rank"], verdict["measured"]) == ("host-oom", 1, True)
    assert verdict["summary"].endswith("the job is out of memory, at a limit of 200 MiB")


def test_a_whole_cgroup_is_likely_memory(lab):
    limit(lab, "node2", as_a_group=True)
    job = lab.start("--hosts", "node[1-2]", lab.script(HOARD.format(rank=1)))
    burst(lab, job)
    verdict = job.ends(137).verdict
    assert (verdict["kind"], verdict["hosts"], verdict["measured"]) == ("host-oom", ["node2"], False)
    assert verdict["summary"].startswith("node2 likely ran out of memory")
    assert ("of its limit of 200 MiB" in verdict["summary"], "network" in job.err) == (True, False)
    lab.assert_clean()


@pytest.mark.parametrize("rank", [0, 1])
def test_without_ssh_the_node_that_is_left_says_so(lab, rank):
    hosts = "node1", "node2"
    limit(lab, hosts[rank], as_a_group=True)
    lab.script(HOARD.format(rank=rank))
    meeting = "--nnodes", 2, "--master-addr", "node1"
    jobs = [lab.start(*meeting, "--node-rank", index, "train.py", host=host) for index, host in enumerate(hosts)]
    burst(lab, *jobs)
    verdict = jobs[1 - rank].ends(137).verdict
    assert (verdict["kind"], verdict["hosts"], verdict["measured"]) == ("host-oom", [hosts[rank]], False)


def test_a_job_that_is_alone_in_its_cgroup_is_warned_first(lab):
    limit(lab, "node1", as_a_group=True)
    lab.script("""
        def used(): return int(dict(map(str.split, open("/sys/fs/cgroup/logins/memory.stat")))["anon"])
        hoard = b"x" * ((183 << 20) - used())
        wait_for("go")
    """)
    job = lab.start("train.py", host="node1").sees("uses over 90% of its memory limit of 200 MiB")
    (lab / "go").touch()
    job.ends()


@pytest.mark.parametrize("fault", ["kill -9 AGENT", "cut"])
def test_other_losses_there_are_not_put_down_to_memory(lab, fault):
    limit(lab, "node2", as_a_group=True)
    lab.script("print('agent', os.getppid()); time.sleep(999)")
    job = lab.start("--hosts", "node2,", "--node-timeout", 8, "train.py").sees("] agent")
    if fault == "cut":
        lab.control("cut", "node2")
    else:
        lab.sh("node2", fault.replace("AGENT", job.out.split()[-1]))
    status = job.wait()
    lab.control("heal", "node2")
    assert (status, job.verdict["kind"]) == (125, "host-lost")


def test_a_quota_bounds_the_free_cores_and_the_jobs_own_work_uses_it_up(lab):
    lab.sh("node1", "echo 50000 100000 >/sys/fs/cgroup/logins/cpu.max")
    lab.script("""
        from launcher.node.system.cores import CoreMeter
        meter = CoreMeter(); meter.read(longest=999)
        time.sleep(2); idle = meter.read(longest=999)
        until = time.monotonic() + 2
        while time.monotonic() < until: pass
        print(json.dumps([idle, meter.read(longest=999)]))
    """)
    (usable, free_while_idle), (_, free_while_busy) = lab.launch("--hosts", "node1,", "train.py").said()[0]
    assert usable == 0.5
    assert free_while_busy < 0.2 < free_while_idle <= 0.5
