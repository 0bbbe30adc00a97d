"""What is recorded of a run, and the bounds on that."""

import os
import subprocess
import threading
import time

import pytest
from harness import wait_until

from launcher.config.job import build
from launcher.config.recording import record_of
from launcher.errors import LaunchError
from launcher.node.errands.run_files import read_log, run_path
from launcher.results import Result
from launcher.runs import record, recorder, store


@pytest.fixture
def state(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    return tmp_path / "launch/runs"


def recording(run_id="run"):
    made = recorder.Recorder(record_of(build("t.py", [], {}), run_id, [], 0))
    made.start()
    return made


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
        folder.name: 0o700, "record.json": 0o600, "output.log": 0o600, "report.json": 0o600,
    }  # fmt: skip
    assert not any("hush" in path.read_text() for path in folder.iterdir())
    here.script("pass")
    assert here.launch("train.py").report["commit"] == commit + "-dirty"


def test_the_librarys_command():
    options = {"env": {"KEY": "hush"}, "hosts": ["a:1", "b:2"], "nnodes": (1, 2), "quiet": True, "prepare": len}
    assert (
        build(print, [1], options).command
        == "launch --env KEY --hosts a:1,b:2 --nnodes 1:2 --quiet --prepare 'len()' 'print()'"
    )


def test_a_log_keeps_its_end_and_positions_stay_true(state, monkeypatch):
    monkeypatch.setattr(recorder, "LOG_SIZE", 1000)
    monkeypatch.setattr(recorder, "_WORTH_WAKING", 0)
    writer = recording()
    for number in range(10):
        line = b"%d" % number * 395 + b"\n"
        writer.add(b"[a] ", line)
        wait_until(lambda: read_log("run", 400 * number) == (400 * number, b"[a] " + line))  # noqa: B023
    writer.finish()
    writer.close()
    assert read_log("run", 0)[0] == 2400
    assert read_log("run", -3) == (3997, b"99\n")
    assert sum(path.stat().st_size for path in state.glob("run/output*")) < 2000


def test_a_slow_disk_costs_the_oldest_lines_and_the_gap_is_marked(state, monkeypatch):
    answers, make_folder = threading.Event(), store.make_folder
    monkeypatch.setattr(store, "make_folder", lambda run_id: answers.wait() and make_folder(run_id))
    writer = recording()
    for number in range(20):
        writer.add(b"", b"%d " % number + b"x" * (1 << 20) + b"\n")
    answers.set()
    writer.finish()
    writer.close()
    first, *lines = (state / "run/output.log").read_text().splitlines()
    assert first == "launch: 13 MiB of output are missing here: the log did not keep up"
    assert [line.split()[0] for line in lines] == [str(number) for number in range(13, 20)]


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


def test_pruning_spares_what_may_still_run(state, monkeypatch):
    monkeypatch.setattr(store, "KEEP", 3)
    monkeypatch.setattr(store, "LOGS_KEPT", 250)
    for name in ("forgotten", "running", "0", "1", "2", "3"):
        store.write_private(name, "record.json", b"{}")
        store.write_private(name, "output.log", b"x" * 100)
    os.utime(run_path("forgotten"), (0, time.time() - store.FORGOTTEN_AFTER - 1))
    for number in range(4):
        os.utime(store.store(str(number), Result(str(number))), (number, number))
    store.prune()
    assert {path.name for path in state.iterdir()} == {"running", "1", "2", "3"}
    assert {path.parent.name for path in state.glob("*/output.log")} == {"running", "2", "3"}


def test_a_damaged_record_is_passed_over_and_a_newer_one_is_named(state):
    store.write_private("damaged", "record.json", b"\0\0\0")
    store.write_private("newer", "record.json", b'{"version": 2}')
    assert record.read("damaged") is None
    with pytest.raises(LaunchError, match="format 2, which is newer"):
        record.read("newer")


def test_a_timestamp_is_iso_8601_in_utc():
    assert record.timestamp(1798617456.0625) == "2026-12-30T07:57:36.062+00:00"
