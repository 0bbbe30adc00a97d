"""The pure functions that judge the watcher's traces and profiles."""

import json
import random

import pytest

from launcher.diagnosis.collectives import behind, find_mismatch
from launcher.diagnosis.findings.slowness import slow_ranks
from launcher.diagnosis.outcome import Outcome
from launcher.node.rank import torch_adapter, traces
from launcher.node.watch.history import History
from launcher.node.wire.progress import Call, Group, Profile, Sample, Trace

STEP = ["all_reduce 900", "all_reduce 4"]


def ranks(*histories):
    """Each history lists a rank's calls in the default group. Its last is still open."""
    outcomes = [Outcome(rank, "a") for rank in range(len(histories))]
    for outcome, history in zip(outcomes, histories, strict=True):
        calls = [
            Call("0", number, call.split()[0], int(call.split()[1]), "Float", number < len(history), f"t.py:{number}")
            for number, call in enumerate(history, 1)
        ]
        outcome.trace = Trace([Group("0", "default_pg", [], len(history))], calls)
    return outcomes


@pytest.mark.parametrize("operation", ["all_to_all", "gather", "scatter", "sparse_all_reduce", "_broadcast_oop"])
def test_sizes_that_may_differ(operation):
    assert find_mismatch(ranks([f"{operation} 1"], [f"{operation} 2"], [f"{operation} 2"])) is None


def test_a_difference_that_all_got_past_is_no_cause():
    assert find_mismatch(ranks(["broadcast 1", *STEP * 2], ["broadcast 2", *STEP * 2])) is None


def test_of_two_ranks_the_one_that_breaks_its_pattern_is_likely_at_fault():
    found = find_mismatch(ranks([*STEP * 2, "all_reduce 7"], [*STEP * 2, STEP[0]]))
    assert ([each.rank for each in found.culprits], found.sure, found.at) == ([0], False, "t.py:5")


def test_of_two_ranks_without_a_history_neither_is_blamed():
    assert find_mismatch(ranks(["all_reduce 7"], ["all_reduce 8"])).culprits == []


def test_a_majority_that_breaks_its_pattern_is_not_believed():
    found = find_mismatch(ranks([*STEP * 2, STEP[0]], *[[*STEP * 2, "barrier 0"]] * 2))
    assert ([each.rank for each in found.culprits], found.sure) == ([1, 2], False)


def test_the_first_of_several_calls_that_are_out_of_step_counts():
    found = find_mismatch(ranks(STEP * 4, STEP * 4, [*STEP * 2, STEP[1], *STEP, STEP[0]]))
    assert ([each.rank for each in found.culprits], found.sure) == ([2], True)
    assert "in collective 5 of" in found.what


def test_a_rank_that_is_only_behind_is_no_mismatch():
    outcomes = ranks(STEP, STEP[:1], STEP)
    assert find_mismatch(outcomes) is None
    assert behind(outcomes) == ([outcomes[1]], "rank 1 has not begun collective 2 of the default group")


def entry(name, number, pg_id=0):
    fields = {"profiling_name": "x:barrier", "input_sizes": [], "retired": True}
    return {"process_group": (name, ""), "pg_id": pg_id, "collective_seq_id": number, **fields}


@pytest.mark.parametrize(
    ("counts", "gloo", "nccl", "reached"),
    [
        ({"0": 9, "1": 3}, [entry("0", 9)], [], {"0/0/gloo": 9}),
        ({"0": 9, "1": 0}, [entry("0", 9)], [], {"0/0/gloo": 9, "1/2/gloo": 0}),
        ({"0": 9}, [entry("0", 2)], [entry("0", 9)], {"0/0/gloo": 2, "0/0/nccl": 9}),
        ({"0": 1, "1": 0}, [entry("0", 9), entry("1", 4, 1), entry("0", 1, 2)], [], {"0/0/gloo": 1, "1/2/gloo": 0}),
    ],
    ids=["overwritten", "never-used", "two-backends", "made-again"],
)
def test_how_far_a_trace_says_that_a_rank_is(monkeypatch, counts, gloo, nccl, reached):
    monkeypatch.setattr(torch_adapter, "counts", lambda: counts)
    monkeypatch.setattr(torch_adapter, "recorded", lambda *_, **__: {"gloo": gloo, "nccl": nccl})
    trace = json.loads(traces.trace({"0": dict.fromkeys(range(4)), "1": {2: 0, 3: 1}}, ending=True))
    assert {group["name"]: group["reached"] for group in trace["groups"]} == reached


def profile(rank, *busy):
    return Profile([rank], 600, list(busy), {"t.py:1 in load": 0.5, "t.py:2 in augment": sum(busy) / 4 - 0.5})


def test_a_slow_rank_and_its_line():
    usual, slow = profile(0, 0.7, 0.7, 0.7, 0.7), profile(1, 0.9, 0.9, 0.9, 0.9)
    assert [each[:2] for each in slow_ranks([usual, slow], [usual, slow], 2)] == [([1], "t.py:2 in augment")]


@pytest.mark.parametrize(("waits", "may_be_hidden"), [(None, False), (0.01, False), (0.3, True)])
def test_a_rank_that_waits_for_its_gpu_may_delay_nobody(waits, may_be_hidden):
    usual, busy = profile(0, 0.1, 0.1, 0.1, 0.1), profile(1, 0.6, 0.6, 0.6, 0.6)
    busy.waits_for_its_gpu = waits
    assert [each.may_be_hidden for each in slow_ranks([usual], [busy], 2)] == [may_be_hidden]


def test_one_long_checkpoint_is_no_slowness():
    usual, saving = profile(1, 0.7, 0.05, 0.7, 0.7), profile(0, 0.7, 1, 0.7, 0.7)
    assert slow_ranks([usual], [saving], 2) == []


def sampled(rank, busy_at):
    """20 s of samples, with 20 glances in each."""
    history = History(rank)
    for tick in range(40):
        history.add(Sample(True, tick + 1, 0, tick / 2, 20, busy_at(tick), True, True, ""), tick / 2, 20)
    return history.profile(20, 14)


def test_short_checkpoints_do_not_tip_a_small_difference():
    usual = sampled(1, lambda tick: {"load": 0 if tick % 22 < 2 else 16})
    saving = sampled(0, lambda tick: {"save": 20} if tick % 22 < 2 else {"load": 17})
    assert slow_ranks([usual], [saving], 2) == []


def test_a_rank_whose_work_is_missing_from_one_quarter_is_no_yardstick():
    assert sampled(1, lambda tick: {"load": 16} if tick < 30 else {}) is None


def test_a_wait_for_data_in_every_few_steps_is_slowness():
    usual = sampled(1, lambda tick: {"load": 0 if tick % 5 < 1 else 16})
    starved = sampled(0, lambda tick: {"fetch": 20} if tick % 5 < 1 else {"load": 16})
    assert [each[:2] for each in slow_ranks([usual], [starved], 2)] == [([0], "fetch")]


def test_chance_names_nobody_among_64_ranks_in_two_hours():
    chance = random.Random(0)
    for window in range(1, 360):
        drawn = [profile(rank, *(chance.gauss(0.5, (0.25 / 150) ** 0.5) for _ in range(4))) for rank in range(64)]
        assert slow_ranks(drawn, drawn, 64 * window) == []


@pytest.mark.parametrize(("operation", "differs"), [("broadcast", False), ("all_reduce", True)])
def test_a_copy_may_be_viewed_as_another_type(operation, differs):
    outcomes = ranks([f"{operation} 8"], [f"{operation} 32"])
    outcomes[1].trace.calls[0].dtype = "Byte"
    assert bool(find_mismatch(outcomes)) == differs
