"""What the manual of the release 82e3b72 shows still works, apart from the breaks that CHANGELOG.md lists.

82e3b72/manual/ holds what was taken from that manual, so that a shallow checkout will do. examples.md has its examples.
names.json has the options of options.md and reference/runs.md, the kinds of kinds.md, the names of library.md, and the
report's fields from reference/verdicts.md.
"""

import dataclasses
import itertools
import json
import re
import signal
from pathlib import Path

import pytest
from manual import GUIDES, PAGES, run_examples, runnable_in

import launcher
from launcher import events, results
from launcher.diagnosis import kinds

MANUAL = Path(__file__).parent / "82e3b72/manual"
NAMES = json.loads((MANUAL / "names.json").read_text())
_SECTIONS = re.findall(r"^## (\S+)\n(.*?)(?=^## |\Z)", (MANUAL / "examples.md").read_text(), re.M | re.S)
OLD_EXAMPLES = {page: examples for page, text in _SECTIONS if (examples := runnable_in(text))}


def without_remarks(example):
    """Drop the comments of a shell example, but for those that tell the test what to do."""
    language, code = example
    return re.sub(r" +#(?! exits with | on node).*", "", code) if language == "sh" else code


@pytest.mark.torch
@pytest.mark.parametrize("page", OLD_EXAMPLES)
def test_each_example_is_in_todays_manual_or_still_works(hosts, page):
    """tests/test_manual.py runs those of today's manual, so only the others are run here."""
    current = {without_remarks(each) for name in GUIDES for each in runnable_in(PAGES[name].read_text())}
    if dropped := [each for each in OLD_EXAMPLES[page] if without_remarks(each) not in current]:
        run_examples(hosts, dropped)


def spellings(option):
    """Turn "--hosts, -H FILE" into the words of each way to give it, also with underscores."""
    flags = re.findall(r"(?:^|, )(-[\w-]+)", option)
    flags += [f"--{flag[2:].replace('-', '_')}" for flag in flags if "-" in flag[2:]]
    return [[flag] if option.split()[-1].startswith("-") else [flag, "1"] for flag in flags]


@pytest.mark.parametrize("command", NAMES["options"])
def test_commands_take_their_options(here, command):
    """A command reads all that stands before --help. Each line has one spelling of an option, as some refuse two."""
    lines = list(itertools.zip_longest(*map(spellings, NAMES["options"][command]), fillvalue=())) or [()]
    for line in lines:
        said = here.command(*command.split(), *itertools.chain(*line), "--help").out
        assert f"launch {command.split()[0]}" in said


def test_launchs_own_options(here):
    assert here.command("--version").out.startswith("launch ")
    assert "--install-completion" in here.command("--help").out


def test_each_long_option_is_a_keyword_of_the_library(here):
    flags = {flag for option in NAMES["options"]["run"] for flag in re.findall(r"--([\w-]+)", option)}
    keywords = {flag.replace("-", "_"): None for flag in flags - {"no-config", "no-tty"}} | {"dry_run": True}
    here.python(f"import launcher; assert launcher.run('train.py', check=False, **{keywords}).ok")


def test_every_kind_of_verdict_exists():
    assert set(NAMES["kinds"]) - kinds.ALL.keys() == set()


def test_the_librarys_names():
    assert [name for name in NAMES["library"]["launcher"] if not hasattr(launcher, name)] == []
    assert [name for name in NAMES["library"]["events"] if not issubclass(getattr(events, name), tuple)] == []
    assert issubclass(launcher.JobFailed, launcher.LaunchError)


def test_a_jobs_handle_events_result_and_report(here):
    here.python("""
        import launcher

        def train():
            print("up")
            raise ValueError("no data")

        heard = []
        with launcher.start(train, nproc_per_node=1, max_restarts=1, on_event=heard.append) as job:
            try:
                job.wait(timeout=None)
            except launcher.JobFailed as error:
                failure = error
        assert isinstance(failure.__cause__, ValueError)
        assert isinstance(failure.__cause__.__cause__, launcher.RemoteError)
        with open("seen.json", "w") as file:
            seen = dict(job=dir(job), result=dir(failure.result), verdict=dir(failure.verdict))
            json.dump(dict(seen, events=[type(each).__name__ for each in heard], report=failure.result.report), file)
    """)
    seen, fields = json.loads((here / "seen.json").read_text()), NAMES["report"]
    assert set(NAMES["library"]["job"]) <= set(seen["job"])
    assert set(NAMES["library"]["events"]) <= set(seen["events"])
    assert seen["events"][-1] == "Finished"
    assert {*fields["report"], "values", "report"} - {"version"} <= set(seen["result"])
    assert set(fields["verdict"]) <= set(seen["verdict"])

    report = json.loads(Path(seen["report"]).read_text())
    assert set(fields["report"]) <= report.keys()
    assert set(fields["verdict"]) <= report["verdict"].keys() & report["history"][0].keys()
    assert set(fields["progress"]) <= report["progress"].keys()
    assert set(fields["seconds"]) <= report["progress"]["seconds"].keys()
    assert set(fields["ranks"]) <= report["ranks"][0].keys()


@pytest.mark.parametrize(("name", "entry"), [("slow", results.SlowRank), ("host_changes", results.HostChange)])
def test_the_reports_fields_that_only_a_long_job_fills(name, entry):
    assert set(NAMES["report"][name]) <= {field.name for field in dataclasses.fields(entry)}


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
