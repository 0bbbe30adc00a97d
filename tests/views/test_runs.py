"""`ps`, `logs`, `attach`, `explain`, `signal` and `stop`, as views of a run's record."""

import gzip
import json
import os
import re
import shutil
import signal

import pytest
from harness import LAUNCH, ROOT, wait_until
from samples import IDLE


def listed(place, *words, **options):
    return json.loads(place.command("ps", "--json", *words, **options).out)


def test_a_run_from_its_start_to_its_verdict(here):
    here.script("print(f'out {RANK}'); print('up', file=sys.stderr); wait_for('go'); sys.exit(3 * RANK)")
    job = here.start("--name", "big one", "--nproc-per-node", 2, "--no-prefix", "train.py").sees("up", 2)
    [run] = listed(here)
    assert (run["name"], run["state"], run["ranks"], run["pid"]) == ("big one", "running", 2, job.pid)
    attached, left = (here.spawn(LAUNCH, "attach", *words).sees("] up", 2) for words in ([], ["big one"]))
    assert "the only one that is running" in attached.err
    left.signal(signal.SIGINT)
    assert "goes on" in left.ends(130).err
    assert "is still running" in here.command("explain", run["run_id"]).out
    (here / "go").touch()
    job.ends(3)
    assert ":1] out 1\n" in attached.ends(3).out
    assert "launch:" not in attached.out
    assert attached.err.count(job.verdict["summary"]) == 1
    assert listed(here) == []
    assert [(each["state"], each["exit_code"]) for each in listed(here, "-a")] == [("failed", 3)]
    assert "failed (3)" in here.command("ps", "-a").out
    assert re.fullmatch(r"(\[\S+:1\] .*\n){2}", here.command("logs", run["run_id"][-4:], "--rank", 1).out)
    assert json.loads(here.command("explain", "--json", "big one").out) == job.verdict
    assert "out 0" in gzip.decompress((here / job.report["log"]).read_bytes()).decode()
    assert job.report["started"] == run["started"] < job.report["ended"]


@pytest.mark.thorough
def test_a_killed_launcher_leaves_an_unfinished_run_with_its_log(here):
    job = here.start(here.script(IDLE)).sees("] up")
    wait_until(lambda: "] up" in here.command("logs").out, "the log")
    job.signal(signal.SIGKILL)
    job.wait()
    [run] = listed(here, "-a")
    assert run["state"] == "unfinished"
    assert "has no verdict" in here.command("attach", status=125).err
    assert "has no verdict" in here.command("explain", run["run_id"]).out
    assert json.loads(here.command("explain", "--json").out)["kind"] == "unfinished"


@pytest.mark.thorough
def test_a_word_that_is_too_short_to_be_meant_hits_no_job(here):
    job = here.start(here.script("signal.signal(10, lambda *_: print('got it'))\n" + IDLE)).sees("] up")
    [run] = listed(here)
    run_id = run["run_id"]
    for word in (run_id[:1], run_id[:2], run_id[:8], run_id[-3:], ""):
        assert f"Running now: {run_id}" in here.command("stop", word, status=2).err
    assert f"Running now: {run_id}" in here.command("signal", run_id[:2], "USR1", status=2).err
    here.command("signal", run_id[:9], "USR1")
    assert job.sees("got it").out.count("got it") == 1
    here.command("stop", run_id[-4:])
    job.ends(143)


@pytest.mark.thorough
def test_signal_and_stop_never_guess(here):
    here.script("signal.signal(signal.SIGUSR1, lambda *_: print('saved'))\n" + IDLE)
    first, second = (here.start("--name", name, "train.py").sees("] up") for name in "ab")
    assert "several jobs" in here.command("signal", "USR1", status=2).err
    assert "expected a signal" in here.command("signal", "a", status=2).err
    here.command("signal", "b", "usr1")
    second.sees("] saved")
    here.command("stop", "--all")
    assert (first.wait(), second.wait(), "saved" in first.out) == (143, 143, False)
    assert here.command("ps", "-a").out.count("stopped (143)") == 2
    here.assert_clean()


def test_the_tail_of_a_log(here):
    here.launch(here.script("print('first'); [print(n, 'x' * 999) for n in range(2000)]"))
    assert [line.split()[1] for line in here.command("logs", "--tail", 2, "--rank", 0).out.splitlines()] == [
        "1998",
        "1999",
    ]
    assert here.command("logs", "--tail", 2001, "--rank", 0).out.split()[1] == "first"


@pytest.mark.thorough
def test_mistakes(here):
    assert "Did you mean attach?" in here.command("atach", status=2).err
    assert listed(here, "-a") == []
    here.launch("--name", "llama", here.script(""))
    (here / "logs").mkdir()
    assert "Did you mean llama?" in here.command("logs", "lama", status=2).err
    assert "has ended" in here.command("stop", "llama", status=2).err
    here.write("logs/__main__.py", "print('mine')")
    assert "mine" not in here.command("logs").out
    assert "mine" in here.command("./logs").out
    here.write("llama", 'Traceback (most recent call last):\n  File "t.py", line 1, in f\nValueError: the file\'s')
    assert "the file's" in here.command("explain", "llama").out


def test_runs_that_a_release_stored_are_listed(here):
    shutil.copytree(ROOT / "tests/released/af99b28/state", here / ".state")
    assert sorted(run["state"] for run in listed(here, "-a")) == ["failed"] * 3 + ["succeeded"]
    assert "1226-0838-4dfs" in here.command("ps", "-a").out
    assert "kept none" in here.command("logs", "4dfs", status=1).err
    assert "fits several runs" in here.command("logs", "1226-0838", status=2).err


@pytest.mark.slow
def test_a_slurm_job_is_reached_from_the_login_node(hosts):
    lab = hosts(2, slurm=True)
    lab.script("signal.signal(signal.SIGUSR1, lambda *_: print('saved'))\n" + IDLE)
    for name, more in (("held", ["--sbatch-option", "hold"]), ("real", [])):
        lab.command("sbatch", "--nnodes", 2, "--name", name, *more, "train.py")
    real, held = listed(lab)
    assert (held["state"], held["slurm_job"], real["slurm_job"]) == ("queued", "1", "2")
    attached = lab.spawn(LAUNCH, "attach", "2").sees("] up", 2)
    assert [run["run_id"] for run in listed(lab) if run["state"] == "running"] == [real["run_id"]]
    os.kill(lab.sshd("node1"), signal.SIGKILL)  # as on sites that allow no login to a node
    lab.command("signal", "real", "USR1")
    attached.sees("] saved", 2)
    assert "ranks 0-1 are in wait_for" in lab.command("stacks", "2").out
    lab.command("stop", "--all")
    attached.ends(143)
    assert [run["state"] for run in listed(lab, "-a")] == ["failed", "unfinished"]
    lab.assert_clean()


def test_a_signal_reaches_only_the_ranks_that_survive_it_unless_it_is_meant_to_end_them(here):
    script = "RANK or signal.signal(signal.SIGUSR2, lambda *_: print('saved'))\n" + IDLE
    job = here.start("--nproc-per-node", 2, here.script(script)).sees("] up", 2)
    assert "has a handler for SIGUSR1, so it would kill them" in here.command("signal", "USR1", status=2).err
    assert "but not to rank 1, which it would have killed" in here.command("signal", "USR2").err
    job.sees("saved").signal(signal.SIGUSR1)
    job.sees("SIGUSR1 was not passed to ranks 0-1")
    here.command("signal", "TERM")
    assert [rank["returncode"] for rank in job.ends(143).report["ranks"]] == [-15, -15]
