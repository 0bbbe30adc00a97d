import json
import os
import random
import re
import signal
import subprocess

import pytest
from harness import wait_until
from samples import IDLE, SHOW_ENV

COUNT = "open('runs', 'a').write(os.uname()[1] + '\\n')\n"
WITH_DIR = ("--prepare", "prep.py", "--prepare-dir", "cache")
FLOCKS = {"refused": "errno = ENOSYS; return -1;", "pretended": "return 0;"}


def runs(place):
    return sorted((place / "runs").read_text().split()) if (place / "runs").exists() else []


def test_no_rank_starts_before_every_machine_is_done(hosts):
    lab = hosts(3)
    lab.script(COUNT + "if os.uname()[1] == 'node3': wait_for('go')\ntouch(os.uname()[1])", "prep.py")
    lab.script("assert all(os.path.exists(f'node{n}') for n in (1, 2, 3))")
    job = lab.start("--hosts", f"node[1-3]:2,{lab.address('node1')}:1", "--prepare", "prep.py", "train.py")
    job.sees("still preprocessing on node3 (")
    assert re.search(r"still preprocessing on node3 \(1\d s\)", job.err)
    assert "node[1-3] share the working folder" in job.err
    (lab / "go").touch()
    job.ends()
    assert runs(lab) == ["node1", "node2", "node3"]
    assert not list(lab.path.glob(".launch*"))


@pytest.mark.parametrize(
    ("private", "workers"),
    [("", "1"), ("1234", "1234"), ("3", "13"), ("1", "12")],
    ids=["all", "none", "mixed", "first"],
)
def test_once_for_each_distinct_storage(hosts, private, workers):
    lab = hosts(4)
    (lab / "cache").mkdir(exist_ok=True)
    for number in private:
        lab.sh(f"node{number}", "mount -t tmpfs none cache")
    lab.script(COUNT + "touch(os.environ['LAUNCH_PREPARE_DIR'] + '/data')", "prep.py")
    for _ in range(2):
        job = lab.launch("--hosts", "node[1-4]:2", *WITH_DIR, lab.script("open('cache/data')"))
        assert runs(lab) == [f"node{number}" for number in workers]
    assert "skipped" in job.err


def test_a_failure_on_the_last_machine_alone(hosts):
    lab = hosts(3)
    lab.script(
        "if os.uname()[1] == 'node3': os.kill(os.getpid(), 7)\nif os.uname()[1] == 'node2': time.sleep(999)", "p.py"
    )
    verdict = lab.launch("--hosts", "node[1-3]:2", "--prepare", "p.py", lab.script("touch('ran')"), status=135).verdict
    assert [verdict[key] for key in ("stage", "hosts", "rank", "signal")] == ["prepare", ["node3"], None, "SIGBUS"]
    assert not (lab / "ran").exists()
    lab.assert_clean()


def test_the_shared_cache_race_is_real_and_prepare_dir_ends_it(hosts):
    lab = hosts(2)
    build = """
        import mmap
        if os.uname()[1] == "node2": wait_for("mapped")
        with open("cache/data", "wb") as file:
            if os.uname()[1] == "node2":
                touch("truncated")
                time.sleep(999)
            file.write(b"x" * 1_000_000)
        with open("cache/data", "rb") as file:
            view = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        touch("mapped")
        if not os.path.exists("cache/.launch"): wait_for("truncated")
        open("cache/data").close()  # until then, an NFS client has its own copy
        view[-1]
    """
    (lab / "cache").mkdir(exist_ok=True)
    lab.script(build, "prep.py")
    verdict = lab.launch("--hosts", "node[1-2]:2", "--prepare", "prep.py", lab.script(""), status=135).verdict
    assert (verdict["kind"], verdict["host"], verdict["measured"]) == ("sigbus-mapped-file", "node1", True)
    assert str((lab / "cache/data").resolve()) in verdict["evidence"][0]
    lab.launch("--hosts", "node[1-2]:2", *WITH_DIR, lab.script("assert os.path.getsize('cache/data') == 1_000_000"))


@pytest.mark.parametrize("locks", ["working", *FLOCKS])
def test_three_simultaneous_jobs_preprocess_once(hosts, locks):
    lab = hosts(3)
    if locks in FLOCKS:
        source = f"#include <errno.h>\nint flock(int fd, int how) {{ {FLOCKS[locks]} }}"
        subprocess.run(
            ["gcc", "-shared", "-fPIC", "-xc", "-o", lab / "flock.so", "-"], input=source, text=True, check=True
        )
        (lab.state / "bashrc").write_text(f"export LD_PRELOAD={lab / 'flock.so'}")
    lab.script(COUNT + "wait_for('go')", "prep.py")
    lab.script("")
    jobs = [lab.start("--hosts", f"node{n}:2", *WITH_DIR, "train.py") for n in (1, 2, 3)]
    [worker] = wait_until(lambda: runs(lab), lambda: str(jobs[0]))
    waiters = [job for number, job in enumerate(jobs, 1) if f"node{number}" != worker]
    for job in waiters:
        job.sees(f"on {worker}), which is preprocessing")
    (lab / "go").touch()
    for job in jobs:
        assert ("file locks do not work" in job.ends().err) == (locks != "working")
    assert runs(lab) == [worker]
    assert all("skipped" in job.err for job in waiters)


def test_its_environment(here):
    here.script(SHOW_ENV, "prep.py")
    job = here.launch(*WITH_DIR, "--env", "A=1", "--no-prefix", here.script(""), env={"RANK": "3", "MASTER_ADDR": "x"})
    env = json.loads(job.out)
    assert (env["A"], env["LAUNCH_PREPARE_DIR"]) == ("1", str(here / "cache"))
    assert not [name for name in env if "RANK" in name or "WORLD" in name or "MASTER" in name]


@pytest.mark.parametrize("command", ["python -m prep 'a b' $X", "python3 -u prep.py 'a b' $X", "./prep.sh 'a b' $X"])
def test_commands_run_without_a_shell(here, command):
    here.script("print(*sys.argv[1:], sep='|')", "prep.py")
    here.write("prep.sh", '#!/bin/sh\necho "$1|$2"', executable=True)
    assert here.launch("--prepare", command, here.script("")).out.endswith(":prepare] a b|$X\n")


@pytest.mark.slow
def test_what_makes_finished_work_stale(here):
    here.script(COUNT, "prep.py")
    here.script("")
    here.write("corpus/a.txt", "a")
    here.write("config", "a")
    here.write("cache/mine", "keep")

    def redone(command="prep.py", *more):
        before = len(runs(here))
        inputs = ("--prepare-input", "corpus", "--prepare-input", "config")
        here.launch("--prepare", command, "--prepare-dir", "cache", *inputs, *more, "train.py")
        return len(runs(here)) > before

    assert [redone(), redone(), redone("prep.py x"), redone(), redone("prep.py", "--prepare-force")] == [1, 0, 1, 1, 1]
    os.utime(here / "config", (1, 1))
    assert not redone()
    for name, text in (("config", "b"), ("corpus/b.txt", ""), ("prep.py", (here / "prep.py").read_text() + "pass")):
        here.write(name, text)
        assert [redone(), redone()] == [True, False]
    (here / "cache/.launch/done.json").write_text("{damaged")
    assert redone()
    assert (here / "cache/mine").read_text() == "keep"


def test_without_a_folder_it_runs_each_time(here):
    here.script(COUNT, "prep.py")
    for _ in range(2):
        here.launch("--prepare", "prep.py", here.script(""))
    assert len(runs(here)) == 2


def test_failed_work_is_not_taken_for_finished(here):
    here.script(COUNT + "if os.path.exists('fail'): raise OSError(28, 'No space left on device')", "prep.py")
    here.launch(*WITH_DIR, here.script(""))
    (here / "fail").touch()
    assert here.launch(*WITH_DIR, "--prepare-force", "train.py", status=1).verdict["kind"] == "disk-full"
    (here / "fail").unlink()
    here.launch(*WITH_DIR, "train.py")
    assert len(runs(here)) == 3


def test_stale_work_is_not_redone_under_a_running_job(here):
    here.script(COUNT, "prep.py")
    first = here.start(*WITH_DIR, here.script(IDLE)).sees("] up")
    second = here.launch(*WITH_DIR, "--prepare-force", "train.py", status=125)
    (here / "go").touch()
    assert first.ends().report["run_id"] in second.verdict["summary"]
    here.launch(*WITH_DIR, "--prepare-force", "train.py")
    assert len(runs(here)) == 2


@pytest.mark.parametrize("victim", ["worker", "agent", "everything", "launcher"])
def test_sigkill_at_any_point_is_followed_by_a_clean_rerun(hosts, victim):
    lab, chance = hosts(2), random.Random(victim)
    work = """
        agent = os.getppid()
        guardian = open(f"/proc/{agent}/stat").read().rpartition(")")[2].split()[1]
        print("pids", os.getpid(), agent, guardian)
        f = open('cache/data', 'w')
        for n in range(20): print(n); f.write('x'); f.flush(); time.sleep(0.005)
    """
    lab.script(work, "prep.py")
    lab.script("assert os.path.getsize('cache/data') == 20; wait_for('go')")
    for moment in ("prepare] 0", f"prepare] {chance.randrange(1, 19)}", "prepare] 19"):
        job = lab.start("--hosts", "node[1-2]", *WITH_DIR, "--prepare-force", "train.py").sees(moment)
        worker, agent, guardian = re.search(r"pids (\d+) (\d+) (\d+)", job.out).groups()
        if victim == "launcher":
            job.signal(signal.SIGKILL)
        else:
            chosen = {"worker": worker, "agent": agent, "everything": f"{guardian} {agent}"}[victim]
            lab.sh("node1", f"kill -9 {chosen} || true")
        (lab / "go").touch()
        job.wait()
        lab.assert_clean()
        lab.launch("--hosts", "node[1-2]", *WITH_DIR, "train.py")
        (lab / "go").unlink()


@pytest.mark.thorough
def test_timeout_and_bad_input(here):
    here.script("time.sleep(999)", "prep.py")
    assert here.launch(*WITH_DIR, "--prepare-timeout", 1, here.script(""), status=124).verdict["stage"] == "prepare"
    here.assert_clean()
    for options, message in (
        (("--prepare", "nosuch.py"), "no such --prepare script"),
        (("--prepare", "nosuch"), "no such --prepare program"),
        ((*WITH_DIR, "--prepare-input", "nosuch"), "no such --prepare-input"),
        (("--prepare", "true", "--prepare-dir", "train.py"), "Not a directory"),
    ):
        assert message in here.launch(*options, "train.py", status=125).verdict["summary"]


def test_ranks_wait_for_a_host_that_sees_the_marker_late(hosts):
    lab = hosts(2)
    lab.script("print('working'); wait_for('go')", "prep.py")
    job = lab.start("--hosts", "node[1-2]", *WITH_DIR, lab.script("open('fresh')")).sees("working")
    lab.sh("node2", "mount -t tmpfs none cache/.launch")  # an old view of the folder, as NFS's cache can give
    (lab / "go").touch()
    job.sees("still preprocessing on node2")
    lab.sh("node2", "touch fresh; umount -l cache/.launch")
    assert job.ends().report["ok"]
