"""The agent and the shim on the oldest Python that a node may have, and on the newest."""

import os
import shutil
import subprocess
import sys

import pytest
from harness import BIN, LAUNCH, ROOT
from preprocessing import Project

SHOW_PYTHONS = """
    print(json.dumps([sys.version_info[:2], os.readlink(f"/proc/{os.getppid()}/exe") == os.readlink("/proc/self/exe")]))
"""


@pytest.fixture(scope="module", params=[[3, 8], [3, 14]], ids=["3.8", "3.14"])
def version(request):
    return request.param


@pytest.fixture(scope="module")
def python(version):
    name = "{}.{}".format(*version)
    found = subprocess.run([ROOT / "scripts/find-python", name], capture_output=True, text=True).stdout.strip()
    return found or pytest.skip(f"there is no Python {name}: `scripts/find-python --install {name}` gets one")


@pytest.fixture
def lab(hosts):
    """Hosts on which launch's own interpreter is missing, so that the agent takes that of --python."""
    lab = hosts(2)
    for host in ("node1", "node2"):
        lab.sh(host, f"mount -t tmpfs none {BIN}")
    return lab


def test_every_module_can_be_imported(here, python):
    shutil.copytree(ROOT / "launcher/node", here / "node")
    names = [".".join(path.relative_to(here.path).with_suffix("").parts) for path in here.path.glob("node/**/*.py")]
    assert here.spawn(python, "-S", "-c", f"import {', '.join(names)}; print('all')").ends().out == "all\n"


@pytest.mark.parametrize("preload", [(), ("--preload", "json,random")], ids=["fresh", "preloaded"])
def test_every_stage_and_a_restart(lab, python, version, preload):
    lab.script(SHOW_PYTHONS + "    assert ATTEMPT or RANK != 3, 'once'")
    prepare = ("--prepare", lab.script("touch('d/x')", "prep.py"), "--prepare-dir", "d", "--prepare-input", "train.py")
    options = ("--python", python, "--max-restarts", 1, "--setup", "true", "--bind", "node", *prepare, *preload)
    job = lab.launch("--hosts", "node[1-2]:2", *options, "train.py")
    assert job.said() == {rank: [version, True] for rank in range(4)}
    assert [verdict["summary"] for verdict in job.report["history"]] == ["rank 3 on node2 raised AssertionError: once"]
    assert "--preload is off" not in job.err
    lab.assert_clean()


@pytest.mark.parametrize(
    ("ending", "options", "status", "kind"),
    [("os.abort()", (), 134, "native-crash"), ("time.sleep(999)", ("--hang-timeout", 5), 124, "hang")],
)
def test_verdicts_have_their_line(lab, python, ending, options, status, kind):
    lab.write("train.py", f"import os, time\n{ending}")
    verdict = lab.launch("--hosts", "node1:1", "--python", python, *options, "train.py", status=status).verdict
    assert (verdict["kind"], verdict["at"]) == (kind, "train.py:2 in <module>")


@pytest.mark.parametrize("preload", [(), ("--preload", "multiprocessing.spawn")], ids=["fresh", "preloaded"])
def test_a_workers_sigbus_is_measured_however_it_is_started_by_default(here, python, preload):
    here.script("""
        import mmap, multiprocessing
        def read():
            with open("data", "w+b") as file:
                file.truncate(1 << 20)
                view = mmap.mmap(file.fileno(), 0)
                file.truncate(0)
            view[-1]
        if __name__ == "__main__":
            worker = multiprocessing.Process(target=read)
            worker.start(); worker.join()
            raise RuntimeError(f"DataLoader worker (pid {worker.pid}) is killed by signal: Bus error.")
    """)
    verdict = here.launch("--python", python, *preload, "train.py", status=1).verdict
    assert (verdict["kind"], "/data on" in " ".join(verdict["evidence"])) == ("sigbus-mapped-file", True)


def test_an_abort_in_a_native_thread_names_the_main_threads_line(here, python):
    here.write(
        "train.py",
        """
        import ctypes, time
        libc = ctypes.CDLL(None)
        libc.pthread_create(ctypes.byref(ctypes.c_ulong()), None, libc.abort, None); time.sleep(99)
    """,
    )
    assert here.launch("--python", python, "train.py", status=134).verdict["at"] == "train.py:3 in <module>"


@pytest.mark.parametrize("version", [[3, 8]], indirect=True)
def test_sync_and_detach_work_there_and_only_the_lead_needs_a_newer_one(lab, python):
    lab.script(SHOW_PYTHONS, "project/train.py")
    options = "--hosts", "node[1-2]", "--python", python, "--sync", "--cwd", "/tmp/code", "--detach"
    words = "env", "-C", "project", LAUNCH, *options, "train.py"
    (lab / "bin").mkdir()
    (lab / "bin/sh").symlink_to("/bin/sh")
    (lab.state / "bashrc").write_text(f"PATH={lab / 'bin'}")  # the hosts' logins see no other Python
    assert "takes Python 3.10 or later" in lab.spawn(*words).ends(125).err
    (lab / "bin/python3.19").symlink_to(os.path.realpath(sys.executable))
    lab.spawn(*words).ends()
    assert lab.command("attach").said() == {rank: [[3, 8], True] for rank in range(2)}
    lab.assert_clean()


def test_what_preprocessing_reads_is_seen(here, python):
    work = "import glob, pathlib; os.environ.get('VOCAB'); glob.glob('*.txt'); list(pathlib.Path().glob('*.csv'))"
    project = Project(here, "mk.py", "--python", python, work=work)
    assert project.redone()
    here.write("train.py", "")
    assert project.is_skipped(env={"UNRELATED": "1"})
    here.write("a.csv", "")
    assert project.is_redone_since("the variable VOCAB and the files in the working folder changed", env={"VOCAB": "1"})
