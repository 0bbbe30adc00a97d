"""The folder of past runs."""

import os

import pytest
from harness import wait_until

from launcher.results import Result
from launcher.runs import store


@pytest.mark.parametrize("count", [3, store.KEEP + 3])
def test_old_reports_are_pruned(tmp_path, monkeypatch, count):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    for number in range(count):
        os.utime(store.store(f"run{number}", Result(f"run{number}")), (number, number))
    store.prune()
    assert set(os.listdir(tmp_path / "launch/runs")) == {f"run{number}" for number in range(count)[-store.KEEP :]}


def test_a_job_prunes_while_it_runs(here, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", here.env["XDG_STATE_HOME"])
    for number in range(store.KEEP + 2):
        os.utime(store.store(f"run{number}", Result(f"run{number}")), (number, number))
    job = here.start(here.script("wait_for('go')"))
    wait_until(lambda: not {"run0", "run1"} & set(store.run_ids()), "the oldest runs to go")
    (here / "go").touch()
    kept = [*(f"run{number}" for number in range(2, store.KEEP + 2)), job.ends().report["run_id"]]
    assert store.finished() == kept
