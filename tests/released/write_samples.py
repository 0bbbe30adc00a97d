"""Has a release of launch write samples of all that it stores, on a test cluster with a real Slurm. It needs root.

    PYTHONPATH=tests/support .venv/bin/python tests/released/write_samples.py COMMIT

The samples go to tests/released/COMMIT/ as they were written. They are made once, when that commit is released.
"""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from harness import ROOT, Cluster, wait_until
from requeueing import SAVES, release_when_requeued

HERE = Path(__file__).parent
MAKE_CACHE = """
    print("preparing")
    with open("cache/tokens.txt", "w") as file:
        file.write("1 2 3")
"""
ONCE = """
    import launcher


    def build():
        print("building")


    launcher.once_per_machine(build, dir="once")
    launcher.once_per_machine(build, dir="once", key="v1")
"""


def install(lab, commit):
    """Put that commit in an environment within the lab's folder, so that no sample names a path of this checkout."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", lab / "venv"], check=True)
    [packages] = lab.path.glob("venv/lib/*/site-packages")
    archive = subprocess.run(["git", "archive", commit, "launcher"], cwd=ROOT, check=True, stdout=subprocess.PIPE)
    subprocess.run(["tar", "-x", "-C", packages], input=archive.stdout, check=True)
    (packages / "dependencies.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})")
    lab.write("venv/bin/launch", f'#!/bin/sh\nexec {lab.path}/venv/bin/python -m launcher "$@"', executable=True)
    lab.env["PATH"] = f"{lab.path}/venv/bin:{lab.env['PATH']}"
    assert str(packages) in lab.spawn("python", "-c", "import launcher; print(launcher.__file__)").ends().out


def run_over_ssh(lab):
    lab.env["XDG_STATE_HOME"] = str(lab / "state")
    lab.spawn("launch", "--name", "released", "--hosts", "node1:2", "train.py").ends()
    lab.env["XDG_STATE_HOME"] = str(lab / "failed-state")
    for name, status, words in (
        ("restarted", 139, "--max-restarts 1 --log-dir logs train.py fail"),
        ("hang", 124, "--hang-timeout 2 train.py hang"),
    ):
        job = lab.spawn("bash", "-c", f"launch --name {name} --hosts 'node[1-2]:2' {words} >{name}.log 2>&1")
        job.ends(status)


def run_under_slurm(lab):
    lab.env["XDG_STATE_HOME"] = str(lab / "slurm-state")
    lab.script(SAVES.replace("wait_for", "os.environ.get('SLURM_RESTART_COUNT') or wait_for"), "saves.py")
    lab.script("print('up'); assert os.environ['SLURM_ARRAY_TASK_ID'] != '1', 'bad seed'", "sweep.py")

    def submit(name, *words):
        return lab.spawn("launch", "sbatch", "--name", name, *words)

    job = submit("requeued", "--nnodes", 2, "--requeue", "--wait", "saves.py").sees("] up", 2)  # job 1
    lab.sh("head", "scancel --batch --signal=USR1 1")
    release_when_requeued(lab, job)
    job.ends()
    submit("batch", "--nnodes", 2, "--wait", "train.py").ends()  # job 2
    submit("queued", "--hold", "train.py").ends()  # job 3
    submit("sweep", "--array", "0-2", "sweep.py").ends()  # job 4
    wait_until(lambda: lab.sh("head", "squeue --noheader --format=%F").split() == ["3"], "the array's end")


def preprocess_and_sync(lab):
    lab.env["XDG_STATE_HOME"] = str(lab / "other-state")
    lab.write("corpus.txt", "some text\n")
    lab.write("make_cache.py", MAKE_CACHE)
    lab.write("once.py", ONCE)
    lab.sh("head", "launch --prepare make_cache.py --prepare-dir cache --prepare-input corpus.txt train.py")
    lab.sh("head", "python once.py")
    for name in ("changed.txt", "removed.txt", "same.txt"):
        lab.write(f"project/{name}", "old\n")
    lab.sh("head", "cd project; launch --hosts node1:1 --sync --cwd ../synced --no-python true")


def main(commit):
    with Cluster(2, slurm=True) as lab:
        install(lab, commit)
        shutil.copy(HERE / "af99b28/train.py", lab.path)
        run_over_ssh(lab)
        run_under_slurm(lab)
        preprocess_and_sync(lab)
        for folder in ("state", "failed-state", "slurm-state", "logs", "cache", "once", "synced"):
            shutil.copytree(lab / folder, HERE / commit / folder, symlinks=True)
        for file in ("train.py", "make_cache.py", "once.py", "corpus.txt", "*.log", "slurm-4_1.out"):
            for path in lab.path.glob(file):
                shutil.copy(path, HERE / commit)


if __name__ == "__main__":
    main(sys.argv[1])
