"""Passive health, against a stand-in for NVIDIA's tools."""

import json
import os
import time

import fake_nvidia
import pytest
from harness import LAUNCH
from samples import IDLE
from simulation import ready
from world import World

from launcher.control.roster import Node
from launcher.control.stages.health import compare
from launcher.node.checks import health, infiniband, occupancy
from launcher.node.checks.gpus import Gpus
from launcher.node.wire import from_agent, to_agent
from launcher.node.wire.facts import Ailment, Health

FELL_OFF = "NVRM: Xid (PCI:0000:02:00): 79, pid='<unknown>', name=<unknown>, GPU has fallen off the bus."
LOST = "Unable to determine the device handle for GPU0000:02:00.0: Unknown Error"
XID = "NVRM: Xid (PCI:0000:02:00): "
NEEDS_A_RESET = XID + "154, GPU recovery action changed from 0x0 (None) to 0x1 (GPU Reset Required)"
NEEDS_NOTHING = XID + "154, GPU recovery action changed from 0x1 (GPU Reset Required) to 0x0 (None)"
OLD_DRIVER = {"gpu_recovery_action": None}
FAILS_ONCE = IDLE + "\nsys.exit(1 - ATTEMPT)"


@pytest.fixture
def look(here, monkeypatch):
    """`look(STATE)` returns the causes that the next look finds, with a question mark for an unsure one."""
    monkeypatch.setenv("LAUNCH_NODE_DIR", here.env["LAUNCH_NODE_DIR"])
    fake_nvidia.install(here)
    check = health.HealthCheck(Gpus(here.env, is_patient=True), ["0", "1"], here.env)

    def look(state, is_awaited=True):
        fake_nvidia.afflict(here, state)
        return [each.cause + ("" if each.is_sure else "?") for each in check.look(is_awaited).ailments]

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
        ({"memory.used": "9000"}, "has 9000 MiB in use, by no process that shows?"),
        ({"fabric.state": "In Progress", "fabric.status": "[N/A]"}, "has not joined the NVLink fabric yet"),
        ({"fabric.state": "state  In Progress"}, "has not joined the NVLink fabric yet"),
        ({"fabric.status": "Timeout"}, "has failed to join the NVLink fabric (Timeout)?"),
        ({"clocks_event_reasons.hw_slowdown": "Active"}, "is slowed down by its hardware"),
        (
            {"clocks_event_reasons.hw_slowdown": None, "clocks_throttle_reasons.hw_slowdown": "Active"},
            "is slowed down by its hardware",
        ),
        ({"retired_pages.pending": "[GPU is lost]"}, "is lost: it no longer answers the driver"),
        ({"reset_status.reset_required": "Yes", **OLD_DRIVER}, "requires a reset"),
        ({"reset_status.drain_and_reset_recommended": "Yes", **OLD_DRIVER}, "requires a reset"),
        ({"dmesg": logged(FELL_OFF), **OLD_DRIVER}, "has logged Xid 79, GPU has fallen off the bus"),
        ({"dmesg": logged(FELL_OFF)}, "has logged Xid 79, GPU has fallen off the bus?"),
    ],
)
def test_the_first_look(look, state, cause):
    assert look(state) == [f"GPU 1 {cause}"]


def test_the_newer_xids(look):
    lines = (XID + "109, pid=7, name=python, errorString CTX SWITCH TIMEOUT", XID + "143, Error status 0x65")
    log = "\n".join(map(logged, (*lines, XID + "149, NETIR_LINK_EVT  Fatal   XC0 i0 Link 00", NEEDS_A_RESET)))
    found = look({"dmesg": log, **OLD_DRIVER})
    assert [cause.split()[5] for cause in found] == ["109,", "143,", "149,", "154,"]
    assert not any(cause.endswith("?") for cause in found)


def test_what_is_no_finding(look, monkeypatch):
    monkeypatch.setattr(health, "_MOST_XID_AGE", 5)
    others = (FELL_OFF.replace(":02:", ":03:"), XID + "31, pid=7, name=python, Ch 00000008")
    others += (XID + "145, RLW_RXPIPE Nonfatal XC0 i0 Link 00", NEEDS_A_RESET, NEEDS_NOTHING)
    log = "\n".join([logged(FELL_OFF, ago=10), *map(logged, others)])
    assert look({"dmesg": log, "memory.used": "1500", "fabric.state": "state  Completed"}) == []
    assert look({"dmesg": log, "fabric.state": "[N/A]", "clocks_event_reasons.sw_power_cap": "Active"}) == []
    fields = ("retired_pages.pending", "gpu_recovery_action", "remapped_rows.pending", "memory.used", "fabric.state")
    assert look({**dict.fromkeys(fields), "dmesg": "read kernel buffer failed"}) == []


def test_a_later_look_tells_what_has_changed(look, monkeypatch):
    monkeypatch.setattr(occupancy, "_FREE_MEMORY_TIMEOUT", 0)
    assert look({}) == []
    state = {"nvlinks": 0, "memory.used": "900", "ecc.errors.uncorrected.volatile.total": "1"}
    assert look({**state, "dmesg": logged(FELL_OFF)}) == [
        "GPU 1 has had uncorrectable ECC errors (1)",
        "GPU 1 has logged Xid 79, GPU has fallen off the bus",
        "GPU 1 has 0 active NVLinks, and had 4",
        "GPU 1 still has 900 MiB in use, with the ranks gone",
    ]
    assert look({"fault": "lost"}) == [f"nvidia-smi failed: {LOST}"]


def test_memory_that_is_being_freed_is_waited_for(here, look, monkeypatch):
    assert look({}) == []
    monkeypatch.setattr(occupancy.time, "sleep", lambda seconds: seconds == 0.5 and fake_nvidia.afflict(here, {}))
    assert look({"memory.used": "70000"}) == []


def test_memory_is_not_judged_beside_running_ranks_nor_where_it_holds_the_page_cache(look, monkeypatch):
    monkeypatch.setattr(occupancy, "_FREE_MEMORY_TIMEOUT", 0)
    assert look({"name": "NVIDIA GH200 480GB", "memory.used": "9000"}) == []
    assert look({"name": "NVIDIA GH200 480GB", "memory.used": "15000"}) == []
    assert look({"memory.used": "15000"}, is_awaited=False) == []
    assert look({"memory.used": "15000"}) == ["GPU 1 still has 15000 MiB in use, with the ranks gone"]


@pytest.mark.thorough
def test_a_job_starts_and_restarts_before_nvidia_smi_answers_and_is_warned_afterwards(here):
    fake_nvidia.install(here)
    fake_nvidia.afflict(here, {"fabric.state": "In Progress"})
    here.script(f"""
        if not ATTEMPT: sys.exit(1)
        folder = f".gpus/hosts/{{os.uname()[1]}}/{{RANK}}"
        os.makedirs(folder)
        for pid in (os.getpid(), {os.getpid()})[: RANK + 1]: open(f"{{folder}}/{{pid}}", "w").write(f"{{9 << 30}} 0")
        print("up"); wait_for("go")
    """)
    options = ("--nproc-per-node", 2, "--max-restarts", 1)
    job = here.start(*options, "train.py", env={"SIMGPU_SMI": str(here / "answer")}).sees("] up", 2)
    (here / "answer").touch()
    job.sees("GPU 1 has not joined the NVLink fabric yet")
    (here / "go").touch()
    assert f"already in use: GPU 1 by pid {os.getpid()} (9216 MiB). " in job.ends().err
    assert job.err.count("warning") == 2


def test_an_nvidia_smi_that_never_answers_is_neither_remarked_on_nor_left_running(here):
    fake_nvidia.install(here)
    job = here.launch("--nproc-per-node", 1, here.script(""), env={"SIMGPU_SMI": "/never"})
    assert len(job.err.splitlines()) == 2, job
    here.assert_clean()


def test_launch_check_waits_for_nvidia_smi_and_says_if_it_is_refused(here):
    fake_nvidia.install(here)
    fake_nvidia.afflict(here, {"fault": "slow 2"})
    job = here.command("check", "--nproc-per-node", 2, env={"SIMGPU_SMI": "0.5"}, status=125)
    assert "GPU 1 is slowed down by its hardware" in job.err
    job = here.command("check", "--nproc-per-node", 2, env={"SIMGPU_SMI": "refused"})
    assert "it cannot be used (Failed to initialize NVML: Insufficient Permissions)" in job.err


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        ("hardware stack error", "gpu-illegal-access"),
        ("Invalid access of peer GPU memory over nvlink or a hardware error", "gpu-peer-access"),
        ("CUDA-capable device(s) is/are busy or unavailable", "gpu-unavailable"),
    ],
)
@pytest.mark.parametrize("is_ailing", [False, True])
def test_an_error_that_a_program_can_cause_puts_a_host_out_only_if_it_ails(error, kind, is_ailing):
    class WithGpus(World):
        def connect(self, node):
            super().connect(node)
            self.queues[node][-1].facts.gpus = 2

        def obey(self, node, message):
            if message == to_agent.Examine(is_awaited=True):
                self.queues[node].append(from_agent.Examined(Health([Ailment("Xid", "")] * is_ailing, {})))
            super().obey(node, message)

    world = WithGpus(None, hosts="n[1-3]", nnodes="2:3", max_restarts=1)
    world.settle()
    world.fail(2, f"RuntimeError: CUDA error: {error}")
    world.end(1, 2, 1)
    world.settle(until=99)
    assert [each.kind for each in world.machine.history] == [kind]
    assert world.sizes == [3, 2 if is_ailing and kind != "gpu-illegal-access" else 3]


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
        ("node2", "it has 0 active InfiniBand ports, and other hosts 1"),
        ("node1", "InfiniBand port mlx5_0:1 has gone down"),
    ]


FAST = {"mlx5_0": "400", "mlx5_1": "400"}


@pytest.mark.parametrize(
    ("ports", "env", "cause"),
    [
        ({"mlx5_2": "400", "ibp9s0": "400", "mlx5_0": "down"}, {}, None),
        ({**FAST, "mlx5_2": "25 Ethernet", "mlx5_3": "100"}, {}, None),
        ({**FAST, "mlx5_1": "100"}, {}, "InfiniBand port mlx5_1:1 runs at 100 Gb/s, and those of other hosts at 400"),
        ({**FAST, "mlx5_1": "400 Ethernet"}, {}, "it has 1 active InfiniBand port, and other hosts 2"),
        ({**FAST, "mlx5_1": "down"}, {"NCCL_IB_HCA": "mlx5"}, "it has 1 active InfiniBand port, and other hosts 2"),
        ({**FAST, "mlx5_1": "down"}, {"NCCL_IB_HCA": "^mlx5_1"}, None),
        ({**FAST, "mlx5_1": "100"}, {"NCCL_IB_HCA": "=mlx5_0:1,mlx5,mlx5_1:2"}, None),
        ({"mlx5_0": "down"}, {"NCCL_IB_DISABLE": "1"}, None),
    ],
)
def test_the_ports_that_nccl_uses_are_compared_by_number_and_rate(here, monkeypatch, ports, env, cause):
    nodes = [Node(index, f"node{index}") for index in range(3)]
    for node, own in zip(nodes, (FAST, FAST, ports), strict=True):
        for name, text in own.items():
            rate, _, layer = text.partition(" ")
            folder = f"{node.label}/{name}/ports/1"
            here.write(f"{folder}/state", "1: DOWN" if rate == "down" else "4: ACTIVE")
            here.write(f"{folder}/rate", f"{rate} Gb/sec (4X NDR)")
            here.write(f"{folder}/link_layer", layer or "InfiniBand")
        monkeypatch.setattr(infiniband, "FOLDER", str(here / node.label))
        node.facts, node.health = ready(node.label, 1).facts, Health([], infiniband.active_ports(env))
        node.facts.infiniband = True
    compare(nodes)
    assert [[each.cause for each in node.ailments] for node in nodes] == [[], [], [cause] if cause else []]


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


def test_a_bug_in_the_health_check_ends_no_job(here):
    fake_nvidia.install(here)
    command = here.broken_launch("node/checks/health.py", "_look_at_the_gpus")
    (here / "broken").touch()
    here.script("print('trained')")
    assert here.spawn(*command, "train.py").ends().out.count("trained") == 3
    assert "is not known" in here.spawn(*command, "check").ends().err
