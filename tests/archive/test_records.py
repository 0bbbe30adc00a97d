"""What is recorded of a run, and the bounds on that."""

import gzip
import subprocess

import pytest

from launcher.archive import record, store
from launcher.config.job import build
from launcher.errors import LaunchError


@pytest.fixture
def state(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    return tmp_path / "launch/runs"


def test_the_record_is_private_and_names_the_commit(here):
    def git(*words):
        return subprocess.check_output(
            ["git", "-c", "user.name=t", "-c", "user.email=t@t.invalid", *words], cwd=here.path, text=True
        )

    here.script("")
    for words in (["init", "-q"], ["add", "train.py"], ["commit", "-qm", "first"]):
        git(*words)
    commit = git("rev-parse", "HEAD").strip()
    job = here.launch("--env", "KEY=hush1", "--setup", "export token='hush 2'; A=hush3 true", "train.py", "lr=3")
    assert (job.report["commit"], job.report["cwd"]) == (commit, str(here.path))
    assert job.report["command"].endswith(" --env KEY --setup 'export token=...; A=... true' train.py lr=3")
    folder = (here / job.report["log"]).parent
    assert {path.name: path.stat().st_mode & 0o777 for path in (folder, *folder.iterdir())} == {
        folder.name: 0o700, "record.json": 0o600, "output.log.gz": 0o600, "report.json": 0o600,
        "command.json": 0o600, "packages.json": 0o600, "code": 0o700, "series.json.gz": 0o600,
    }  # fmt: skip
    assert not any("hush" in path.read_text() for path in folder.glob("*.json"))
    assert b"hush" not in gzip.decompress((folder / "output.log.gz").read_bytes())
    here.script("pass")
    assert here.launch("train.py").report["commit"] == commit + "-dirty"


def test_the_librarys_command():
    options = {"env": {"KEY": "hush"}, "hosts": ["a:1", "b:2"], "nnodes": (1, 2), "quiet": True, "prepare": len}
    assert (
        build(print, [1], options).command
        == "launch --env KEY --hosts a:1,b:2 --nnodes 1:2 --quiet --prepare 'len()' 'print()'"
    )


@pytest.mark.slow
def test_a_hung_disk_under_the_record_holds_up_nothing(hosts):
    lab = hosts(1)
    lab.freezable("head").touch()
    lab.script("os.write(1, (b'x' * 999 + b'\\n') * 40_000); touch('done')")
    job = lab.start(
        "--hosts", "node1:1", "train.py", env={"XDG_STATE_HOME": str(lab / "nfs")}, stdout=subprocess.DEVNULL
    )
    job.sees("the rank finished")
    (lab / "frozen").unlink()
    assert job.ends().report["ok"]


def test_a_user_without_a_home_gets_no_folder_called_tilde(hosts):
    lab = hosts(1)
    lab.script("")
    nobody = "unshare --map-user 54321 env -u HOME -u XDG_STATE_HOME launch {}"  # who has no entry in /etc/passwd
    lab.sh("head", nobody.format("--name homeless train.py"))
    assert "homeless" in lab.sh("head", nobody.format("ps -a"))
    assert "no home folder" in lab.spawn("sh", "-c", nobody.format('--log-dir "~/logs" train.py')).ends(2).err
    assert not (lab / "~").exists()


@pytest.mark.parametrize("detach", [(), ("--detach",)])
def test_a_job_that_fills_the_disk_under_its_record_still_gets_its_verdict(hosts, detach):
    lab = hosts(1)
    lab.sh("head", "mkdir small; mount -t tmpfs -o size=1m none small")
    lab.env["XDG_STATE_HOME"] = str(lab / "small")
    lab.script("wait_for('go'); open('small/checkpoint', 'wb').write(bytes(2 << 20))")
    job = lab.start(*detach, "--name", "full", "train.py")
    lab.sh("head", "until ls small/launch/runs/*/report.reserve && launch logs | grep starting; do sleep 0.1; done")
    (lab / "go").touch()
    job.wait()
    assert "kind      disk-full" in lab.command("attach", "full", status=1).err
    assert "No space left" in lab.command("logs", "full").out


def test_a_damaged_record_is_passed_over_and_a_newer_one_is_named(state):
    store.write_private("damaged", "record.json", b"\0\0\0")
    store.write_private("newer", "record.json", b'{"version": 2}')
    assert record.read("damaged") is None
    with pytest.raises(LaunchError, match="format 2, which is newer"):
        record.read("newer")


def test_a_timestamp_is_iso_8601_in_utc():
    assert record.timestamp(1798617456.0625) == "2026-12-30T07:57:36.062+00:00"
