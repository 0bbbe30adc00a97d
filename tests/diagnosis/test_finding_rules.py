"""The corners of the findings' rules that real jobs reach only after long, or by chance."""

import math
import random
import struct
from types import SimpleNamespace

import pytest
from world import World

from launcher.archive.record import Trail
from launcher.control.stages.training_watch import TrainingWatch
from launcher.diagnosis.findings import batches, not_finite, resuming
from launcher.diagnosis.findings.replicas import ReplicaRule
from launcher.node.rank.probes.peeks import Piece
from launcher.node.watch.observed import Observed
from launcher.node.wire.observations import Batches, Mark, NotFinite, Observations, Pick, Traffic, Weights


def looks(rule, turns, role="wrapped", apart=1.0, shares_gradients=False, called="through"):
    """Give the rule two ranks' looks at weights that differ, and return what it finds at the last."""
    for turn in turns:
        for rank in (0, 1):
            pick = Pick("w", f"{turn}.{rank}", rank * apart, 10.0, f"{turn}.{rank * (not shares_gradients)}")
            look = Weights([rank], role=role, called=called, group_size=2, turn=turn, step=turn, picks=[pick])
            found = rule.hear_of_weights(look)
    return found


@pytest.mark.parametrize(("role", "called"), [("bare", ""), ("wrapped", "unsynced")])
@pytest.mark.parametrize("sort", ["nothing", "averages"])
def test_ranks_that_exchange_nothing_are_given_as_long_as_local_sgd_takes(role, called, sort):
    rule = ReplicaRule()
    rule.hear_of_traffic(Traffic([0, 1], sort="nothing", steps=400))
    assert looks(rule, range(2, 20), role, called=called) is None
    rule.hear_of_traffic(Traffic([0, 1], sort=sort, steps=600, is_settled=True))
    assert bool(looks(rule, [20], role, called=called)) == (sort == "nothing")


def test_weights_that_unlike_gpus_have_rounded_differently_are_the_same():
    assert looks(ReplicaRule(), range(2, 20), apart=1e-5, shares_gradients=True) is None
    assert looks(ReplicaRule(), range(2, 20), apart=1e-2, shares_gradients=True)


def test_hosts_that_shard_by_the_local_rank_repeat_each_other():
    entries = [
        Batches([n], group_size=6, source="own sampler", batches=f"{n % 2}", losses=f"{n % 2}") for n in range(6)
    ]
    finding = batches.between_ranks(entries)
    assert finding.summary.startswith("ranks 0,2,4 train on the same batches, and so ")
    assert finding.summary.endswith("6 ranks do the work of 2")
    assert "dist.get_rank()" in finding.advice[0]


@pytest.mark.parametrize(("good_until", "ranks"), [(40, [1]), (38, [0, 1])])
def test_a_rank_is_the_first_only_if_the_others_were_looked_at_in_that_step(good_until, ranks):
    other = NotFinite([0], step=40, loss_bad_at=41, loss_good_until=good_until)
    assert not_finite.finding([other, NotFinite([1], step=40, loss_bad_at=40, loss_good_until=39)], 2).ranks == ranks


def test_weights_that_have_come_far_from_both_marks_are_not_taken_for_a_fresh_start():
    chance = random.Random(0)

    def moved(values, by):
        return [[each + chance.gauss(0, by) for each in part] for part in values]

    def is_found(values, trail):
        return bool(resuming.finding(trail, Mark(turn=1, is_fresh=True, values=values), "restart", [0]))

    for _ in range(200):
        start = moved([[0] * 32] * 3, 1)
        checkpoint = moved(start, 5)
        trail = Trail(start, moved(checkpoint, 3), 1000)
        assert not is_found(checkpoint, trail)
        assert is_found(start, trail)


@pytest.mark.parametrize(("dtype", "letter"), [("float16", "e"), ("float32", "f"), ("float64", "d"), ("bfloat16", "f")])
def test_what_is_not_finite_in_each_type(dtype, letter):
    def defect(*numbers):
        cut = 2 * (dtype == "bfloat16")
        return Piece(dtype, b"".join(struct.pack(f"<{letter}", each)[cut:] for each in numbers)).defect()

    largest = {"e": 65504, "f": 3.3e38, "d": 1.7e308}[letter]
    assert [defect(1, largest, -largest), defect(1, -math.inf), defect(math.inf, math.nan)] == ["", "infinite", "NaN"]


def test_what_ranks_have_told_in_turn_is_judged_in_that_order_however_it_was_folded():
    observed, world = Observed(), World(random.Random(0))
    nan, recovery = {"step": 5}, {"step": 9, "what": "recovery"}
    for rank in (0, 1):
        observed.add(rank, Observations(not_finite=[NotFinite(**nan, loss_bad_at=5 + rank), NotFinite(**recovery)]))
    watch = TrainingWatch(world.machine.exchange, 2, None, world.machine.findings)
    watch.hear(SimpleNamespace(ranks=range(2)), observed.take())
    watch.conclude(has_finished=True)
    assert world.machine.findings.all == []


def test_a_host_sends_what_its_ranks_agree_on_once():
    observed = Observed()
    for rank in range(8):
        observed.add(rank, Observations([Weights(turn=4, picks=[Pick("w", "a" if rank else "b", 0, 1, "")])]))
    assert [each.ranks for each in observed.take().weights] == [[0], [1, 2, 3, 4, 5, 6, 7]]
    assert observed.take() is None
