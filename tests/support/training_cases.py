"""The cases of training_jobs/plain.py, as read without torch, and the check of one's findings."""

import ast
from typing import NamedTuple

from harness import ROOT

PLAIN = ROOT / "tests/support/training_jobs/plain.py"


class Case(NamedTuple):
    expects: str
    says: str
    at: str  # the line that is marked as the case's, if one is


def _read():
    """Run the file's classes with nothing but their constants, which they inherit from each other."""
    text, classes = PLAIN.read_text(), {}
    for found in ast.parse(text).body:
        if isinstance(found, ast.ClassDef) and all(ast.unparse(base) in classes for base in found.bases):
            constants = [each for each in found.body if isinstance(each, ast.Assign) and "says" in ast.unparse(each)]
            found.body = constants + [each for each in found.body if ast.unparse(each).startswith("expects")] or [
                ast.Pass()
            ]
            exec(ast.unparse(found), classes)
    lines = {line.rpartition("the line of ")[2]: f"plain.py:{n} " for n, line in enumerate(text.splitlines(), 1)}
    jobs = {name: each for name, each in classes.items() if isinstance(each, type) and name != "Job"}
    return {name: Case(each.expects, each.says, lines.get(name, "plain.py:")) for name, each in jobs.items()}


CASES = _read()


def start(place, name, *options, device="cpu"):
    """Start a case on two ranks. With --verbose, launch says if a probe has failed."""
    return place.start("--nproc-per-node", 2, "--verbose", *options, PLAIN, name, device)


def check_findings(job, name):
    case, findings = CASES[name], job.report["findings"]
    said = "\n".join(line for line in job.err.splitlines() if "trace:" not in line or "a probe failed" in line)
    assert [each["kind"] for each in findings] == [case.expects] * bool(case.expects), said
    assert "a probe failed" not in said, said
    for finding in findings:
        assert case.says in finding["summary"], said
        assert finding["at"].startswith(case.at), said
        assert finding["advice"]
        assert said.count(finding["summary"]) == 2, said  # as it is found, and in the closing lines
