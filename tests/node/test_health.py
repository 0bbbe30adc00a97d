"""Passive health, against a stand-in for NVIDIA's tools."""

import json
import time

import fake_nvidia
import pytest
from harness import LAUNCH
from samples import IDLE

from launcher.node.checks import health
from launcher.node.checks.gpus import Gpus

FELL_OFF = "NVRM: Xid (PCI:0000:1b:00): 79, pid='<unknown>', name=<unknown>, GPU has fallen off the bus."
LOST = "Unable to determine the device handle for GPU0000:1B:00.0: Unknown Error"
OLD_DRIVER = {"gpu_recovery_action": None}
FAILS_ONCE = IDLE + "\nsys.exit(1 - ATTEMPT)"


@pytest.fixture
def look(here, monkeypatch):
    """`look(STATE)` returns the causes that the next look finds, with a question mark for an unsure one."""
    monkeypatch.setenv("LAUNCH_NODE_DIR", here.env["LAUNCH_NODE_DIR"])
    fake_nvidia.install(here)
    check = health.HealthCheck(Gpus(here.env), ["0", "1"], here.env)

    def look(state):
        fake_nvidia.afflict(here, state)
        return [each.cause + ("" if each.is_sure else "?") for each in check.look().ailments]

    return look


def logged(line, ago=0):
    return f"[{time.monotonic() - ago:12.6f}] {line}"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("state", "cause"),
    [
        ({"remapped_rows.pending": "Yes"}, "has a row remapping pending"),
        ({"remapped_rows.pending": "1", "remapped_rows.failure": "1"}, "has had a row-remapping failure"),
        ({"retired_pages.pending": "Yes", "remapped_rows.pending": None}, "has memory pages pending retirement"),
        ({"gpu_recovery_action": "Drain and Reset"}, "needs the recovery action Drain and Reset"),
        ({"retired_pages.pending": "[GPU requires reset]", **OLD_DRIVER}, "requires a reset"),
        ({"ecc.errors.uncorrected.volatile.total": "2"}, "has had uncorrectable ECC errors (2)?"),
        ({"nvlinks": 3}, "has 3 active NVLinks, and others 4?"),
        ({"memory.used": "70000"}, "has 70000 MiB in use, by no process that shows?"),
        ({"dmesg": logged(FELL_OFF), **OLD_DRIVER}, "has logged Xid 79, GPU has fallen off the bus"),
        ({"dmesg": logged(FELL_OFF)}, "has logged Xid 79, GPU has fallen off the bus?"),
    ],
)
def test_the_first_look(look, state, cause):
    assert look(state) == [f"GPU 1 {cause}"]


def test_what_is_no_finding(look, monkeypatch):
    monkeypatch.setattr(health, "_MOST_XID_AGE", 5)
    others = (FELL_OFF.replace("1b", "2b"), "NVRM: Xid (PCI:0000:1b:00): 31, pid=7, name=python, Ch 00000008")
    log = "\n".join([logged(FELL_OFF, ago=10), *map(logged, others)])
    assert look({"dmesg": log, "memory.used": "2000"}) == look({"dmesg": log}) == []
    unanswered = {**dict.fromkeys(fake_nvidia.HEALTHY.keys() - {"nvlinks"}), "dmesg": "read kernel buffer failed"}
    assert look(unanswered) == []


def test_a_later_look_tells_what_has_changed(look, monkeypatch):
    monkeypatch.setattr(health, "_FREE_MEMORY_TIMEOUT", 0)
    assert look({}) == []
    state = {"nvlinks": 0, "memory.used": "900", "ecc.errors.uncorrected.volatile.total": "1"}
    assert look({**state, "dmesg": logged(FELL_OFF)}) == [
        "GPU 1 has had uncorrectable ECC errors (1)",
        "GPU 1 has logged Xid 79, GPU has fallen off the bus",
        "GPU 1 has 0 active NVLinks, and had 4",
        "GPU 1 still has 900 MiB in use, with the ranks gone",
    ]
    assert look({"listed": LOST}) == [f"nvidia-smi failed: {LOST}"]


def test_memory_that_is_being_freed_is_waited_for(here, look, monkeypatch):
    assert look({}) == []
    monkeypatch.setattr(health.time, "sleep", lambda seconds: seconds == 0.5 and fake_nvidia.afflict(here, {}))
    assert look({"memory.used": "70000"}) == []


def test_a_host_that_ails_gives_way_to_a_spare_and_the_report_says_why(hosts):
    lab = hosts(4)
    fake_nvidia.install(lab)
    fake_nvidia.afflict(lab, {"remapped_rows.pending": "Yes"}, "node1")
    job = lab.start("--hosts", "node[1-4]:2", "--nnodes", 2, "--max-restarts", 1, lab.script(FAILS_ONCE))
    job.sees("] up", 4)
    fake_nvidia.afflict(lab, {"dmesg": logged(FELL_OFF)}, "node2")
    (lab / "go").touch()
    assert [rank["host"] for rank in job.ends().report["ranks"]] == ["node3", "node3", "node4", "node4"]
    assert [list(change.values()) for change in job.report["host_changes"]] == [
        [0, "node1", "left", "GPU 1 has a row remapping pending", "node3"],
        [1, "node2", "left", "GPU 1 has logged Xid 79, GPU has fallen off the bus", "node4"],
    ]
    lab.assert_clean()


def test_without_a_better_spare_it_is_a_warning_and_only_launch_check_fails(hosts):
    lab = hosts(1)
    fake_nvidia.install(lab)
    fake_nvidia.afflict(lab, {"gpu_recovery_action": "Reset"}, "node1")
    job = lab.launch("--hosts", "node1,nosuch", "--nnodes", 1, lab.script(""))
    assert [change["replaced_by"] for change in job.report["host_changes"]] == ["nosuch", "node1"]
    assert "warning: node1: GPU 1 needs the recovery action Reset. Have it reset" in job.err
    [host] = json.loads(lab.command("check", "--hosts", "node1,", "--json", status=125).out)["hosts"]
    assert [(each["level"], each["cause"]) for each in host["findings"]] == [
        ("error", "GPU 1 needs the recovery action Reset")
    ]


def test_an_infiniband_port_counts_if_others_have_it_up_or_it_has_gone_down(hosts):
    lab = hosts(4)

    def set_port(host, name, state):
        folder = f"/sys/class/infiniband/{name}/ports/1"
        lab.sh(host, f"mkdir -p {folder}; echo '{state}' >{folder}/state")

    for host in ("node1", "node2", "node3", "node4"):
        lab.sh(host, "mount -t tmpfs none /sys/class")
        set_port(host, "mlx5_0", "1: DOWN" if host == "node2" else "4: ACTIVE")
        set_port(host, "mlx5_1", "1: DOWN")
    job = lab.start("--hosts", "node[1-4]", "--nnodes", 2, "--max-restarts", 1, lab.script(FAILS_ONCE))
    job.sees("] up", 2)
    set_port("node1", "mlx5_0", "1: DOWN")
    (lab / "go").touch()
    assert [(change["host"], change["cause"]) for change in job.ends().report["host_changes"]] == [
        ("node2", "InfiniBand port mlx5_0:1 is down, and up on other hosts"),
        ("node1", "InfiniBand port mlx5_0:1 has gone down"),
    ]


def test_a_detached_jobs_spare_is_examined_again_when_it_is_needed(hosts):
    lab = hosts(4)
    fake_nvidia.install(lab)
    options = ("--hosts", "node[1-4]:2", "--nnodes", 2, "--max-restarts", 1, "--detach")
    lab.command(*options, "--report", "report.json", lab.script(FAILS_ONCE))
    job = lab.spawn(LAUNCH, "attach").sees("] up", 4)
    for host in ("node2", "node3"):
        fake_nvidia.afflict(lab, {"remapped_rows.pending": "Yes"}, host)
    (lab / "go").touch()
    job.ends()
    changes = json.loads((lab / "report.json").read_text())["host_changes"]
    assert [(change["host"], change["replaced_by"]) for change in changes] == [("node2", "node3"), ("node3", "node4")]
