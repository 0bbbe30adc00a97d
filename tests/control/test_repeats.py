"""--max-repeats and --restart-window."""

import pytest
from world import World

from launcher.node.wire import from_agent
from launcher.node.wire.progress import RankProgress


def fail(world, error="ValueError: x", reach=None, after=1):
    """Let an attempt run for that long and fail. Return the job's result, if that ends it."""
    world.settle(until=world.now + after)
    world.fail(0, error)
    world.end(0, 0, 1)
    if reach:
        world.queues[0].append(from_agent.Reached([reach, RankProgress(1, reach.count + world.attempts, "step")]))
    return world.settle(until=world.now + 2)


def steps(count, doubt=0, resumed_at=None):
    return RankProgress(0, count, "step", doubt, resumed_at)


@pytest.mark.parametrize(
    ("reaches", "stops_after"),
    [
        ([None, None], 2),
        ([steps(57), steps(57)], 2),
        ([steps(57), steps(17, resumed_at=40)], 2),
        ([steps(57), steps(5, resumed_at=40)], 2),
        ([steps(57), None], 2),
        ([steps(500, doubt=80), steps(540, doubt=80)], 2),
        ([steps(57), steps(17), steps(17)], 3),  # as if resumed, which this optimizer does not tell
        ([steps(8, doubt=50), steps(8, doubt=50, resumed_at=10)], None),  # killed, and fast
        ([None, steps(1), steps(2), steps(3)], None),
        ([steps(1000), steps(300), steps(200)], None),
        ([steps(50), steps(50, resumed_at=40), steps(50, resumed_at=80)], None),
    ],
)
def test_only_a_failure_that_got_no_further_repeats(reaches, stops_after):
    world = World(None, hosts="n0:2", max_restarts=9, max_repeats=2)
    results = [fail(world, reach=each) for each in reaches]
    assert [each and each.attempts for each in results] == [None] * (len(reaches) - 1) + [stops_after]


def test_alike_is_the_same_error_whatever_its_numbers_and_without_progress_as_soon():
    world = World(None, hosts="n0:2", max_restarts=9, max_repeats=2)
    for error, after in (("ValueError: x", 1), ("KeyError: x", 1), ("KeyError: y 1", 1), ("KeyError: y 2", 600)):
        assert not fail(world, error, after=after)
    assert fail(world, "KeyError: y 33", after=620).attempts == 5


def test_without_a_limit_the_second_repeat_gets_one_hint():
    world = World(None, hosts="n0:2", max_restarts=4)
    hints = []
    for _ in range(5):
        result = fail(world)
        hints.append(sum("--max-repeats 2 would" in text for text in world.said))
    assert (hints, result.attempts) == ([0, 1, 1, 1, 1], 5)


def test_only_restarts_within_the_window_count():
    world = World(None, hosts="n0:2", max_restarts=2, restart_window="1d")
    for _ in range(10):
        assert not fail(world, after=3 * 86400)
    assert not fail(world, after=3600)
    result = fail(world, after=3600)
    assert result.attempts == 12
    assert result.verdict.evidence[-1] == "2 restarts within 24 h is all that --max-restarts allows"


def test_a_bug_that_repeats_stops_after_two_attempts(hosts):
    lab = hosts(2)
    lab.script("assert RANK != 2, f'bad batch at {time.time()}'\ntime.sleep(999)")
    job = lab.launch("--hosts", "node[1-2]:2", "--max-restarts", 9, "--max-repeats", 2, "train.py", status=1)
    assert (job.report["attempts"], job.verdict["kind"], job.verdict["rank"]) == (2, "python-exception", 2)
    assert "2 attempts in a row failed alike and got no further, before any progress showed, so --max-r" in job.err
    lab.assert_clean()


def test_progress_lines_tell_how_far_it_got(here):
    here.script("for step in range([1, 2, 3, 3][ATTEMPT]): print('step', step)\nsys.exit(3)")
    job = here.launch("--max-restarts", 9, "--max-repeats", 2, "--progress", "step", "train.py", status=3)
    assert (job.report["attempts"], "after 3 progress lines" in job.verdict["evidence"][-1]) == (4, True)


@pytest.mark.torch
def test_a_resumed_optimizer_tells_how_far_it_got(here):
    here.script("""
        import torch
        weight = torch.ones(1, requires_grad=True)
        optimizer, done = torch.optim.AdamW([weight]), 0
        if ATTEMPT:
            state, done = torch.load("saved")
            optimizer.load_state_dict(state)
        for step in range(done + 1, 99):
            assert step != [14, 24, 24][ATTEMPT]
            (weight * 2).sum().backward()
            optimizer.step()
            step % 10 or torch.save((optimizer.state_dict(), step), "saved")
    """)
    job = here.launch("--max-restarts", 9, "--max-repeats", 2, "--preload", "torch._dynamo", "train.py", status=1)
    assert (job.report["attempts"], "no further, after step 23," in job.verdict["evidence"][-1]) == (3, True)


RESUMES = """
    import logging, torch
    logging.basicConfig(filename="train.log", level="INFO")
    weight = torch.ones(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.1)
    done = torch.load("saved") if os.path.exists("saved") else 0
    for step in range(done + 1, 21):
        assert {healthy}, "bad batch"
        (weight * 2).sum().backward()
        optimizer.step()
        logging.info("step %d", step)
        step % 5 or torch.save(step, "saved")
"""


@pytest.mark.torch
def test_a_job_that_resumes_and_fails_after_as_many_steps_each_time_gets_to_its_end(here):
    here.script(RESUMES.format(healthy="step != done + 7"))
    job = here.launch("--max-restarts", 9, "--max-repeats", 2, "--preload", "torch._dynamo", "train.py")
    assert job.report["attempts"] == 4
    assert "got no further" not in job.err


@pytest.mark.torch
def test_a_bug_behind_a_checkpoint_is_a_repeat_even_if_the_optimizer_keeps_no_count(here):
    here.script(RESUMES.format(healthy="step != 8"))
    job = here.launch("--max-restarts", 9, "--max-repeats", 2, "--preload", "torch._dynamo", "train.py", status=1)
    assert job.report["attempts"] == 3
    assert "got no further, after 2 steps" in job.verdict["evidence"][-1]
