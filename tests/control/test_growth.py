"""--grow: among pretend agents, and on real hosts."""

import itertools
import random
import re
import signal
from collections import Counter

import pytest
from harness import EXAMPLES, wait_until
from samples import PREPARE_EXAMPLE
from world import ERRORS, World

from launcher.control.exchange import StopRequest
from launcher.node.wire import from_agent, to_agent

GROWING = {"hosts": "n[0-2]:2", "nnodes": "2:3", "grow": True}


def stir(world):
    """Hosts come and go, ranks fail now and then and never finish, and a host's preprocessing may fail."""
    chance, roll = world.chance, world.chance.random()
    waiting = [node for node, queue in world.queues.items() if queue]
    alive = [(node, rank) for node, ranks in world.running.items() for rank in ranks if rank not in world.raised]
    preparing = [node for node, rank in alive if rank == -1]
    if roll < 0.012 and world.running:
        node = chance.choice(list(world.running))
        world.down |= {node} if chance.random() < 0.7 else set()
        world.lose(node)
    elif roll < 0.03 and world.down:
        world.down.remove(chance.choice(sorted(world.down)))
    elif roll < 0.034 and alive and not preparing:
        node, rank = chance.choice(alive)
        world.fail(rank, chance.choice(ERRORS))
        world.end(node, rank, 1)
    elif roll < 0.2 and preparing:
        world.end(chance.choice(preparing), -1, int(bool(world.started) and chance.random() < 0.05))
    elif waiting and roll < 0.8:
        world.deliver(chance.choice(waiting))
    else:
        world.now += chance.expovariate(0.2)


@pytest.mark.parametrize("first_seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (100, 200, 300))])
def test_growth_keeps_the_invariants_in_any_order_of_events(first_seed):
    """Most are in `World`: one agent a host, no start beside old ranks or before the barrier, no stop in vain."""
    growths = 0
    for seed in range(first_seed, first_seed + 100):
        chance = random.Random(seed)
        options = {"nnodes": chance.choice(["1:4", "2:4", "1:3"]), "max_restarts": chance.choice([1, 4, 30])}
        prepare = chance.choice([{}, {"prepare": "p.py"}, {"prepare": "p.py", "prepare_dir": "d"}])
        world = World(chance, hosts="n[0-3]:2", grow=True, **options, **prepare)
        for turn in range(3000):
            world.step()
            if result := world.machine.result:
                break
            if turn == 600:
                world.machine.request_stop(StopRequest(signal.SIGTERM))
            stir(world)
        assert result, f"seed {seed} never ended"
        assert result.verdict.kind != "launcher-error", (seed, result.verdict.traceback)
        assert not any(ranks - {-1} for ranks in world.running.values()), f"seed {seed} left ranks running"
        assert len(result.history) <= options["max_restarts"], seed
        assert result.attempts <= 1 + len(result.history) + world.stops_for_growth, seed
        assert sorted(set(world.started)) == list(range(world.attempts)), seed
        left = Counter()
        for change in result.host_changes:
            assert change.change == "left" or left[change.host] < 3, f"seed {seed} took back a host that flaps"
            left[change.host] += change.change == "left" and change.attempt > 0
        growths += sum(before < after for before, after in itertools.pairwise(world.sizes))
    assert growths > 50


def shrunk(**options):
    world = World(None, **{**GROWING, "max_restarts": 1, **options})
    world.down.add(1)
    world.settle(until=1)
    return world


def test_a_lost_host_is_called_with_back_off_and_joins_at_its_place_for_no_restart():
    world = shrunk(max_restarts=0)
    world.settle(until=250)
    assert [time for node, time in world.calls if node == 1] == [0, 2, 6, 14, 30, 62, 122, 182, 242]
    assert world.sizes == [2]
    world.down.clear()
    assert world.settle(until=310) is None
    assert (world.sizes, world.running) == ([2, 3], {0: {0, 1}, 1: {2, 3}, 2: {4, 5}})


def test_training_goes_on_while_a_host_prepares_and_if_that_fails():
    world = World(None, **GROWING, prepare="p.py")
    world.down.add(1)
    world.settle()
    for node in (0, 2):
        world.end(node, -1, 0)
    world.settle(until=1)
    world.down.clear()
    world.settle(until=9999)
    assert world.running == {0: {0, 1}, 1: {-1}, 2: {2, 3}}
    world.end(1, -1, 3)
    assert world.settle(until=19999) is None
    assert (world.sizes, world.running[0], world.running.get(1, set())) == ([2], {0, 1}, set())
    assert sum("n1: it answers, but cannot join: preprocessing on n1 exited" in text for text in world.said) == 1


def test_a_host_that_flaps_is_left_out_for_a_day():
    world = World(None, **GROWING, max_restarts=9)
    for _ in range(3):
        world.settle(until=world.now + 600)
        world.lose(1)
    world.settle(until=86000)
    assert world.sizes == [3, 2, 3, 2, 3, 2]
    assert sum("left out for a day" in text for text in world.said) == 1
    world.settle(until=88000)
    assert world.sizes[6:] == [3]


def test_a_host_with_a_gpu_fault_comes_back_only_after_a_reboot():
    world = World(None, **GROWING, max_restarts=1)
    world.settle()
    world.fail(2, "RuntimeError: uncorrectable ECC error")
    world.end(1, 2, 1)
    world.settle(until=999)
    assert world.sizes == [3, 2]
    world.boots += 1
    world.settle(until=1999)
    assert world.sizes == [3, 2, 3]


@pytest.mark.parametrize(("caller", "called"), [(1, 0), (1, 2), (2, 1)])
def test_the_ranks_are_not_stopped_for_a_host_that_cannot_talk_to_another(caller, called):
    world = shrunk()
    obey = world.obey

    def behind_a_firewall(node, message):
        if isinstance(message, to_agent.Listen):
            world.queues[node].append(from_agent.Listening(node, ["10.0.0.1"], "n"))
        elif node == caller and isinstance(message, to_agent.ProbeAll):
            world.queues[node].append(from_agent.ProbedAll(["timed out" * (h.port == called) for h in message.hosts]))
        else:
            obey(node, message)

    world.obey, world.down = behind_a_firewall, set()
    world.settle(until=999)
    assert (world.sizes, world.stopped_at) == ([2], None)
    assert sum(f"n1: it answers, but cannot join: n{caller} cannot connect to n{called}" in s for s in world.said) == 1


def test_hosts_that_come_back_together_stop_the_ranks_once():
    world = World(None, hosts="n[0-3]:2", nnodes="2:4", grow=True, max_restarts=9)
    for node in (1, 3):
        world.settle(until=world.now + 100)
        world.down.add(node)
        world.lose(node)
    world.settle(until=world.now + 100)
    world.down.clear()
    world.settle(until=world.now + 200)
    assert world.sizes == [4, 3, 2, 4]


def test_a_host_that_is_lost_again_is_no_repeat_and_ranks_that_did_not_save_are_named():
    world = World(None, **GROWING, max_restarts=9, max_repeats=2)
    for _ in range(2):
        world.settle(until=world.now + 90)
        world.lose(1)
    assert (world.settle(until=world.now + 200), world.sizes) == (None, [3, 2, 3, 2, 3])
    assert "ranks 0-3 on n[0,2] died of SIGTERM, so the work since the last checkpoint may be lost" in world.said


def test_a_job_whose_first_rank_has_finished_is_not_stopped():
    world = shrunk()
    world.end(0, 0, 0)
    world.down.clear()
    world.settle(until=99)
    for node, rank in ((0, 1), (2, 2), (2, 3)):
        world.end(node, rank, 0)
    result = world.settle()
    assert (result.ok, result.attempts) == (True, 1)


@pytest.mark.parametrize(
    ("words", "error"), [("--grow", "--nnodes MIN:MAX"), ("--grow --nnodes 1:2 --detach", "Drop one of them")]
)
def test_where_it_cannot_work_it_is_refused(here, words, error):
    assert error in here.command(*words.split(), "--hosts", "a,b", "t.py", status=2).err


@pytest.mark.torch
@pytest.mark.slow
def test_the_example_resumes_on_two_hosts_and_then_on_three_again(hosts):
    lab = hosts(3)
    options = ("--hosts", "node[1-3]", "--nnodes", "2:3", "--grow", "--max-restarts", 1, "--node-timeout", 10)
    job = lab.start(*options, "--grace", 20, *PREPARE_EXAMPLE, EXAMPLES / "train.py", "--steps=999999").sees("step 40 ")
    lab.control("cut", "node2")
    wait_until(lambda: re.search(r"resumed after(?s:.*) loss", job.out), lambda: f"a step on two hosts: {job}", 200)
    lab.control("heal", "node2")
    wait_until(lambda: re.search(r"(resumed after(?s:.*)){2} loss", job.out), lambda: f"one on three: {job}", 200)
    job.signal(signal.SIGTERM)
    report = job.ends(143).report
    assert re.findall(r"starting (\d) ranks", job.err) == ["3", "2", "3"]
    before, _, after = job.out.rpartition("resumed after step ")
    last_saved, first_resumed = re.findall(r"step (\d+) loss", before)[-1], re.search(r"after step (\d+)", before)[1]
    assert 20 <= int(first_resumed) < int(last_saved) == int(after.split()[0])
    assert (report["attempts"], [verdict["kind"] for verdict in report["history"]]) == (3, ["host-lost"])
    changes = [(change["attempt"], change["host"], change["change"]) for change in report["host_changes"]]
    assert changes == [(1, "node2", "left"), (2, "node2", "joined")]
    assert "not shared" not in job.err
    assert not list(lab.path.glob(".launch-*"))
    lab.assert_clean()


UNTIL_FULL = """
    signal.signal(15, lambda *_: (print("saved"), sys.exit(0)))
    is_full = os.environ["WORLD_SIZE"] == "3"
    print("up in a world of", os.environ["WORLD_SIZE"])
    is_full or time.sleep(999)
"""


def test_a_late_host_is_synced_and_prepared_beside_the_ranks_and_is_said_not_to_share(hosts):
    lab = hosts(3)
    lab.script(UNTIL_FULL)
    lab.script(f"if os.uname()[1] == 'node3': print('preparing'); wait_for('{lab / 'go'}')", "prep.py")
    lab.write(".launchignore", ".*\n")
    lab.sh("head", f"ip route add unreachable {lab.address('node3')}")
    options = ("--nnodes", "2:3", "--grow", "--sync", "--cwd", "/tmp/code", "--prepare", "prep.py")
    job = lab.start("--hosts", "node[1-3]", *options, "train.py").sees("world of 2", 2)
    assert "warning: node2: the working folder is not shared with node1" in job.err
    lab.sh("head", f"ip route del unreachable {lab.address('node3')}")
    assert "saved" not in job.sees("preparing").out
    (lab / "go").touch()
    assert (job.ends().out.count("saved"), job.out.count("world of 3"), job.report["history"]) == (2, 3, [])
    assert "warning: node3: the working folder is not shared" in job.err
    lab.assert_clean()


def test_a_job_that_ends_leaves_nothing_on_a_host_that_was_on_its_way(hosts):
    lab = hosts(2)
    lab.script("if os.uname()[1] == 'node2': touch('preparing'); time.sleep(999)", "prep.py")
    lab.sh("head", f"ip route add unreachable {lab.address('node2')}")
    options = ("--nnodes", "1:2", "--grow", "--prepare", "prep.py")
    job = lab.start("--hosts", "node[1-2]", *options, lab.script("print('up'); wait_for('preparing')")).sees("] up")
    lab.sh("head", f"ip route del unreachable {lab.address('node2')}")
    assert job.ends().report["attempts"] == 1
    lab.assert_clean()


def test_late_nodes_join_as_under_torchruns_elastic_mode(hosts):
    lab = hosts(4)
    lab.script(UNTIL_FULL.replace('"3"', '"3" and ATTEMPT > 1'))
    words = "torchrun --nnodes 2:3 --rdzv-backend c10d --rdzv-endpoint node1 --rdzv-conf last_call_timeout=1"

    def node(host):
        return lab.start(*words.split(), "--max-restarts", 1, "--node-timeout", 4, "train.py", host=host)

    first, second = node("node1"), node("node2")
    second.sees("world of 2")
    third = node("node3").sees("world of 3")
    waiting = node("node4")
    third.signal(signal.SIGKILL)
    for job in (first, second, waiting):
        assert [rank["host"] for rank in job.ends().report["ranks"]] == ["node1", "node2", "node4"]
    assert (first.report["attempts"], len(first.report["history"])) == (4, 1)
    lab.assert_clean()
