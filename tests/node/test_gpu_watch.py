"""What the agent says of the GPUs while a job runs: which one is slow, and their states at a stall."""

import json
import re

import fake_nvidia
import pytest

from launcher.node.checks.gpus import Gpus
from launcher.node.checks.health import HealthCheck
from launcher.node.watch import gpu_states, slow_gpus
from launcher.node.watch.slow_gpus import Look
from launcher.node.wire.evidence import GpuState
from launcher.node.wire.loop import Loop

XID = "[ 1.0] NVRM: Xid (PCI:0000:02:00): "


@pytest.fixture
def gpus(here, monkeypatch):
    monkeypatch.setenv("LAUNCH_NODE_DIR", here.env["LAUNCH_NODE_DIR"])
    fake_nvidia.install(here)
    return Gpus(here.env, is_patient=True)


def test_the_states_at_a_stall(here, gpus):
    devices, old = ["2", "1"], XID + "48, before the attempt\n"
    health = HealthCheck(gpus, devices, here.env)
    fake_nvidia.afflict(here, {"dmesg": old})
    health.look()
    for state, load, ailment in [
        ({"utilization.gpu": 100, "dmesg": old, "gpu_recovery_action": "Drain and Reset"}, 1, ""),
        ({"utilization.gpu": "[N/A]", "dmesg": XID + "31, a program's own fault"}, None, ""),
        ({"fault": "lost"}, None, "it has fallen off the bus"),
        ({"utilization.gpu": "[GPU is lost]"}, None, "it has fallen off the bus"),
        ({"gpu_recovery_action": "Reset"}, 0, "it needs a reset"),
        ({"dmesg": old + XID + "119, Timeout waiting for RPC from GSP"}, 0, "Xid 119"),
    ]:
        fake_nvidia.afflict(here, state)
        assert gpu_states.read(gpus, devices, health) == {0: GpuState("2", 0), 1: GpuState("1", load, ailment)}


def look(*flags, model="H100", load=100, clock=1980, power_limit=700):
    return Look(set(flags), model, load, clock, power_limit)


CAPPED = look("sw_power_cap", clock=1400)
LAGS = "it runs at 1000 MHz and the host's others at "


@pytest.mark.parametrize(
    ("own", "others", "reason"),
    [
        (look("hw_slowdown", "hw_thermal_slowdown"), [], "its hardware slows it down, since it is too hot"),
        (look("hw_slowdown", "hw_power_brake_slowdown"), [], "its power supply has pulled the power brake"),
        (look(clock=1000), [look()], LAGS + "1980"),
        (look("sw_thermal_slowdown", "sw_power_cap", clock=1000), [look()], LAGS + "1980, since it is too hot"),
        (look("sw_power_cap", clock=1000, power_limit=300), [look()], LAGS + "1980, with a power limit of 300 W"),
        (look("sw_power_cap", clock=1000), [CAPPED] * 3, LAGS + "1400"),
        (look("sw_power_cap", clock=1300), [CAPPED] * 3, None),
        (CAPPED, [look()] * 3, None),  # it has the most work, and the others wait for it
        (look("sw_thermal_slowdown", clock=1800), [look()], None),
        (look("hw_slowdown", load=0, clock=345), [look()], None),
        (look(model="A100", clock=1410), [look()], None),
        (look(clock=0), [look()], None),
    ],
)
def test_which_gpu_looks_slow(own, others, reason):
    looks = {str(index): each for index, each in enumerate([own, *others])}
    assert slow_gpus.reasons(looks) == ({"0": reason} if reason else {})


def test_a_gpu_is_reported_only_if_it_stays_slow_and_again_when_it_has_recovered(here, gpus):
    class Outbox:
        loop, sent = Loop(), []
        send = sent.append

    watch = slow_gpus.SlowGpuWatch(Outbox, gpus, ["0", "1"], first_rank=8)
    watch.tick()
    counts = []
    for is_slow in (1, 1, 1, 0, 1, 1, 1, 1, 1, 0):
        fake_nvidia.afflict(here, {"fault": f"slow {1 + 2 * is_slow}", "utilization.gpu": 99})
        Outbox.loop.now += slow_gpus.PERIOD
        watch.tick()
        Outbox.loop.run_until(lambda: not watch._is_looking)
        counts.append(len(Outbox.sent))
    Outbox.loop.close()
    assert counts == [0, 0, 0, 0, 0, 0, 0, 1, 1, 2]
    assert [[(gpu.rank, gpu.device) for gpu in each.gpus] for each in Outbox.sent] == [[(9, "1")], []]


@pytest.mark.slow
def test_a_slow_gpu_is_named_in_a_warning_in_top_and_in_the_report_unless_the_job_is_not_watched(here):
    fake_nvidia.install(here)
    fake_nvidia.afflict(here, {"fault": "slow 3", "utilization.gpu": 99})
    options = ("--nproc-per-node", 2, "--progress", "step")
    here.script("while not os.path.exists('go'): print('step'); time.sleep(0.5)")
    unwatched = here.start("--no-watch", *options, "train.py").sees("step")
    job = here.start(*options, "train.py").sees(
        "has a slow GPU (GPU 1): its hardware slows it down, since it is too hot"
    )
    slow = json.loads(here.command("top", re.search(r"\(run (\S+)\)", job.err)[1], "--json").out)["slow"]
    (here / "go").touch()
    assert [(each["rank"], each["at"]) for each in slow] == [(1, "GPU 1")]
    assert job.ends().report["progress"]["slow"] == slow
    assert job.err.count("slow GPU") == 2  # as it is found, and in the closing lines
    assert "slow GPU" not in unwatched.ends().err
