"""`launch explain` on the dumps of torch's flight recorder. tests/gpu/ has it read those that torch has written."""

import gzip
import json
import os
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from recorder_dumps import WORLD, Job

from launcher.diagnosis.dumps import dump, explain, ranks, selection

RANKS, STOPS = st.integers(0, WORLD - 1), st.integers(25, 50)
AHEAD = st.lists(st.integers(0, 25), min_size=WORLD, max_size=WORLD)
STYLES = st.fixed_dictionaries({"only_open": st.booleans(), "batches": st.booleans()})


def culprits(job, style, without=()):
    dumps = [dump.summed_up(job.dump(rank, **style), f"t{rank}", 0) for rank in range(WORLD) if rank not in without]
    verdict = explain.verdict_of(selection.of_the_last_job(ranks.with_ranks(dumps)), [])
    assert verdict.kind == "collective-timeout"
    return verdict.ranks


@settings(max_examples=60)
@given(RANKS, STOPS, AHEAD, st.booleans(), STYLES)
def test_an_absent_rank_is_found_across_groups(rank, stop, ahead, sends_wait, style):
    assert culprits(Job({rank: stop}, ahead, sends_wait=sends_wait), style) == [rank]


@settings(max_examples=40)
@given(st.dictionaries(RANKS, STOPS, min_size=2, max_size=3), AHEAD, STYLES)
@pytest.mark.thorough
def test_of_several_absent_ranks_all_are_named_that_wait_for_nobody(stops, ahead, style):
    job = Job(stops, ahead)
    named = culprits(job, style)
    assert set() < set(named) <= {rank for rank in stops if job.is_idle(rank)}
    assert set(culprits(Job(stops, [25] * WORLD), style)) == {rank for rank in stops if job.is_idle(rank)}


@settings(max_examples=40)
@given(RANKS, STOPS, AHEAD, st.booleans(), STYLES)
def test_no_other_rank_is_blamed_for_a_stuck_gpu(rank, stop, ahead, sends_wait, style):
    assert culprits(Job({rank: stop}, ahead, on_the_gpu=True, sends_wait=sends_wait), style) in ([], [rank])


@settings(max_examples=40)
@given(RANKS, RANKS, STOPS, AHEAD, STYLES)
def test_a_missing_dump_is_blamed_only_if_nothing_else_explains_the_wait(rank, missing, stop, ahead, style):
    assert culprits(Job({rank: stop}, ahead), style, without=[missing]) == [rank]


def test_a_gpu_that_never_completes_what_its_peers_did():
    job = Job({7: 40}, [5] * WORLD)
    job.done[7] -= set(range(34, 40))
    assert culprits(job, {"only_open": True}) == culprits(job, {}) == [7]


ABSENT = Job({5: 30}, [9] * WORLD)


def explained(here, *paths):
    return json.loads(here.command("explain", "--json", *paths).out)


@pytest.mark.parametrize("name", ["trace_{}", "rank{}.pkl", "fr-{}.json", "dump_{:05}", "job1234{}", "trace_{}.node7"])
def test_the_names_of_dumps(here, name):
    ABSENT.write(here / "dumps", name=name)
    (here / "dumps/model.pkl").write_bytes(pickle.dumps({"weights": [1]}))
    text = here.command("explain", "dumps").out
    assert text.startswith("launch: rank 5 never arrived: a collective timed out\n")
    assert "rank 5 had not begun collective" in text


def test_hosts_folders_with_an_earlier_jobs_dumps_among_them(here):
    Job({2: 44}, [0] * WORLD).write(here / "dumps/old", began=1.6e9)
    Job({2: 44}, [0] * WORLD).write(here / "dumps/b", ranks=[5], began=1.6e9)
    os.utime(here / "dumps/b/nccl_trace_rank_5", (1.6e9, 1.6e9))
    ABSENT.write(here / "dumps/a", ranks=range(4))
    ABSENT.write(here / "dumps/b", ranks=[4, *range(6, WORLD)])
    verdict = explained(here, "dumps")
    assert (verdict["ranks"], verdict["summary"][:19]) == ([5], "the likely cause is")
    assert verdict["evidence"][-2:] == [
        "13 of the 24 dumps seem to be from an earlier job, and were left out",
        "there is no dump of rank 5",
    ]


@pytest.mark.parametrize("stop", [25, 30, 48], ids=["behind", "as-far", "further"])
def test_a_dump_that_is_left_from_a_run_of_two_minutes_before(here, stop):
    ABSENT.write(here / "dumps")
    Job({6: stop}, [9] * WORLD).write(here / "dumps", ranks=[6], began=1.7e9 - 120)
    verdict = explained(here, "dumps")
    assert (verdict["ranks"], verdict["evidence"][-1]) == ([5], "there is no dump of rank 6")


def test_gzipped_dumps(here):
    for rank in range(WORLD):
        (here / f"trace_{rank}.gz").write_bytes(gzip.compress(pickle.dumps(ABSENT.dump(rank))))
    assert explained(here, ".")["ranks"] == [5]


def test_one_hosts_dumps_blame_nobody(here):
    ABSENT.write(here / "dumps", ranks=range(4))
    verdict = explained(here, "dumps")
    assert (verdict["ranks"], verdict["evidence"][-1]) == ([], "there is no dump of ranks 4-11")
    assert "bring them together" in verdict["advice"][0]


def test_dumps_in_which_no_rank_waits(here):
    Job({}, [0] * WORLD).write(here / "dumps")
    assert here.command("explain", "dumps").out == "launch: no failure found in those dumps, where no rank is waiting\n"


@pytest.mark.parametrize(
    ("log", "kind"),
    [
        ("[rank0]:[E ProcessGroupNCCL.cpp:6] [Rank 0] Watchdog caught collective operation timeout: W",
         "collective-timeout"),
        ('[rank5]: Traceback (most recent call last):\n[rank5]:   File "t.py", line 1, in <module>\n'
         "[rank5]: KeyError: 1", "python-exception"),
    ],
)  # fmt: skip
def test_a_log_beside_the_dumps_wins_if_it_has_a_ranks_own_error(here, log, kind):
    ABSENT.write(here / "out")
    here.write("out/train.log", log + "\n")
    verdict = explained(here, "out")
    assert (verdict["kind"], verdict["ranks"]) == (kind, [5])


class Planted:
    def __reduce__(self):
        return open, ("planted", "w")


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (pickle.dumps({"pg_config": Planted()}, 2), "holds code or objects"),
        (pickle.dumps(ABSENT.dump(0), 2)[:900], "is cut off or damaged"),
        (pickle.dumps({"pg_config": {"0": {"ranks": "[99999999]"}}}, 2), "is cut off or damaged"),
        (b"\x80\x02X\x09\x00\x00\x00pg_configr\xff\xff\xff\x7f.", "is cut off or damaged"),
    ],
    ids=["code", "cut-off", "absurd", "takes-all-memory"],
)
def test_a_bad_file_is_left_out_and_named(here, content, reason):
    ABSENT.write(here / "dumps")
    (here / "dumps/nccl_trace_rank_0").write_bytes(content)
    verdict = explained(here, "dumps")
    assert verdict["ranks"] == [5]
    assert any(f"dumps/nccl_trace_rank_0 was left out, since it {reason}" in line for line in verdict["evidence"])
    [line] = here.command("explain", "dumps/nccl_trace_rank_0", status=2).err.splitlines()
    assert reason in line
    assert not (here / "planted").exists()


def test_a_file_that_crashes_the_interpreter(here):
    (here / "trace_0").write_bytes(b"\x80\x02}X\x09\x00\x00\x00pg_config" + b"\x85" * 3_000_000 + b"Ns.")
    [line] = here.command("explain", "trace_0", status=2).err.splitlines()
    assert "trace_0" in line
