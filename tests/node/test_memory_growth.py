"""Which courses of a rank's memory count as growth."""

import math
import random
from types import SimpleNamespace

import pytest

from launcher.node.watch import memory
from launcher.node.watch.memory import Reading, growth_in
from launcher.node.wire.progress import Sample

MIB, GIB = 1 << 20, 1 << 30


def first_alarm(size_at, limit=8 * GIB, seconds=400, **options):
    """Follow rank 1, whose memory in MiB is a function of time, beside a rank 0 that only jitters."""
    readings, chance = [], random.Random(0)
    for at in range(seconds):
        used = {(0, False): GIB + chance.randrange(30 * MIB), (1, False): int(size_at(at) * MIB), (1, True): 0}
        readings.append(Reading(at, 10 * at, used, limit - sum(used.values()), limit))
        if (growth := growth_in(readings, **options)) and growth.is_pressing:
            return at, growth
    return None, None


@pytest.mark.parametrize(
    "size_at",
    [
        lambda at: 500 + 2000 * (1 - math.exp(-at / 8)),
        lambda at: 500 + 300 * math.log1p(at),
        lambda at: 500 + min(100 * at, 1000),
        lambda at: 500 + 3000 * (at > 50),
        lambda at: 500 + 150 * (at % 10),
        lambda at: 2500 if at < 5 else 500 + 10 * (at % 100),
        lambda at: 500 + 0.1 * at,
    ],
    ids=[
        "warm-up",
        "an-allocator",
        "a-cache",
        "one-jump",
        "a-sawtooth",
        "a-buffer-that-was-full",
        "too-slow-to-matter",
    ],
)
def test_this_is_no_leak(size_at):
    assert first_alarm(size_at) == (None, None)


@pytest.mark.parametrize(
    ("size_at", "by"),
    [
        (lambda at: 500 + 20 * at, 21),
        (lambda at: 500 + 400 * at, 6),
        (lambda at: 500 + 20 * max(at - 200, 0), 230),
        (lambda at: 500 + 2000 * min(at / 3, 1) + 20 * at, 55),
        (lambda at: 500 + 300 * (at // 15), 70),
        (lambda at: 500 + 20 * at + 400 * (at % 3), 30),
    ],
    ids=["steady", "quick", "late", "after-warm-up", "in-each-epoch", "under-a-sawtooth"],
)
def test_this_is_one(size_at, by):
    at, growth = first_alarm(size_at)
    assert at <= by
    assert (growth.ranks, growth.in_workers) == ([1], False)


def test_memory_that_is_freed_after_each_epoch_is_no_leak_in_the_second_either():
    assert first_alarm(lambda at: 500 + 100 * (at % 40), since=40) == (None, None)


def test_a_warning_is_withdrawn_once_the_growth_has_levelled_off(monkeypatch):
    sent, now = [], [0]
    loop = SimpleNamespace(now=0, background=lambda work, done: done(work()))
    monkeypatch.setattr(memory, "_used_by", lambda _: {(0, False): now[0]})
    monkeypatch.setattr(memory.cgroups, "memory_room", lambda: (2 * GIB - now[0], 2 * GIB))
    watch = memory.MemoryWatch(SimpleNamespace(loop=loop, send=sent.append), lambda: {0: 1})
    for loop.now in range(1, 20):
        now[0] = 100 * MIB * min(loop.now, 9)
        watch.tick(Sample(True, 10 * loop.now, 0, loop.now, 0, {}, True, False, ""))
    watch.finish()
    assert [each.growth and each.growth.is_pressing for each in sent] == [True, None]


def test_the_rate_is_right_and_a_cache_that_fits_its_first_epoch_is_let_be():
    _, growth = first_alarm(lambda at: 500 + 20 * at, first_epoch_left=3000)
    assert growth.rate == pytest.approx(20 * MIB, rel=0.05)
    assert first_alarm(lambda at: 500 + 20 * at, seconds=100, first_epoch_left=100) == (None, None)
