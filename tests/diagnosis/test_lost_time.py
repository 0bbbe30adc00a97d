"""The findings of time that is lost to data, to checkpoints or to one rank: in real jobs, and rule by rule."""

import re

import lost_time
import pytest

from launcher.diagnosis.findings import hunger, saving
from launcher.diagnosis.findings.slowness import slow_ranks
from launcher.node.wire.progress import Hunger, Loading, Profile, Saves, Saving


@pytest.mark.torch
@pytest.mark.slow
@pytest.mark.parametrize("case", lost_time.EXPECTED)
def test_a_real_job(here, case):
    job = lost_time.run(here, case, ranks=2 if case == "spawned-workers" else 3)
    said = "".join(line for finding in job.report["findings"] for line in (finding["summary"], *finding["advice"]))
    if case.endswith("-workers"):
        assert "in the DataLoader's workers" in said
        assert "for the DataLoader at losing.py:" in said
        assert 50 < int(re.search(r"loses about (\d+)%", said)[1]) < 80  # a step of 0.8 s needs 0.2 s itself
    assert [each["measured"] for each in job.report["findings"]] == [case != "inline-checkpoints"] * bool(said)
    assert ("Set persistent_workers=True" in said) == (case == "short-epochs")
    assert ("slow at loading data" in said) == (case in ("slow-rank", "one-slow-worker"))
    assert case != "healthy" or re.search(r"other \d+%, mostly at losing.py:\d+ in train_and_save_model\)", job.err)


def host(waits, busy=None, free=8.0, first=0, **loading):
    fields = {"at": "t.py:9 in train", "framework": "", "is_measured": True, "cpu_share": 1.0, "workers": 0}
    if busy:
        fields |= {"workers": 2, "working": 2, "worker_at": "d.py:3 in decode"}
    ranks, how = list(range(first, first + len(waits))), Loading(**{**fields, **loading})
    return Hunger(ranks, waits, busy or [0] * len(waits), [max(waits)] * 4, 20, how, 16, free)


def found(*hosts, world=None):
    world = world or sum(len(each.ranks) for each in hosts)
    starving = hunger.starving({f"node{n}": each for n, each in enumerate(hosts)}, world)
    return starving and hunger.finding(starving, world)


def test_ranks_whose_workers_are_as_busy_are_as_short_of_data_as_the_one_that_waits():
    finding = found(host([0, 0], [0.98, 0.97]), host([0.8, 0.01], [1, 0.99], first=2))
    assert (finding.ranks, finding.at) == ([0, 1, 2, 3], "d.py:3 in decode")
    assert "about 78%" in finding.summary


@pytest.mark.parametrize(("workers_busy", "excess"), [(0.97, None), (0.85, None), (0.6, 0.4), (0.1, 0.8)])
def test_a_rank_is_slow_only_as_far_as_the_others_workers_could_go_faster(workers_busy, excess):
    usual, slow = (
        Profile([0], 600, [0.2] * 4, {"a": 0.2}, workers_busy=workers_busy),
        Profile([1], 600, [1] * 4, {"b": 1}),
    )
    assert [round(each.excess, 2) for each in slow_ranks([usual], [slow], 2)] == [excess] * bool(excess)


@pytest.mark.parametrize(
    ("hosts", "world"),
    [
        ([host([0.12, 0.15])], 2),
        ([host([0.8, 0, 0], [1, 0.2, 0.2])], 3),
        ([host([0.8, 0.8])], 6),
        ([host([0.01, 0.02], [0.95, 0.95])], 2),
        ([host([0.4, 0.4], is_measured=False)], 2),
    ],
    ids=["little", "one-rank", "one-host-of-three", "busy-workers-that-keep-up", "the-gpu-may-hide-it"],
)
def test_no_wait_for_data_is_found(hosts, world):
    assert found(*hosts, world=world) is None


def test_a_long_wait_that_the_gpu_may_hide_is_marked_unsure():
    finding = found(host([0.7, 0.7], is_measured=False))
    assert (finding.measured, "the GPU may hide a part" in finding.summary) == (False, True)


@pytest.mark.parametrize(
    ("figures", "advice"),
    [
        (host([0.5, 0.5]), "Set num_workers=2 for the DataLoader."),
        (host([0.75] * 2, [1] * 2, free=40), "Set num_workers=10 for"),
        (host([0.75] * 2, [1] * 2, free=6), "Set num_workers=5 for"),
        (host([0.75] * 2, [1] * 2, free=0.2), "More workers would not help"),
        (host([0.75] * 2, [1] * 2, free=0.1, cpu_share=0.3), "More workers would not help"),
        (
            host([0.75] * 2, [1] * 2, free=0.2, cpu_share=0.02),
            "Set num_workers=10 for the DataLoader. They mostly wait",
        ),
        (host([0.5, 0.5], framework="trainer"), "Set dataloader_num_workers=2 in TrainingArguments."),
        (host([0.5] * 2, [0.2] * 2, pass_seconds=2), "Set persistent_workers=True"),
        (host([0.5] * 2, [1] * 2, workers=4, working=1), "Give every worker a part of the data"),
        (host([0.5, 0.5], workers=None), "Make the batches ahead of the steps"),
    ],
)
def test_the_fix_fits_the_job(figures, advice):
    assert found(figures).advice[0].startswith(advice)


def saves(each, between, count=3, waits=False, rank=0, framework=""):
    return Saving(
        Saves(count, each * count, each * count * (not waits), between, 100, "t.py:5 in save"), [rank], framework
    )


def test_slow_checkpoints_name_the_rank_that_writes_and_an_interval():
    finding = saving.finding([saves(30, 130, waits=True, rank=1), saves(30, 130, framework="trainer")], 2, 30 / 130)
    assert (finding.ranks, "about 23%" in finding.summary) == ([0], True)
    assert finding.advice[0].startswith("Save every 1000 steps, with save_steps=1000 in TrainingArguments")


@pytest.mark.parametrize(
    ("figures", "training_seconds", "loss"),
    [(saves(30, 600), 1300, 0.05), (saves(0.2, 1), 3, 0), (saves(30, 100), 9000, 0.01)],
    ids=["just-after-one", "over-in-a-moment", "only-at-first"],
)
def test_what_checkpoints_cost(figures, training_seconds, loss):
    assert saving.loss_to(figures.saves, training_seconds) == pytest.approx(loss)
