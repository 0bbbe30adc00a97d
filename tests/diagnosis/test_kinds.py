"""The tables of kinds, and of Slurm's endings."""

import ast

import pytest
from harness import ROOT
from logs import verdict_of

from launcher.diagnosis import kinds, rules


def test_every_known_error_has_a_wording_and_a_fix():
    known = [rule.kind for rule in rules.RULES if rule.kind is not kinds.PYTHON_EXCEPTION]  # that only casts doubt
    assert [kind.name for kind in known if not (kind.wording and kind.fix)] == []


def test_a_name_is_spelled_out_only_in_its_row():
    names = {name for name in kinds.ALL if "-" in name}  # the others are plain words too
    files = {
        path.name
        for path in (ROOT / "launcher").rglob("*.py")
        for found in ast.walk(ast.parse(path.read_text()))
        if isinstance(found, ast.Constant) and found.value in names
    }
    assert files == {"kinds.py"}


def test_the_diagnosis_lists_no_kinds_outside_their_table():
    def is_a_kind(node):
        return isinstance(node, ast.Attribute) and isinstance(getattr(kinds, node.attr, None), kinds.Kind)

    lists = [
        f"{path.name}:{found.lineno}"
        for path in [*(ROOT / "launcher/diagnosis").rglob("*.py"), ROOT / "launcher/control/stages/attempt.py"]
        for found in ast.walk(ast.parse(path.read_text()))
        if isinstance(found, ast.Tuple | ast.List | ast.Set) and sum(map(is_a_kind, found.elts)) > 1
    ]
    assert lists == []


def test_an_unknown_kind_is_not_taken_for_a_schedulers_doing():
    assert not kinds.named("full-moon").may_be_the_schedulers_doing


def test_a_kind_of_a_later_release_is_kept():
    assert verdict_of("launch: the moon is full\n  kind      full-moon\n").kind == "full-moon"


@pytest.mark.parametrize(
    ("later", "kind"), [("", "requeued"), ("torch.OutOfMemoryError: CUDA out of memory", "cuda-oom")]
)
def test_a_requeue_explains_no_later_failure(later, kind):
    notice = "slurmstepd: error: *** JOB 7 ON node1 CANCELLED AT 2026-01-02T03:04:05 DUE TO JOB REQUEUE ***"
    assert verdict_of(f"{notice}\n{later}\n").kind == kind
