"""No run is forgotten, however many follow it, and what is missing is never taken for a success."""

import json
import os
import shutil
import signal
import time

import pytest
from harness import LAUNCH, proc, wait_until
from samples import IDLE


def clone(place, original, count, **changes):
    """Store further runs like one that has ended. A change may be a function of the run's number."""
    runs = place / ".state/launch/runs"
    record = json.loads((runs / original / "record.json").read_text())
    for number in range(count):
        run_id = f"0101-0000-{number:04}"
        shutil.copytree(runs / original, runs / run_id)
        changed = {name: value(number) if callable(value) else value for name, value in changes.items()}
        (runs / run_id / "record.json").write_text(json.dumps({**record, "run_id": run_id, **changed}))


def as_a_task(index, count):
    told = {"JOB_ID": 900 + index, "ARRAY_JOB_ID": 77, "ARRAY_TASK_ID": index, "ARRAY_TASK_COUNT": count}
    return {f"SLURM_{name}": str(value) for name, value in told.items()}


@pytest.mark.thorough
def test_the_failed_task_of_a_large_array_is_explained(here):
    here.script("assert os.environ['SLURM_ARRAY_TASK_ID'] != '1', 'bad shard'")
    here.launch("train.py", env=as_a_task(1, 230), status=1)
    good = here.launch("train.py", env=as_a_task(0, 230)).report["run_id"]
    clone(here, good, 228, slurm_task=lambda number: f"77_{number + 2}")
    here.launch(here.script("wait_for('.state/launch/pruned')", "later.py"))
    job = here.command("explain", 77)
    assert "bad shard" in job.out
    assert "77_1 failed; 229 tasks succeeded" in job.err
    assert "no failure found: run " in here.command("explain", "77_5").out


def test_an_array_is_no_success_while_a_task_has_no_record(here):
    here.launch(here.script(""), env=as_a_task(0, 2))
    said = here.command("explain", 77).out
    assert "of 1 task there is no record here" in said
    assert "no failure" not in said
    here.launch("train.py", env=as_a_task(1, 2))
    assert here.command("explain").out == "launch: no failure found: of array 77, 2 tasks succeeded\n"


@pytest.mark.slow
def test_the_task_whose_launcher_was_killed_is_explained(slurm):
    lab = slurm()
    lab.script("os.environ['SLURM_ARRAY_TASK_ID'] == '1' and (print('up'), touch('up'), wait_for('never'))")
    lab.command("sbatch", "--array", "0-2", "train.py")
    wait_until((lab / "up").exists)
    [launcher] = (
        pid
        for pid, line in lab.processes().items()
        if f"{LAUNCH} run" in line and "\0SLURM_ARRAY_TASK_ID=1\0" in proc(pid, "environ")
    )
    os.kill(launcher, signal.SIGKILL)
    wait_until(lambda: not lab.sh("head", "squeue -h"), "the array's end", costly=True)
    job = lab.command("explain", 1)
    assert "1_1 ended without a verdict; 2 tasks succeeded" in job.err
    assert "its launcher was killed" in job.out


def test_a_detached_jobs_result_outlasts_later_runs_and_a_month(hosts):
    lab = hosts(1)
    first = lab.command("--detach", "--hosts", "node1,", lab.script("", "short.py")).out.strip()
    lab.command("--detach", "--name", "month", "--hosts", "node1,", lab.script(IDLE))
    runs = "/run/state/launch/runs"
    lab.sh("node1", f"cd {runs}; until test -e {first}/report.json; do sleep .1; done")
    lab.sh("node1", f"cd {runs}; for n in $(seq 250); do cp -r {first} later$n; done")
    for folder in lab.path.glob(".state/launch/runs/*"):
        os.utime(folder, (0, time.time() - 40 * 86400))
    for host, state in (("node1", "/run/state"), ("head", lab / ".state")):
        prunes = lab.script(f"wait_for('{state}/launch/pruned')", "prunes.py")
        lab.sh(host, f"rm -f {state}/launch/pruned; XDG_STATE_HOME={state} launch {prunes}")
    lab.command("attach", first)
    assert [run["name"] for run in json.loads(lab.command("ps", "--json").out)] == ["month"]
    lab.command("stop", "month")


def test_a_host_that_has_lost_a_runs_record_is_not_said_to_have_had_its_lead_killed(hosts):
    lab = hosts(1)
    run_id = lab.command("--detach", "--hosts", "node1,", lab.script("")).out.strip()
    lab.assert_clean()
    lab.sh("node1", "rm -r /run/state")
    said = lab.command("attach", run_id, status=125).err
    assert "ended is not known: node1, which led it, has no record" in said
    assert "killed" not in said
    assert "has no log" in lab.command("logs", run_id, status=1).err
