"""`launch report` as text and as JSON, for runs in each state. tests/pages/ has its page."""

import json
import re
import signal

import pytest
from harness import wait_until


def test_a_good_run_with_a_restart(here):
    here.script("data = b'x' * (100 << 20); print('up'); wait_for(f'go{ATTEMPT}'); assert ATTEMPT, 'bad batch'")
    job = here.start("--name", "nightly", "--max-restarts", 1, "train.py").sees("up")
    (here / "go0").touch()
    job.sees("up", 2)
    so_far = json.loads(here.command("report", "--json").out)
    assert (so_far["ok"], so_far["exit_code"], so_far["attempts"], len(so_far["history"])) == (None, None, 2, 1)
    wait_until(lambda: "memory" in here.command("report").out, "a reading of its memory", costly=True)
    assert "(nightly) is running" in here.command("report").out
    (here / "go1").touch()
    job.ends()
    text = here.command("report", "nightly").out
    assert re.match(r"run \S+ \(nightly\) succeeded\n", text)
    assert re.search(
        r"restarts +restart 1 after python-exception: rank 0 on \S+ raised AssertionError: bad batch", text
    )
    assert re.search(r"memory +at most 1\d\d(\.\d)? MiB of .* \(\d+%\), on ", text)
    assert json.loads(here.command("report", "--json").out) == job.report


def test_a_failed_run_ends_in_its_verdict(here):
    here.launch(here.script("{}['rate']"), status=1)
    assert re.match(r"run \S+ failed\n.*raised KeyError: 'rate'\n.*train.py:\d+", here.command("report").out, re.S)


@pytest.mark.thorough
def test_a_launcher_that_was_killed_leaves_its_last_figures(here):
    job = here.start(here.script("time.sleep(999)")).sees("starting")
    wait_until(lambda: list(here.path.rglob("series.json.gz")), "the series")
    job.signal(signal.SIGKILL)
    job.wait()
    text = here.command("report").out
    assert "did not finish\n" in text
    assert re.search(r"its launcher was killed.*last that it wrote.*time +[\d.]+ s: ", text, re.S)
    here.assert_clean(timeout=30)


def test_a_series_that_is_damaged_or_newer(here):
    import gzip

    here.launch(here.script(""))
    [series] = here.path.rglob("series.json.gz")
    series.write_bytes(series.read_bytes()[:30])
    assert "succeeded" in here.command("report").out
    series.write_bytes(gzip.compress(b'{"version": 99}'))
    assert "newer than this launch" in here.command("report", status=2).err


def test_the_page_replaces_no_other_file(here):
    here.launch("--name", "nightly", here.script("print('kept')"))
    slips = {"train.py": "is no page", ".": "is a folder", "nightly": "launch report nightly --html run.html"}
    for path, says in slips.items():
        assert says in here.command("report", "--html", path, status=2).err
    assert "kept" in (here / "train.py").read_text()
    assert "cannot write" in here.command("report", "--html", "train.py/run.html", status=2).err
