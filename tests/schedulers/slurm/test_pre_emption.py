"""Pre-emption, on a real Slurm."""

import re

import pytest
from harness import LAUNCH
from requeueing import SAVES, await_the_next_second, release_when_requeued, warned
from samples import HELD_EXAMPLE, IDLE, PREPARE_EXAMPLE, TWO_BY_TWO

DEAF = "signal.signal(15, signal.SIG_IGN); signal.signal(10, signal.SIG_IGN)\n" + IDLE


def pre_empted(slurm, script, *options, once=("] up", 4), requeue=True, mode="CANCEL", grace_time=60, conf=""):
    conf += "PreemptType=preempt/partition_prio\nPreemptMode=CANCEL\nPartitionName=urgent Nodes=ALL PriorityTier=9\n"
    lab = slurm(conf + f"PartitionName=spare Nodes=ALL PreemptMode={mode} GraceTime={grace_time}")
    options = ("--partition", "spare", *(["--requeue"] if requeue else []), *options)
    job = lab.start(*TWO_BY_TWO, *options, lab.script(script)).sees(*once)
    if "--time" not in options:  # or the backfill scheduler may have given it a limit
        lab.sh("head", "scontrol update JobId=1 TimeLimit=UNLIMITED")
    lab.sh("head", "sbatch -p urgent -N2 --exclusive --wrap true")
    return lab, job


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "status"), [("CANCEL", 0), ("CANCEL", 3), ("REQUEUE", 0)])
@pytest.mark.slurm_model
def test_pre_emption(slurm, mode, status):
    second_run = f"'SLURM_RESTART_COUNT' in os.environ and sys.exit({status})\n"
    lab, job = pre_empted(slurm, second_run + "signal.signal(15, signal.SIG_IGN)\n" + SAVES, mode=mode)
    release_when_requeued(lab, job)
    assert ("the job was pre-empted, and is requeued" in job.ends(status).out, warned(lab)) == (True, 4)
    assert ("ended as COMPLETED" in job.err, job.out.count("launch: starting 4 ranks")) == (status == 0, 2)


@pytest.mark.slow
@pytest.mark.slurm_model
def test_a_job_that_slurm_has_requeued_is_said_to_run_again(slurm):
    _, job = pre_empted(slurm, IDLE, requeue=False, mode="REQUEUE", grace_time=0)
    job.sees("Slurm pre-empted the job, and will run it again").sees("is pending")


@pytest.mark.slow
@pytest.mark.parametrize(("grace", "grace_time"), [(1, 60), (60, 8)], ids=["ends within it", "outlasts it"])
@pytest.mark.slurm_model
def test_launch_stop_in_the_grace_time_is_final(slurm, grace, grace_time):
    lab, job = pre_empted(slurm, DEAF, "--grace", grace, mode="REQUEUE", grace_time=grace_time)
    job.sees("to checkpoint")
    lab.command("stop", 1)
    assert ("kind      " in job.ends(143).out, job.out.count("launch: starting 4 ranks")) == (True, 1)
    assert grace_time < grace or job.verdict["kind"] == "interrupted"


def wait_where_slurm_forgets(lab, *words):
    """Have Slurm say what 24.11 says of any job that was ever pre-empted."""
    forgets = r"s/JobState=\(COMPLETED\|FAILED\)/JobState=PREEMPTED/; s/ExitCode=[0-9:]*/ExitCode=0:0/"
    lab.write("bin/scontrol", f'#!/bin/sh\n/usr/bin/scontrol "$@" | sed "{forgets}"', executable=True)
    return lab.spawn("env", f"PATH={lab / 'bin'}:/usr/bin:/bin", LAUNCH, "sbatch", "--wait", *words)


def test_a_pre_empted_job_is_not_taken_for_a_success_where_its_report_is_out_of_sight(slurm):
    lab = slurm()
    lab.write("bin/sbatch", '#!/bin/sh\nXDG_STATE_HOME=$PWD/elsewhere exec /usr/bin/sbatch "$@"', executable=True)
    assert "Slurm kept no exit status" in wait_where_slurm_forgets(lab, lab.script("pass")).ends(143).err


def test_a_pre_empted_job_does_not_get_the_status_of_a_launch_within_it(slurm):
    lab = slurm()
    lab.script("touch('inner')", "inner.py")
    job = wait_where_slurm_forgets(lab, "--prepare", f"{LAUNCH} inner.py", lab.script("sys.exit(3)"))
    assert ("ended as FAILED" in job.ends(3).err, (lab / "inner").exists()) == (True, True)


@pytest.mark.torch
@pytest.mark.slow
def test_the_example_saves_when_it_is_pre_empted_and_is_not_said_to_have_lost_work(slurm):
    lab, job = pre_empted(slurm, HELD_EXAMPLE, *PREPARE_EXAMPLE, once=("holding",))
    release_when_requeued(lab, job)
    assert re.search(r"resumed after step 2[1-9]", job.ends().out)
    assert "is lost" not in job.out


@pytest.mark.slow
def test_the_warning_does_not_kill_a_rank_that_is_saving_on_slurms_sigterm(slurm):
    # The warning goes to a node's ranks in order, so the odd ones show that it has passed the even ones.
    script = """
        if RANK % 2: signal.signal(15, signal.SIG_IGN); signal.signal(10, lambda *_: sys.exit(touch(f'warned{RANK}')))
        else: signal.signal(15, lambda *_: (wait_for(f'warned{RANK + 1}'), sys.exit(print('saved'))))
        print('up'); wait_for('never')
    """
    _, job = pre_empted(slurm, script, "--max-requeues", 0)
    assert (job.ends(143).out.count("] saved"), job.verdict["kind"], job.verdict["evidence"]) == (2, "preempted", [])


@pytest.mark.slow
def test_a_pre_empted_rank_gets_one_sigterm_where_that_is_the_warning_too(slurm):
    script = "signal.signal(15, lambda *_: (print('saving'), time.sleep(3), sys.exit()))\n" + IDLE
    _, job = pre_empted(slurm, script, "--requeue-signal", "TERM", "--max-requeues", 0)
    assert (job.ends(143).out.count("] saving"), job.verdict["kind"]) == (4, "preempted")


@pytest.mark.slow
@pytest.mark.slurm_model
def test_scancel_in_the_grace_time_is_final(slurm):
    lab, job = pre_empted(slurm, DEAF)
    job.sees("to checkpoint")
    await_the_next_second()  # Slurm keeps whole seconds
    lab.sh("head", "scancel 1")
    assert (job.ends(143).verdict["kind"], "ended as CANCELLED" in job.err) == ("cancelled", True)
    lab.assert_clean()


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [(), ("--requeue", "--max-requeues", 0, "--grace", 1, "--time", 9)], ids=["plain", "requeue"]
)
def test_a_rank_may_use_the_grace_time_to_save(slurm, options):
    # Longer than the cluster's KillWait would allow.
    script = "signal.signal(15, lambda *_: (time.sleep(7), sys.exit(print('saved'))))\n" + IDLE
    _, job = pre_empted(slurm, script, *options, requeue=False)
    assert (job.ends(143).out.count("] saved"), job.verdict["kind"], job.verdict["evidence"]) == (4, "preempted", [])


@pytest.mark.slow
def test_a_job_that_outlasts_its_grace_time_is_requeued_where_that_begins_with_the_warning(slurm):
    conf = "SlurmctldParameters=preempt_send_user_signal\n"
    _, job = pre_empted(slurm, DEAF, "--time", 9, grace_time=3, conf=conf)
    job.sees("is pending (BeginTime)")
    assert job.verdict["evidence"] == ["ranks 0-3 on node[1-2] still ran when the time was up, and may not have saved"]


SAVES_AFTER_MORE_BATCHES = """
    import torch
    if __name__ == "__main__":
        told = []
        signal.signal(15, lambda *_: told.append(time.monotonic()))
        loader = torch.utils.data.DataLoader(range(10**9), num_workers=1, multiprocessing_context=sys.argv[1])
        batches = iter(loader)
        next(batches); print("up")
        while not told or time.monotonic() < told[0] + 2: next(batches); time.sleep(0.01)
        touch("saved")
"""


@pytest.mark.torch
@pytest.mark.slow
@pytest.mark.parametrize("start_method", ["fork", "spawn", "forkserver"])
def test_data_loader_workers_outlive_slurms_sigterm_if_their_rank_does(slurm, start_method):
    lab = slurm("KillWait=60")
    job = lab.start("sbatch", "--wait", lab.script(SAVES_AFTER_MORE_BATCHES), start_method).sees("] up")
    lab.sh("head", "scancel 1")
    assert job.ends(143).verdict["kind"] == "cancelled"
    assert (lab / "saved").exists(), job
    assert job.report["ranks"][0]["returncode"] == 0, job  # so it could still end its workers itself
    lab.assert_clean()
