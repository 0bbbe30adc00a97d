import os
import signal

import pytest
from harness import EXAMPLES
from samples import HELD_EXAMPLE, PRELOAD_EXAMPLE, PREPARE_EXAMPLE, SHOW_ENV, trained_weights


def hosts_of(job):
    return [rank["host"] for rank in job.report["ranks"]]


def test_a_new_attempt_has_a_new_port_and_no_old_process(hosts):
    lab = hosts(2)
    lab.script("""
        import fcntl
        lock = open(f"lock{RANK}", "w")
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if not os.fork(): signal.signal(15, signal.SIG_IGN); os.setsid(); time.sleep(999)
        print(ATTEMPT, os.environ["MASTER_PORT"])
        touch(f"{ATTEMPT}-{RANK}")
        for rank in range(4): wait_for(f"{ATTEMPT}-{rank}")
        if ATTEMPT < 2: sys.exit(3 + ATTEMPT) if RANK == 3 else time.sleep(999)
    """)
    job = lab.launch(
        "--hosts", "node[1-2]:2", "--max-restarts", 5, "--no-prefix", "--prepare", "echo prepared", "train.py"
    )
    lines = job.out.splitlines()
    assert lines[:2] == ["prepared"] * 2
    assert [line[0] for line in lines[2:]] == list("000011112222")
    assert len({line[2:] for line in lines[2:]}) == 3
    assert [verdict["returncode"] for verdict in job.report["history"]] == [3, 4]
    assert (job.report["attempts"], job.err.count("launch: rank 3 on node2 exited")) == (3, 2)


def test_restarts_run_out(here):
    report = here.launch("--max-restarts", 1, here.script("sys.exit(5 + ATTEMPT)"), status=6).report
    assert (report["attempts"], len(report["history"])) == (2, 1)


def test_spares_replace_hosts_that_fail_their_checks(hosts):
    lab = hosts(4)
    lab.control("shm", "node1", "64m")
    job = lab.launch("--hosts", "node1,node2,nosuch,node[3-4]", "--nnodes", 2, "--min-shm", "1G", lab.script(""))
    assert hosts_of(job) == ["node3", "node2"]
    assert "nosuch takes its place" in job.err
    job = lab.launch(
        "--hosts", "node[1-3]", "--nnodes", 2, "--min-shm", "1G", "--master-addr", "node1", "train.py", status=125
    )
    assert job.verdict["hosts"] == ["node1"]


def test_a_host_with_a_gpu_fault_is_replaced_and_the_spare_is_prepared(hosts):
    lab = hosts(3)
    lab.script("if os.uname()[1] == 'node2': raise RuntimeError('CUDA error: uncorrectable ECC error encountered')")
    job = lab.launch("--hosts", "node[1-3]", "--nnodes", 2, "--max-restarts", 1, "--prepare", "hostname", "train.py")
    assert hosts_of(job) == ["node1", "node3"]
    assert sorted(line.split()[1] for line in job.out.splitlines()) == ["node1", "node2", "node3"]


def test_with_no_spare_the_job_shrinks_once_the_silent_host_has_stopped(hosts):
    lab = hosts(3)
    lab.script(f"""
        import fcntl
        signal.signal(15, signal.SIG_IGN)
        lock = open("lock", "w")
        if ATTEMPT: RANK or fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB); {SHOW_ENV}
        else: fcntl.flock(lock, fcntl.LOCK_SH); print("up"); time.sleep(999)
    """)
    options = ("--nnodes", "2:3", "--max-restarts", 1, "--node-timeout", 4, "--grace", 0)
    job = lab.start("--hosts", "node[1-3]", *options, "train.py").sees("] up", 3)
    lab.control("cut", "node2")
    assert hosts_of(job.ends()) == ["node1", "node3"]
    assert job.said()[1]["WORLD_SIZE"] == "2"


def test_a_host_lost_while_preparing_is_replaced(hosts):
    lab = hosts(3)
    lab.script("print('working')\nif os.uname()[1] == 'node1': time.sleep(999)", "prep.py")
    job = lab.start("--hosts", "node[1-3]", "--nnodes", 2, "--prepare", "prep.py", "--prepare-dir", "d", lab.script(""))
    job.sees("working")
    lab.control("crash", "node1")
    assert hosts_of(job.ends()) == ["node3", "node2"]


@pytest.mark.torch
@pytest.mark.slow
@pytest.mark.timeout(600)  # three trainings, one after another
def test_the_example_ends_with_the_same_weights_after_a_killed_rank_and_a_crashed_host(hosts):
    lab = hosts(3)
    options = ("--hosts", "node[1-3]:2", "--nnodes", 2, "--max-restarts", 1, *PREPARE_EXAMPLE)
    undisturbed = trained_weights(lab.launch(*options, *PRELOAD_EXAMPLE, EXAMPLES / "train.py", "--steps=40").out, 4)
    lab.script(HELD_EXAMPLE)
    for fault, preload in (("kill", PRELOAD_EXAMPLE), ("crash", ())):
        (lab / "checkpoint.pt").unlink()
        (lab / "held").unlink(missing_ok=True)
        job = lab.start(*options, *preload, "train.py", "--steps=40").sees("holding")
        if fault == "kill":
            forks = [pid for pid, command in lab.processes().items() if "zygote" in command]
            os.kill(
                max(forks, key=lambda pid: len(os.listdir(f"/proc/{pid}/task"))), signal.SIGKILL
            )  # a rank has threads
        else:
            lab.control("crash", "node1")
        assert trained_weights(job.ends().out, 4) == undisturbed
        assert "resumed after step 20" in job.out
        assert job.report["history"][0]["kind"] in (("host-lost",) if fault == "crash" else ("killed", "host-oom"))
    assert hosts_of(job) == ["node3", "node3", "node2", "node2"]
    lab.assert_clean()
