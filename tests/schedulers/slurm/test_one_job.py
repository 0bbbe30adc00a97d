"""On a real Slurm, a job has the size that it was given and is one run, however it was started and however it ends."""

import json
import re
import signal

import pytest
from harness import LAUNCH, wait_until
from requeueing import release_when_requeued
from samples import IDLE

SHOW_SIZE = "print(json.dumps([os.environ['WORLD_SIZE']]))"
TWO_NODES = "#!/bin/sh\n#SBATCH --nodes=2 --ntasks-per-node=1 --mem=500M --output=log\n"


def read(path):
    return path.read_text() if path.exists() else ""


@pytest.mark.parametrize("srun", ["", "srun "])
@pytest.mark.parametrize("submitter", ["a step", "a rank", "a shell of srun --pty"])
def test_a_job_is_not_shaped_by_the_variables_of_its_submitter(slurm, submitter, srun):
    lab = slurm()
    lab.write("job", f"{TWO_NODES}exec {srun}launch {lab.script(SHOW_SIZE)}")
    lab.script("subprocess.run(['sbatch', '--wait', 'job'], check=True)", "chain.py")
    small = "-N1", "-n1", "--mem=200M"
    words = {
        "a step": ("srun", *small, "sbatch", "--wait", "job"),
        "a rank": ("salloc", *small, LAUNCH, "chain.py"),
        "a shell of srun --pty": ("srun", *small, "env", "SLURM_PTY_PORT=1", "sbatch", "--wait", "job"),
    }
    lab.spawn(*words[submitter]).ends()
    assert read(lab / "log").count('["2"]') == 2


@pytest.mark.slow
@pytest.mark.slurm_model
def test_sigterm_can_be_the_warning(slurm):
    lab = slurm()
    saves = "signal.signal(15, lambda *_: (time.sleep(7), sys.exit(print('saved'))))\n"  # longer than KillWait allows
    lab.script("'SLURM_RESTART_COUNT' in os.environ and sys.exit()\n" + saves + IDLE)
    job = lab.start("sbatch", "--wait", "--requeue", "--requeue-signal", "TERM", "train.py").sees("] up")
    lab.sh("head", "scancel --batch --signal=TERM 1")  # as --signal=B:TERM does
    release_when_requeued(lab, job)
    assert "] saved" in job.ends().out
    assert "is requeued (1 of 10)" in job.out


def test_an_scontrol_that_hangs_keeps_no_rank_from_saving(slurm):
    lab = slurm()
    hangs = '#!/bin/sh\n[ -e hang ] && exec sleep 20\nexec /usr/bin/scontrol "$@"'
    path = {"PATH": f"{(lab / lab.write('bin/scontrol', hangs, executable=True)).parent}:{lab.env['PATH']}"}
    lab.script("signal.signal(15, lambda *_: (time.sleep(5), sys.exit(print('saved'))))\n" + IDLE)
    command = f"echo $$ >pid; exec {LAUNCH} --node-timeout 2.5 train.py"
    job = lab.spawn("salloc", "sh", "-c", command, env=path).sees("] up")
    (lab / "hang").touch()
    lab.sh("head", f"kill -{signal.SIGTERM.value} $(cat pid)")
    assert "] saved" in job.ends(143).out
    assert "the job was stopped by SIGTERM" in job.err


@pytest.mark.slurm_model
def test_with_srun_in_front_it_is_one_run_that_commands_see_whole(slurm):
    lab = slurm()
    lab.sh("head", f"sbatch -N2 --ntasks-per-node=1 --gpus-per-node=2 -o log --wrap 'srun launch {lab.script(IDLE)}'")
    wait_until(lambda: read(lab / "log").count("] up") == 4, lambda: read(lab / "log"))
    wait_until(lambda: lab.command("logs", 1).out.count("] up") == 4, "all ranks' lines in one log")
    [run] = json.loads(lab.command("ps", "--json").out)
    assert (run["hosts"], run["slurm_job"]) == ("node[1-2]", "1")
    assert len(json.loads(lab.command("top", 1, "--json").out)["ranks"]) == 4
    lab.command("stop", 1)
    wait_until(lambda: not lab.sh("head", "squeue --noheader"))
    assert [each["run_id"] for each in json.loads(lab.command("ps", "-a", "--json").out)] == [run["run_id"]]
    assert read(lab / "log").count("launch: starting") == read(lab / "log").count("kind      interrupted") == 1
    lab.assert_clean()


@pytest.mark.slurm_model
def test_an_array_is_waited_for_and_its_first_failure_gives_the_status(slurm):
    lab = slurm()
    lab.script("task = int(os.environ['SLURM_ARRAY_TASK_ID']); print('task', task); sys.exit([0, 3, 5, 0][task])")
    waiting = lab.spawn(LAUNCH, "sbatch", "--array", "0-3%1", "--hold", "--wait", "train.py").sees("is pending")
    attached = lab.spawn(LAUNCH, "attach", 1).sees("is an array")
    lab.sh("head", "scontrol release 1")
    for job in (waiting.ends(3), attached.ends(3), lab.command("attach", 1, status=3)):
        assert [f"] task {task}" in job.out for task in range(4)] == [True] * 4, job
        assert "1_1 was the first to fail" in job.err
    assert "1_2: [node" in waiting.out
    assert json.loads(lab.command("explain", 1, "--json").out)["returncode"] == 3
    lab.command("attach", "1_3")
    for word in (1, "1_3"):
        assert "all tasks of job 1 have ended" in lab.command("stop", word, status=2).err


def test_a_task_that_never_became_a_run_is_no_success(slurm):
    lab = slurm()
    lab.command("sbatch", "--array", "0-3%1", lab.script(IDLE))
    attached = lab.spawn(LAUNCH, "attach", 1).sees("] up")
    lab.sh("head", "scancel --state=PENDING 1; touch go")
    assert re.search(r"task 1_(\*|1-3) ended before launch had started its run", attached.ends(143).err)
