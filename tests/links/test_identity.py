"""Which command lines are one job's."""

import shlex

import pytest

from launcher.config.job import build
from launcher.links.identity import difference, identity_of
from launcher.node.wire import handshake, records
from launcher.runtime.planning import make_plan


def identity(rank, host, line, **options):
    job = build("train.py", shlex.split(line), {"nnodes": 12, "node_rank": rank, "master_addr": "a", **options})
    found = identity_of(job, make_plan(job, {}))
    found.own_names = [host]
    return found


@pytest.mark.parametrize(
    ("first", "other", "is_one_job"),
    [
        ("--lr 0.1", "--lr 0.1", True),
        ("--node 0 --seed 0", "--node 11 --seed 0", True),
        ("--out run11/part-000.bin", "--out run11/part-011.bin", True),
        ("--log gpu1.txt --master gpu1", "--log gpu12.txt --master gpu1", True),
        ("--shard gpu0", "--shard gpu11", True),
        ("--hub_token first-secret", "--hub_token second-secret", True),
        ("--lr 0.0", "--lr 0.11", False),
        ("--seed 1", "--seed 12", False),
        ("--seed 0", "--seed 2", False),
        ("--model small", "--model large", False),
        ("--fp16", "", False),
        ("x " * 5000 + "a", "x " * 5000 + "b", False),
    ],
    ids=range(12),
)
def test_arguments_may_differ_only_by_the_nodes_own_number_or_name(first, other, is_one_job):
    assert (difference(identity(0, "gpu1", first), identity(11, "gpu12", other)) == "") == is_one_job


def test_two_folders_with_settings_of_their_own_are_two_jobs(tmp_path):
    def node(rank, settings, **options):
        (tmp_path / "c.yaml").write_text(settings)
        return identity(rank, f"gpu{rank}", "--config=c.yaml", cwd=str(tmp_path), **options)

    assert difference(node(0, "lr: 1"), node(1, "lr: 1")) == ""
    assert "their copies of c.yaml differ" in difference(node(0, "lr: 1"), node(1, "lr: 2"))
    assert difference(node(0, "lr: 1", name="one"), node(1, "lr: 2", name="one")) == ""


def test_a_difference_is_shown_with_its_option():
    assert "--lr 5 where the other has --lr 6" in difference(identity(0, "a", "--lr 5"), identity(1, "b", "--lr 6"))


def test_different_names_are_different_jobs():
    assert "--name" in difference(identity(0, "a", "", name="small"), identity(1, "b", "", name="large"))


def test_a_long_command_line_fits_the_handshake_and_shows_no_secret():
    line = "--hub_token hunter2hunter2 " + " ".join(f"'--é{number}=\"{'é' * 400}\"'" for number in range(300))
    text = records.dumps(handshake.Join(records.dumps(identity(0, "a", line)), "0" * 64))
    assert len(text) < handshake.LIMIT
    assert "hunter2" not in text
