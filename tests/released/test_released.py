"""What a release offered still works, and what it stored still opens. Each folder here was written by that commit."""

import json
import shutil
import signal
import sys
from pathlib import Path

import pytest

from launcher.results import from_report, to_report

HERE = Path(__file__).parent
RUNS = ("succeeded", "restarted", "hang", "unreachable")


@pytest.fixture(params=["af99b28"])
def release(request, here):
    shutil.copytree(HERE / request.param, here.path, dirs_exist_ok=True)
    return here


def explained(place, *words, **options):
    return json.loads(place.command("explain", "--json", *words, **options).out)


def stored_verdict(place, run):
    return json.loads((place / f"{run}.json").read_text())["verdict"]


@pytest.mark.parametrize("commit", ["af99b28", "82e3b72"])
def test_names_signatures_and_flags(here, commit):
    today = here.spawn(sys.executable, HERE / "surface.py").ends().out.splitlines()
    assert [fact for fact in (HERE / commit / "surface.txt").read_text().splitlines() if fact not in today] == []


def test_the_installed_commands_entry_point(here):
    assert here.python("from launcher.cli.main import main; sys.argv[1:] = ['--version']; main()").out[:7] == "launch "


@pytest.mark.parametrize(
    ("options", "script", "status"),
    [
        ("", "", 0),
        ("", "sys.exit(3)", 3),
        ("", "os.kill(os.getpid(), signal.SIGBUS)", 135),
        ("--prepare false", "", 1),
        ("--nproc-per-node 0", "", 2),
        ("--hang-timeout 0.5", "wait_for('never')", 124),
        ("--prepare train.py --prepare-timeout 0.5", "wait_for('never')", 124),
        ("--min-shm 99999T", "", 125),
        ("--prepare train.py --prepare-dir /dev/null/x", "", 125),
    ],
)
def test_exit_statuses(here, options, script, status):
    assert here.spawn("launch", *options.split(), here.script(script)).wait() == status


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGHUP, 129)])
def test_exit_statuses_of_a_stop(here, number, status):
    job = here.start(here.script("print('up'); wait_for('never')")).sees("] up")
    job.signal(number)
    assert job.wait() == status


@pytest.mark.parametrize("run", RUNS)
def test_reports_open_whole(release, run):
    stored = json.loads((release / f"{run}.json").read_text())
    assert stored.items() <= json.loads(json.dumps(to_report(from_report(stored)))).items()
    assert explained(release, f"{run}.json") == stored["verdict"]


def test_the_last_run_in_a_state_folder(release):
    [report] = (path for path in release.path.glob("state/launch/runs/*/report.json") if "hang" in path.read_text())
    report.touch()
    assert explained(release, env={"XDG_STATE_HOME": str(release / "state")}) == stored_verdict(release, "hang")


@pytest.mark.parametrize("run", RUNS)
def test_logs_give_the_verdict_of_their_run(release, run):
    def essence(verdict):
        return verdict and [verdict[name] for name in ("kind", "summary", "stage", "hosts", "ranks", "at", "advice")]

    assert essence(explained(release, f"{run}.log")) == essence(stored_verdict(release, run))


def test_a_log_folder(release):
    last = explained(release, "logs")
    assert (last["kind"], last["rank"], last["signal"]) == ("native-crash", 3, "SIGSEGV")
    first = explained(release, next(release.path.glob("logs/*/attempt-0")))
    assert (first["kind"], first["rank"], first["at"]) == ("python-exception", 3, "train.py:12 in load")


def test_finished_preprocessing_is_not_redone(release):
    words = ("--prepare", "make_cache.py", "--prepare-dir", "cache", "--prepare-input", "corpus.txt", "train.py")
    assert "preparing" not in release.launch(*words).out
    assert release.spawn(sys.executable, "once.py").ends().out == ""
    shutil.rmtree(release / "cache")
    assert "preparing" in release.launch(*words).out
    assert release.spawn(sys.executable, "once.py").ends().out == "building\n" * 2
