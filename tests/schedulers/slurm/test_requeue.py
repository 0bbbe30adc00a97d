"""--requeue, on a real Slurm."""

import json
import re

import pytest
from harness import EXAMPLES, LAUNCH, wait_until
from requeueing import SAVES, release, release_when_requeued, warned
from samples import HELD_EXAMPLE, IDLE, PREPARE_EXAMPLE, TWO_BY_TWO, trained_weights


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


@pytest.mark.slow
def test_slurms_own_warning_and_the_bound_on_requeues(slurm):
    lab = slurm()
    lab.script(SAVES)
    options = ("--time", "2m", "--requeue", "--requeue-before", "100s", "--max-requeues", 0)
    job = lab.launch(*TWO_BY_TWO, *options, "train.py", status=143)
    assert (warned(lab), job.verdict["kind"], "0 requeues" in job.verdict["summary"]) == (4, "time-limit", True)


def test_a_real_failure_after_the_warning_is_not_requeued(slurm):
    lab = slurm()
    lab.script(SAVES + "open('/dev/full', 'wb', 0).write(b'x')")
    job = lab.start(*TWO_BY_TWO, "--requeue", "train.py").sees("] up", 4)
    lab.sh("head", "scancel --batch --signal=USR1 1")
    assert job.ends(1).verdict["kind"] == "disk-full"


def test_only_the_warned_task_of_an_array_is_requeued(slurm):
    lab = slurm()
    lab.script("signal.signal(10, lambda *_: sys.exit())\n" + IDLE)
    lab.command("sbatch", "--array", "0-1", "--mem", "100M", "--requeue", "-o", "log%a", "train.py")
    wait_until(
        lambda: all("] up" in log.read_text() for log in logs) if len(logs := [*lab.path.glob("log?")]) > 1 else 0
    )
    lab.sh("head", "scancel --batch --signal=USR1 1_1")  # the task that has the array's own id

    def states():
        return sorted(lab.sh("head", "squeue --array --noheader --format '%i %T'").splitlines())

    wait_until(lambda: "1_1 PENDING" in states(), states)
    assert states() == ["1_0 RUNNING", "1_1 PENDING"]
    assert "is requeued (1 of 10)" in lab.command("explain", "1_1").out
    lab.command("stop", "1_1")
    assert states() == ["1_0 RUNNING"]
    assert "ended before its next run" in lab.command("explain", "1_1").err
    assert "failed" not in lab.command("explain", 1).err
    (lab / "go").touch()
    wait_until(lambda: "the rank finished" in (lab / "log0").read_text())


@pytest.mark.parametrize("how", ["scancel --batch --signal=USR1 1", "scontrol requeue 1"])
def test_a_requeued_job_is_known_while_it_waits_and_is_followed_to_its_end(slurm, how):
    lab = slurm()
    lab.script("'SLURM_RESTART_COUNT' in os.environ and sys.exit(3); signal.signal(10, lambda *_: sys.exit())\n" + IDLE)
    job = lab.start("sbatch", "--wait", "--requeue", "--name", "long", "train.py").sees("] up")
    attached = lab.spawn(LAUNCH, "attach", "long").sees("] up")
    lab.sh("head", how)
    job.sees("is pending (BeginTime)")
    [waiting] = json.loads(lab.command("ps", "--json").out)
    assert (waiting["state"], waiting["name"], "] up" in lab.command("logs", 1).out) == ("queued", "long", True)
    release_when_requeued(lab, job)
    assert re.findall(r"kind +(\S+)", attached.ends(3).err) == ["requeued", "exit-code"]
    rows = lab.command("ps", "-a").out.splitlines()[1:]
    assert [re.search(r"\w+ \(\d+\)", row)[0] for row in rows] == ["failed (3)", "requeued (143)"]
    assert rows[0].startswith(waiting["run_id"])
    for word in (1, "long", waiting["run_id"]):
        assert re.findall(r"launch: starting|\] up", lab.command("logs", word).out) == [
            "launch: starting",
            "] up",
            "launch: starting",
        ]
    assert "] up" in lab.command("logs", 1, "--tail", 1, "--rank", 0).out


@pytest.mark.slow
def test_launch_stop_cancels_a_job_that_slurm_is_about_to_requeue(slurm):
    lab = slurm()
    job = lab.start("sbatch", "--wait", lab.script("signal.signal(15, signal.SIG_IGN)\n" + IDLE)).sees("] up")
    lab.sh("head", "scontrol requeue 1")
    lab.command("stop", 1)
    assert "ended as CANCELLED" in job.ends(143).err


def test_the_next_run_is_that_of_the_same_script_and_an_earlier_runs_id_still_stops_it(slurm):
    lab = slurm()
    lab.script("pass", "first.py")
    lab.script(IDLE, "a b.py")
    lab.write("job", f"#!/bin/sh\n{LAUNCH} first.py\nsrun {LAUNCH} --name long 'a b.py' $SLURM_RESTART_COUNT")
    lab.sh("head", "sbatch --output=log --open-mode=append job")
    wait_until(lambda: (lab / "log").exists() and "] up" in (lab / "log").read_text())
    [earlier] = json.loads(lab.command("ps", "--json").out)
    attached = lab.spawn(LAUNCH, "attach", "long").sees("] up")
    lab.sh("head", "scontrol requeue 1")
    attached.sees("kind      requeued")
    wait_until(lambda: lab.sh("head", "squeue --noheader --format %T").strip() == "PENDING")
    release(lab)
    attached.sees("] up", 2)
    lab.command("stop", earlier["run_id"])
    assert "kind      interrupted" in attached.ends(143).err


def test_a_missing_handler_is_told_early_and_so_is_the_loss(slurm):
    lab = slurm()
    lab.script(
        "RANK < 2 and print('step'); wait_for('late'); RANK < 2 and signal.signal(10, lambda *_: sys.exit()); " + IDLE
    )
    job = lab.start(*TWO_BY_TWO, "--requeue", "--progress", "step", "train.py")
    job.sees("a rank has no handler for SIGUSR1, so --requeue's warning would kill it")
    (lab / "late").touch()
    job.sees("node1: its ranks now handle SIGUSR1")
    lab.sh("head", "scancel --batch --signal=USR1 1")
    job.sees("kind      requeued")
    [remark] = job.verdict["evidence"]
    assert remark.startswith("ranks 2-3 on node2 died of SIGUSR1: unless a handler saved first, the work since")
    assert job.out.count("a rank has no handler") == 1


@pytest.mark.torch
@pytest.mark.slow
def test_lightning_checkpoints_and_resumes_with_the_examples_callback(slurm):
    lab = slurm()
    lab.script(f"""
        sys.path.insert(0, {str(EXAMPLES)!r})
        import with_lightning as example
        first_run = not os.path.exists("requeue.ckpt")
        def after_a_batch(module, *_):
            if first_run and module.global_step == 3: print("under way")
            elif not first_run: module.trainer.should_stop = True
        example.Regression.on_train_batch_end = after_a_batch
        example.main()
    """)
    job = lab.start("sbatch", "-N2", "--wait", "--requeue", "train.py", "--steps=999999").sees("under way", 2)
    lab.sh("head", "scancel --batch --signal=USR1 1")
    release_when_requeued(lab, job)
    [step] = set(re.findall(r"saved step (\d+)", job.ends().out))
    assert re.findall(r"training from step (\d+)", job.out) == ["0", "0", step, step]
    assert "no handler" not in job.out.partition("is requeued")[0]


def test_a_batch_script_need_not_ask_for_the_warning_and_a_rank_that_misses_it_is_named(slurm):
    lab = slurm()
    lab.write("wrapper", "#!/bin/sh\ntrap 'echo trapped' USR1; echo up; while :; do sleep 0.1; done", executable=True)
    words = f"{LAUNCH} --requeue --requeue-before 4s --max-requeues 0 --report report --no-python ./wrapper"
    lab.write("job", f"#!/bin/sh\nexec env PATH={lab / 'bin'}:$PATH {words}")
    # Slurm counts limits in minutes, so this has the job begin in its last seconds.
    seconds_left = "s/RunTime=[^ ]* TimeLimit=[^ ]*/RunTime=00:00:$ran TimeLimit=00:01:00/"
    scontrol = f'#!/bin/sh\nran=55; grep -qs "] up" log && ran=56\n/usr/bin/scontrol "$@" | sed "{seconds_left}"'
    lab.write("bin/scontrol", scontrol, executable=True)
    lab.spawn("sbatch", "--wait", "--output=log", "job").ends(143)
    verdict = json.loads((lab / "report").read_text())["verdict"]
    assert (verdict["kind"], (lab / "log").read_text().count("trapped")) == ("time-limit", 1)
    assert verdict["evidence"] == ["rank 0 on node1 still ran when the time was up, and may not have saved"]


def test_the_time_is_read_from_slurm_and_a_limit_that_is_too_short_is_told(slurm):
    lab = slurm()
    lab.script("signal.signal(10, lambda *_: sys.exit())\n" + IDLE)
    job = lab.spawn("salloc", "-t1", LAUNCH, "--requeue", "train.py").sees("time limit is within --requeue-before")
    (lab / "go").touch()
    job.ends()
    (lab / "go").unlink()
    job = lab.spawn("salloc", "-t1", LAUNCH, "--requeue", "--requeue-before", 57, "--max-requeues", 0, "train.py")
    assert "the job is near its Slurm time limit" in job.ends(143).err
