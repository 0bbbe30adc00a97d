"""A job that waits in Slurm's queue, or is requeued, runs what was submitted."""

import json
import re
import subprocess

import pytest
from harness import wait_until
from requeueing import await_the_next_second

SHOWS = """
    import model
    print(json.dumps([model.X, os.environ.get("LR"), os.environ.get("NEW"), *(open(n).read() for n in sys.argv[1:])]))
"""


def said_in(lab, log):
    return [json.loads(line) for line in re.findall(r"\] (\[.*\])$", (lab / log).read_text(), re.M)]


def drain(lab):
    wait_until(lambda: not lab.sh("head", "squeue --noheader"), "an empty queue", costly=True)


def test_each_job_of_a_sweep_runs_its_own_code_settings_and_variables(slurm):
    lab = slurm()
    files = "hparams.json", "out/checkpoint-500/trainer_state.json", "latest.json"

    def set_to(value):
        lab.script(SHOWS)
        lab.write("model.py", f"X = '{value}'")
        lab.write("vars", f"LR={value}\nHF_TOKEN=SECRET-{value}-12345\n")
        for name in files:
            lab.write(name, value)

    set_to("one")
    lab.write(".gitignore", ".*\nslurm-*\nvars\n")
    for words in ("init -q", "add .", "-c user.name=t -c user.email=t@example.invalid commit -qm t"):
        subprocess.run(["git", *words.split()], cwd=lab.path, check=True)
    words = "--hold", "--env-file", "vars", "train.py", *files
    lab.command("sbatch", "--name", "first", "--array", "0-1", *words)
    set_to("two")
    lab.python(
        f"import launcher; launcher.submit('train.py', {files}, env_file='vars', hold=True, nodes=2)\n"
        f"launcher.submit('train.py', {files}, env_file='vars', dependency='afterok:2')\n"
        f"launcher.submit('train.py', {files}, env_file='vars', hold=True, no_freeze=True)"
    )
    set_to("new")
    lab.write("vars", "LR=new\nNEW=1")
    assert "SECRET" not in lab.sh("head", "scontrol write batch_script 1 -; scontrol show job 1")
    lab.sh("head", "scontrol release 1,2,4")
    drain(lab)
    outputs = "new", "new"
    assert said_in(lab, "slurm-1_0.out") == said_in(lab, "slurm-1_1.out") == [["one", "one", None, "one", *outputs]]
    assert said_in(lab, "slurm-2.out") == [["two", "two", None, "two", *outputs]] * 2
    assert said_in(lab, "slurm-3.out") == [["two", "new", "1", "new", *outputs]]  # the job before may write settings
    assert said_in(lab, "slurm-4.out") == [["new", "new", "1", "new", *outputs]]
    assert re.findall(r"held back.*then: (.*)", (lab / "slurm-2.out").read_text()) == ["hparams.json, model.py"]
    assert not any(b"SECRET" in path.read_bytes() for path in (lab / ".state").rglob("*") if path.is_file())
    commits = [run["commit"] for run in json.loads(lab.command("diff", "1_1", "2", "--json").out)["runs"]]
    assert commits[1] == commits[0] + "-dirty"

    (lab / "train.py").unlink()
    assert "--env HF_TOKEN=VALUE" in lab.command("rerun", "1_1", status=2).err
    job_id = lab.command("rerun", "1_1", "--parsable", "--env", "HF_TOKEN=another").out.strip()
    drain(lab)
    assert [path.name for path in lab.path.glob(f"slurm-{job_id}*")] == [f"slurm-{job_id}_1.out"]
    assert said_in(lab, f"slurm-{job_id}_1.out") == [["one", "one", None, "one", *outputs]]


def test_a_requeued_job_keeps_its_code_and_finds_what_it_wrote(slurm):
    """One job is submitted by launch, from a state folder that the nodes lack, and one by the user's own script."""
    lab = slurm()
    lab.write("model.py", "X = 'old'")
    for name in ("config.json", "hparams.json"):
        lab.write(name, "old")
    lab.script(
        "if not os.environ.get('SLURM_RESTART_COUNT'):\n"
        "    open('config.json', 'w').write('job'); touch('up' + os.environ['SLURM_JOB_ID']); wait_for('never')\n"
        + SHOWS.replace("\n    ", "\n")
    )
    lab.write("job.sh", "#!/bin/bash\nexec launch train.py config.json hparams.json\n")
    lab.sh("head", "mkdir /tmp/state")
    words = "sbatch", "-w", "node1", "train.py", "config.json", "hparams.json"
    lab.command(*words, env={"XDG_STATE_HOME": "/tmp/state"})
    wait_until((lab / "up1").exists)
    lab.write("config.json", "old")
    lab.sh("head", "sbatch -w node2 job.sh")
    wait_until((lab / "up2").exists)
    wait_until(lambda: list(lab.path.glob(".state/*/runs/*/code/index.json")))
    lab.write("model.py", "X = 'new'")
    lab.write("hparams.json", "new")
    lab.sh("head", "scontrol requeue 1,2")
    wait_until(lambda: lab.sh("head", "squeue --noheader --format %T").split() == ["PENDING"] * 2)
    await_the_next_second()  # as in `requeueing.release`
    lab.sh("head", "for job in 1 2; do scontrol update JobId=$job StartTime=now; done")
    drain(lab)
    assert said_in(lab, "slurm-1.out") == said_in(lab, "slurm-2.out") == [["old", None, None, "job", "old"]]
    assert "did not submit" in lab.command("rerun", "2", status=2).err


@pytest.mark.slow
def test_a_hung_state_folder_neither_holds_up_a_submission_nor_loses_its_code(slurm):
    lab = slurm()
    lab.freezable("head").touch()
    lab.write("project/model.py", "X = 'old'")
    lab.script(SHOWS, "project/train.py")
    job = lab.start("sbatch", "--hold", "--cwd", "project", "train.py", env={"XDG_STATE_HOME": str(lab / "nfs")})
    job.sees("Submitted")
    (lab / "frozen").unlink()  # unlike NFS, FUSE does not let a process exit while a thread waits for it
    job.ends()
    lab.write("project/model.py", "X = 'newer'")
    lab.sh("head", "scontrol release 1")
    drain(lab)
    assert said_in(lab, "slurm-1.out") == [["old", None, None]]
