"""The deep check: its judgement among pretend agents, and its trials on real hosts."""

import copy
import itertools
import json
import math
import signal

import pytest
from harness import wait_until
from samples import IDLE
from world import World

from launcher.control import pairing
from launcher.node.wire import from_agent, to_agent
from launcher.node.wire.trials import Trial, Trials


class Fabric(World):
    """Hosts with two GPUs. `links` and `devices` hold what is unusual: a rate or an error, or one for each try."""

    def __init__(self, count, links=(), devices=(), unreachable=(), **options):
        super().__init__(None, hosts=f"n[0-{count - 1}]:2", deep_check=True, **options)
        self.links, self.devices, self.unreachable = dict(links), dict(devices), unreachable
        self.partner, self.rounds, self.results = {}, 0, {}

    def step(self):
        self.results = {}
        super().step()
        self.rounds += bool(self.results)

    def trial(self, unusual):
        value = unusual.pop(0) if isinstance(unusual, list) and unusual else unusual or 100e9
        if isinstance(value, str):
            return Trial(on_a_gpu=True, error=value, is_wrong="wrong" in value)
        return Trial(value, "IB", True)

    def error(self, node, probe):
        return "timed out" if {node, probe.port - 20000} in self.unreachable else ""

    def obey(self, node, message):
        match message:
            case to_agent.Listen():
                answer = from_agent.Listening(20000 + node, [f"10.0.{node}.1"], "n")
            case to_agent.ProbeAll():
                answer = from_agent.ProbedAll([self.error(node, each) for each in message.hosts])
            case to_agent.Try(meeting=None):
                answer = from_agent.Tried(Trials([self.trial(None), self.trial(self.devices.get(node))]))
            case to_agent.Try():
                pair = self.partner[message.meeting.port - 20000]
                unusual = next((self.links[key] for key in (pair, *pair) if key in self.links), None)
                if pair not in self.results:
                    self.results[pair] = self.trial(unusual if pair[0] != pair[1] or pair in self.links else None)
                answer = from_agent.Tried(Trials([self.results[pair]] * 2))
            case _:
                if isinstance(message, to_agent.Probe):
                    self.partner[message.port - 20000] = (message.port - 20000, node)
                super().obey(node, message)
                return
        self.queues[node].append(answer)

    def warnings(self):
        assert self.settle() is None
        return [text.partition(". ")[0] for text in self.said if not text.startswith("starting")]


@pytest.mark.parametrize("count", [*range(1, 20), 64, 100, 1025])
def test_the_rounds_are_a_full_mesh_or_logarithmic(count):
    rounds = pairing.rounds(range(count))
    pairs = [pair for each in rounds for pair in each]
    assert all(pairing.at_once(each) == each for each in rounds)
    assert len(pairs) == len(set(pairs))
    if count <= 8:
        assert set(pairs) == set(itertools.combinations(range(count), 2))
    else:
        assert len(rounds) <= math.ceil(math.log2(count)) + 1
        assert min(sum(host in pair for pair in pairs) for host in range(count)) >= 2


def test_what_is_slow_or_broken_only_once_is_not_named():
    world = Fabric(4, links={(0, 2): [1e9], (1, 3): ["reset by peer"]}, devices={1: [10e9]})
    assert world.warnings() == ["the deep check found nothing wrong with n[0-3]"]


@pytest.mark.parametrize("count", [3, 4, 40])
def test_what_is_slow_is_named_and_the_job_runs(count):
    assert Fabric(count, links={2: 10e9}, devices={0: 70e9}).warnings() == [
        "n0: the GPU of local rank 1 is slow: 70 GFLOP/s, against 100 GFLOP/s for most",
        "n2: its network is slow: at best 10 GB/s, against 100 GB/s for most",
    ]
    assert Fabric(count, links={(0, 1): 40e9, (2, 2): 9e9}).warnings() == [
        "n0: the link between n0 and n1 is slow: 40 GB/s, against 100 GB/s for most",
        "n2: its GPUs all-reduce slowly: 9 GB/s, against 100 GB/s for most",
    ]


@pytest.mark.parametrize(
    ("faults", "summary"),
    [
        (
            {"links": {(1, 2): "timed out"}},
            "n[1-2] cannot run the job: the link between n1 and n2 is broken: timed out",
        ),
        ({"links": {2: "timed out"}}, "n2 cannot run the job: its links to n[0-1,3] are broken: timed out"),
        ({"links": {(3, 3): "NVLink"}}, "n3 cannot run the job: its GPUs cannot all-reduce: NVLink"),
        ({"devices": {1: "ECC"}}, "n1 cannot run the job: the GPU of local rank 1 failed: ECC"),
        ({"links": {(0, 3): ["it came out wrong"]}}, "n[0,3] cannot run the job: the link between n0 and n3 is broken"),
    ],
)
def test_what_is_broken_is_named_and_gives_way_to_a_spare(faults, summary):
    result = Fabric(4, **copy.deepcopy(faults)).settle()
    assert (result.exit_code, result.verdict.summary[: len(summary)]) == (125, summary)
    world = Fabric(5, nnodes=4, **copy.deepcopy(faults))
    assert (world.settle(), world.attempts) == (None, 1)
    [change] = world.machine.assembly.changes
    assert (change.host, change.replaced_by) == (result.verdict.hosts[-1], "n4")


def test_a_wrong_result_is_not_hidden_by_the_error_that_it_causes_in_a_peer():
    class SecondHostFindsIt(Fabric):
        def obey(self, node, message):
            super().obey(node, message)
            if node == 1 and isinstance(message, to_agent.Try) and self.results.get((0, 1), Trial()).error:
                self.queues[node][-1] = from_agent.Tried(Trials([self.trial("it came out wrong")] * 2))

    result = SecondHostFindsIt(2, links={(0, 1): ["reset by peer"]}).settle()
    assert result.verdict.summary.endswith("is broken: it came out wrong")


def test_one_pair_of_many_hosts_that_cannot_talk_is_found_in_few_rounds():
    world = Fabric(100, unreachable=[{13, 86}])
    assert world.settle().verdict.summary.startswith("n[13,86] cannot run the job: the link between n13 and n86 is")
    assert world.rounds == 1 + 8  # within the hosts, and between them


@pytest.mark.parametrize(
    ("error", "checks_again"), [("ValueError: x", False), ("RuntimeError: ncclSystemError: System call failed", True)]
)
def test_it_runs_again_after_a_failure_that_points_at_the_network(error, checks_again):
    world = Fabric(2, max_restarts=1)
    for _ in range(2):
        world.settle(until=world.now + 10)
        world.links = {(0, 1): "timed out"} if world.attempts == 2 else {}
        world.fail(0, error)
        world.end(0, 0, 1)
    evidence = world.settle(until=world.now + 10).verdict.evidence
    assert sum("found nothing wrong" in text for text in world.said) == 1 + checks_again
    assert ("deep check: the link between n0 and n1 is broken: timed out" in evidence) == checks_again


def in_the_trials(lab, code):
    """Run this in each process of a trial."""
    hook = f"if 'trials' in sys.argv: os.register_at_fork(after_in_child=lambda: exec({code!r}, globals()))"
    lab.script(f"HOST = os.uname()[1]\n{hook}", "site/sitecustomize.py")
    lab.env["PYTHONPATH"] = str(lab / "site")


@pytest.mark.torch
def test_a_dropped_route_and_throttled_hosts_are_each_named(hosts):
    lab = hosts(4)
    lab.sh("node2", f"ip route add unreachable {lab.address('node3')}")
    lab.sh("node4", "tc qdisc add dev eth0 root tbf rate 20mbit burst 32k latency 400ms")
    throttle = "sys.modules['torch'].Tensor.__matmul__ = lambda a, b: (time.sleep(0.2), a.matmul(b))[1]"
    in_the_trials(lab, f"if HOST == 'node1': {throttle}")
    job = lab.command("check", "--deep", "--hosts", "node[1-4]", status=125)
    assert "launch: node[2-3] cannot run the job: the link between node2 and node3 is broken" in job.err
    assert "warning: node4: its network is slow" in job.err
    assert "warning: node1: its CPU is slow" in job.err
    rows = {row[0]: row for row in map(str.split, job.out.split("\n\n")[1].splitlines())}
    assert rows["node2"][-4:] == ["BROKEN", "to", "node3", "gloo"]
    assert (rows["node4"][6], 0 < float(rows["node4"][5]) < 3) == ("MB/s", True)
    lab.assert_clean()


@pytest.mark.torch
def test_a_wrong_product_and_a_crash_fail_and_tcp_beside_infiniband_is_a_warning(hosts):
    lab = hosts(4)
    port = "/sys/class/infiniband/mlx5_0/ports/1"
    lab.sh("node1", f"mount -t tmpfs none /sys/class; mkdir -p {port}; echo '4: ACTIVE' >{port}/state")
    in_the_trials(
        lab,
        "said = f'{HOST}:7:7 [0] NCCL {os.environ[\"NCCL_DEBUG\"]} Using network Socket'\n"
        "sys.modules['torch.distributed'].destroy_process_group = lambda: print(said)\n"
        "if HOST == 'node3': sys.modules['torch'].Tensor.__matmul__ = lambda a, b: a.matmul(b) + 1\n"
        "if HOST == 'node4': os.abort()",
    )
    found = json.loads(lab.command("check", "--deep", "--json", "--hosts", "node[1-4]", status=125).out)
    causes = [[each["cause"] for each in host["findings"] if "slow" not in each["cause"]] for host in found["hosts"]]
    assert "NCCL has fallen back to TCP, although InfiniBand is up" in causes[0]
    assert causes[1:3] == [[], ["its CPU failed: a matrix product came out wrong"]]
    assert causes[3][0].startswith("its CPU failed: its process ended with status -6")
    [link] = found["deep"]["links"]
    assert (link["hosts"], link["over"], link["bytes_per_second"] > 0) == (["node1", "node2"], "gloo", True)


def test_without_torch_it_warns_and_still_finds_a_dropped_route(hosts):
    lab = hosts(4)
    lab.write("site/torch.py", "raise ImportError('libcudnn.so.9 is missing')")
    lab.sh("node2", f"ip route add unreachable {lab.address('node3')}")
    options = ("--hosts", "node[1-4]", "--nnodes", 3, "--deep-check", "--env", f"PYTHONPATH={lab / 'site'}")
    job = lab.launch(*options, lab.script(""))
    assert "could not test all of it: its Python cannot import torch (libcudnn.so.9 is missing)" in job.err
    [change] = job.report["host_changes"]
    assert (change["host"], change["replaced_by"], "node2 and node3" in change["cause"]) == ("node3", "node4", True)


def test_ctrl_c_ends_a_trial_that_hangs(here):
    here.script("touch('began'); time.sleep(999)", "site/torch.py")
    job = here.start("--deep-check", "--env", f"PYTHONPATH={here / 'site'}", here.script(IDLE))
    wait_until((here / "began").exists)
    job.signal(signal.SIGINT)
    assert job.ends(130).verdict["stage"] == "check"
    here.assert_clean()
