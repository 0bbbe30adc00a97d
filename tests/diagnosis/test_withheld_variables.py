"""Verdicts on a process that misses a variable which launch did not send to its host."""

import json
import re
import traceback

import pytest

from launcher.diagnosis import live
from launcher.node.rank import exceptions
from launcher.node.wire.evidence import Evidence, Report, Surroundings
from launcher.node.wire.records import load

WITHHELD = Surroundings(withheld=["_", "TERM", "TMPDIR_OF_HEAD", "HOST", "MY_API_KEY", "DB_PASSWORD"])


def after(code):
    """Return the cause for a rank in which this code raises."""
    try:
        exec(f"import os, sys\n{code}", {})
    except BaseException as error:
        chain = exceptions.describe(error, may_read_files=False)
        report = {"chain": chain, "exiting": isinstance(error, SystemExit), "traceback": traceback.format_exc()}
    evidence = Evidence(load(Report, report), shimmed=True, surroundings=WITHHELD)
    return live.cause_of(1, evidence, "node1")


def conclusion(cause):
    """Return whether a variable is blamed, and the names that the advice has after --env."""
    names = re.findall(r"--env (\w+)", cause.kind.fix)
    return cause.kind.name == "missing-variable", *names


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("os.environ['MY_' + 'API_KEY']", (True, "MY_API_KEY")),
        ("os.environ['TMPDIR_OF_HEAD']", (True, "TMPDIR_OF_HEAD")),
        ("try: os.environ['DB_PASSWORD']\nexcept KeyError as e: raise Exception('bad') from e", (True, "DB_PASSWORD")),
        ("try: os.environ['DB_PASSWORD']\nexcept KeyError: open('/').read()", (False, "DB_PASSWORD")),
        ("raise ValueError('''\"Environment variable 'DB_PASSWORD' not found\"''')", (True, "DB_PASSWORD")),
        ("raise Exception('pass api_key, or set the MY_API_KEY environment variable')", (True, "MY_API_KEY")),
        ("sys.exit('MY_API_KEY is not set')", (True, "MY_API_KEY")),
        ("raise ValueError('MY_API_KEY looks wrong')", (False, "MY_API_KEY")),
        ("raise ValueError('1 validation error\\ndb_password\\n  Field required')", (False, "DB_PASSWORD")),
        ("raise Exception('Unable to locate credentials')", (False, "MY_API_KEY", "DB_PASSWORD")),
        ("{}['HOST']", (False, "HOST")),
        ("os.environ['NEVER_SET']", (False,)),
        ("os.environ['MY_API_KEY_2']", (False,)),
        ("raise ValueError('HOST not found')", (False,)),
        ("raise ValueError('expected 401 rows')", (False,)),
    ],
)  # fmt: skip
def test_exceptions(code, expected):
    assert conclusion(after(code)) == expected


@pytest.mark.parametrize(
    ("stderr", "expected"),
    [
        ("run.sh: line 3: HOST: unbound variable", (True, "HOST")),
        ("run.sh: 3: DB_PASSWORD: parameter not set", (True, "DB_PASSWORD")),
        ("run.sh: line 3: DB_PASSWORD: give me that", (True, "DB_PASSWORD")),
        ("run.sh: line 3: HOST: command not found", (False,)),
        ("run.sh: line 3: OTHER: unbound variable", (False,)),
        ("TERM environment variable not set.", (False, "TERM")),
        ("MY_API_KEY is not set, so nothing is uploaded\nno such data set", (False, "MY_API_KEY")),
        (
            'Traceback (most recent call last):\n  File "t.py", line 1, in <module>\n'
            "  File \"<frozen os>\", line 679, in __getitem__\nKeyError: 'HOST'",
            (True, "HOST"),
        ),
    ],
)
def test_what_a_program_printed(stderr, expected):
    assert conclusion(live.cause_of(1, Evidence(stderr=stderr + "\n", surroundings=WITHHELD), "node1")) == expected


def test_a_rank_preprocessing_and_setup_on_a_real_host(hosts):
    lab = hosts(1)
    lab.env["DB_PASSWORD"] = "opensesame"
    lab.script("os.environ['_'.join(['DB', 'PASSWORD'])]")
    job = lab.launch("--hosts", "head:1,node1:1", "--max-restarts", 1, "train.py", status=1)
    assert [job.verdict[key] for key in ("kind", "host", "advice")] == [
        "missing-variable", "node1", ["Add --env DB_PASSWORD."],
    ]  # fmt: skip
    assert job.report["attempts"] == 1
    assert "opensesame" not in job.err + json.dumps(job.report)
    lab.write("prepare.sh", "set -u; echo $DB_PASSWORD")
    verdict = lab.launch("--hosts", "node1:1", "--prepare", "bash prepare.sh", "train.py", status=1).verdict
    assert (verdict["kind"], verdict["stage"]) == ("missing-variable", "prepare")
    setup = ("--hosts", "node1:1", "--setup", ": ${DB_PASSWORD:?}")
    assert "Add --env DB_PASSWORD" in lab.launch(*setup, "train.py", status=125).err
    lab.launch("--hosts", "node1:1", "--env", "DB_PASSWORD", "train.py")
