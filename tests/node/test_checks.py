"""Each check, on a host that is really broken that way."""

import json
import sys

import pytest
from harness import LAUNCH
from samples import SHOW_ENV, with_gpus


def warnings(job):
    return [line.removeprefix("launch: warning: ") for line in job.err.splitlines() if "warning" in line]


def test_a_healthy_cluster_gets_a_table_and_no_remark(hosts):
    lab = hosts(3)
    job = lab.command("check", "--hosts", "node[1-3]:2")
    assert job.err == ""
    assert job.out.splitlines()[1].split()[:3] == ["node[1-3]", "ok", "2"]
    found = json.loads(lab.command("check", "--hosts", "node[1-3]:2", "--json").out)
    assert found["ok"]
    assert [(host["host"], host["shm"]["size"]) for host in found["hosts"]] == [
        (f"node{n}", 2 << 30) for n in (1, 2, 3)
    ]


def test_check_reports_on_every_host_despite_a_dead_one(hosts):
    job = hosts(1).command("check", "--hosts", "nosuch,node1", "--nnodes", 1, "--json", status=125)
    assert [(host["host"], host["ok"]) for host in json.loads(job.out)["hosts"]] == [("nosuch", False), ("node1", True)]


def test_small_shm_warns_folded_and_min_shm_refuses(hosts):
    lab = hosts(4)
    for host in ("node1", "node2", "node3"):
        lab.control("shm", host, "64m")
    lab.sh("node4", "mount -o remount,ro /dev/shm")
    small, read_only = warnings(lab.launch("--hosts", "node[1-4]", lab.script("")))
    assert small.startswith("node[1-3]: /dev/shm has 64 MiB of 64 MiB free")
    assert "--shm-size" in small
    assert read_only.startswith("node4: /dev/shm is not writable")
    verdict = lab.launch("--hosts", "node[1-3]", "--min-shm", "1G", lab.script("touch('ran')"), status=125).verdict
    assert (verdict["kind"], verdict["stage"], verdict["hosts"]) == (
        "check-failed",
        "check",
        ["node1", "node2", "node3"],
    )
    assert not (lab / "ran").exists()


def test_a_missing_or_different_script(hosts):
    lab = hosts(3)
    lab.script("", "code/t.py")
    lab.sh("node2", "mount -t tmpfs none code")
    verdict = lab.launch("--hosts", "node[1-3]", "code/t.py", status=125).verdict
    assert (verdict["hosts"], "no such script" in verdict["summary"]) == (["node2"], True)
    lab.sh("node2", "echo pass >code/t.py")
    [warning] = warnings(lab.launch("--hosts", "node[1-3]", "code/t.py"))
    assert warning.startswith("node2: the script's content differs from node[1,3] (code/t.py)")


def test_odd_versions_are_named_without_an_import(hosts):
    lab = hosts(3)
    (lab / "lib").mkdir()
    lab.write("bin/python", f'#!/bin/sh\nexec {sys.executable} "$@"', executable=True)
    other = f"""#!/bin/sh\n{sys.executable} "$@" | sed 's/version python.*/version python 3.9.1/'"""
    lab.write("other", other, executable=True)
    lab.sh("node3", "mount --bind other bin/python")
    lab.sh(
        "node1",
        "mount -t tmpfs none lib; cd lib; mkdir torch-1.0.dist-info deepspeed-0.1.dist-info; echo 1/0 >torch.py",
    )
    job = lab.command("check", "--hosts", "node[1-3]", "--python", "bin/python", env={"PYTHONPATH": str(lab / "lib")})
    found = sorted(warning.partition(", against")[0] for warning in warnings(job))
    assert found == ["node1: deepspeed is 0.1", "node1: torch is 1.0", "node3: python is 3.9.1"]


def test_a_python_that_is_too_old_is_named_by_its_own_version(here):
    here.write("old", "#!/bin/sh\necho version python 3.7.9; echo version torch 1.13.1", executable=True)
    job = here.launch("--python", "./old", here.script(""), status=125)
    assert "is not a working Python 3.8+ (it is 3.7.9)" in job.verdict["summary"]


def test_too_few_and_busy_gpus(hosts):
    lab = hosts(2)
    with_gpus(lab)
    lab.write("bin/busy-node2", "GPU-a1, 4242, 30000\nGPU-a3, 7, 1\n")
    job = lab.start("--hosts", "node1:5,node2:2", lab.script("wait_for('go')")).sees("already in use")
    (lab / "go").touch()
    few, busy = warnings(job.ends())
    assert few.startswith("node1: 5 ranks but only 4 GPUs")
    assert busy.startswith("node2: GPUs are already in use: GPU 1 by pid 4242 (30000 MiB). ")


LOST = "Unable to determine the device handle for gpu 0000:0B:00.0: Unknown Error"
MISMATCH = "Failed to initialize NVML: Driver/library version mismatch"


def with_nvidia_smi(place, lines, status, only_on=""):
    """A number stands for the line of a healthy GPU."""
    listing = "\n".join(f"GPU {line}: Test (UUID: GPU-a{line})" if isinstance(line, int) else line for line in lines)
    place.write("bin/listing", listing + "\n")
    elsewhere = f'[ "$(hostname)" = {only_on} ] || exit 0\n' if only_on else ""
    place.write("bin/nvidia-smi", f"#!/bin/sh\n{elsewhere}cat {place / 'bin/listing'}; exit {status}", executable=True)
    place.env["PATH"] = f"{place / 'bin'}:{place.env['PATH']}"


@pytest.mark.thorough
@pytest.mark.parametrize("status", [0, 15])
def test_a_lost_gpu_is_refused_unless_the_job_keeps_off_it(here, status):
    with_nvidia_smi(here, [0, 1, LOST, 3], status)
    here.script("")
    for options in ((), ("--nproc-per-node", 3)):
        assert here.launch(*options, "train.py", status=125).verdict["summary"].endswith(f"nvidia-smi failed: {LOST}")
    here.launch("train.py", env={"CUDA_VISIBLE_DEVICES": "1,2"}, status=125)
    for options, env in ((("--nproc-per-node", 2), {}), ((), {"CUDA_VISIBLE_DEVICES": "1,3"})):
        [warning] = warnings(here.launch(*options, "train.py", env=env))
        assert LOST in warning
    assert warnings(here.launch("train.py", env={"CUDA_VISIBLE_DEVICES": ""})) == []
    assert "repaired" in here.command("exec", "--", "echo", "repaired").out


def test_a_failing_nvidia_smi_fails_the_check_and_gives_way_to_a_spare(hosts):
    lab = hosts(2)
    with_nvidia_smi(lab, [MISMATCH], 18, only_on="node1")
    lab.write("torch.py", "")  # which spares the count an import of the real one
    [host] = json.loads(lab.command("check", "--hosts", "node1:4", "--json", status=125).out)["hosts"]
    assert [(each["level"], each["cause"]) for each in host["findings"]] == [
        ("error", f"nvidia-smi failed: {MISMATCH}")
    ]
    assert lab.launch("--hosts", "node[1-2]:1", "--nnodes", 1, lab.script("")).report["ranks"][0]["host"] == "node2"
    [warning] = warnings(lab.launch("--hosts", "node1:1", "train.py"))
    assert MISMATCH in warning
    assert lab.launch("--hosts", "node1,", "train.py", status=125).verdict["summary"].endswith(MISMATCH)
    with_nvidia_smi(lab, [0, 1], 0, only_on="node1")
    [warning] = warnings(lab.launch("--hosts", "node[1-2]", "train.py"))
    assert warning.startswith("node2: it shows no GPU, unlike node1")


def test_a_driver_with_no_gpu_to_show_is_a_warning_and_a_cpu_node_is_none(hosts):
    lab = hosts(2)
    lab.sh("node2", "[ ! -d /sys/bus/pci ] || mount -t tmpfs none /sys/bus/pci")
    copy = "cd /tmp; mkdir -p d/shm; cp -a /dev/*null /dev/*random d; mount -B /dev/shm d/shm; mount -R d /dev"
    lab.sh("node1", copy + "; touch /dev/nvidiactl")
    lab.write("torch.py", "")  # which spares the count an import of the real one
    [warning] = warnings(lab.launch("--hosts", "node[1-2]", lab.script("")))
    assert warning.startswith("node1: its GPUs cannot be counted without nvidia-smi, and it is not on PATH")
    assert len(lab.launch("--hosts", "node1,", "--nproc-per-node", "auto", "train.py").report["ranks"]) == 1
    with_nvidia_smi(lab, ["No devices were found"], 6)
    [warning] = warnings(lab.launch("--hosts", "node[1-2]", "train.py"))
    assert warning.startswith("node1: it has NVIDIA's driver, but no GPU that the job may use")
    with_nvidia_smi(lab, ["NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver."], 9)
    assert lab.launch("--hosts", "node[1-2]", "train.py", status=125).verdict["hosts"] == ["node1"]
    lab.sh("node1", "touch /dev/nvidia0 /dev/nvidia2 /dev/nvidia5")
    lab.write("bin/nvidia-smi", "#!/bin/sh\nsleep 999", executable=True)
    job = lab.launch("--hosts", "node1,", "--nproc-per-node", "gpu", "train.py")
    assert len(job.report["ranks"]) == 3
    assert warnings(job) == []
    lab.assert_clean()


@pytest.mark.parametrize("also", [{}, {"CUDA_VISIBLE_DEVICES": "0,1"}])
def test_on_rocm_slots_index_hips_variable(here, also):
    def masks(*words):
        envs = here.launch(*words, here.script(SHOW_ENV), env={"HIP_VISIBLE_DEVICES": "4,5,6,7", **also}).said()
        return [{envs[rank]["HIP_VISIBLE_DEVICES"], envs[rank]["CUDA_VISIBLE_DEVICES"]} for rank in sorted(envs)]

    assert masks("--include", "localhost:2,3") == [{"6,7"}] * 2
    assert masks("torchrun", "--nproc-per-node", 2, "--virtual-local-rank") == [{"4"}, {"5"}]


def test_low_disks_and_limits(hosts):
    lab = hosts(2)
    lab.sh("node1", "mkdir cache logs; mount -t tmpfs -o size=10m none cache")
    lab.sh("head", "mount -t tmpfs -o size=20m none logs")
    (lab.state / "bashrc").write_text("[ $HOSTNAME = node2 ] && ulimit -n 512")
    options = ("--prepare", "true", "--prepare-dir", "cache", "--log-dir", "logs")
    found = "\n".join(warnings(lab.launch("--hosts", "node[1-2]", *options, lab.script(""))))
    assert "the disk under logs has only 20 MiB free" in found
    assert f"node1: the disk under {lab.path}/cache has only 10 MiB free" in found
    assert "node2: the limit on open files is 512" in found


def test_a_low_limit_on_locked_memory_counts_unless_a_capability_lifts_it(hosts):
    lab = hosts(1)
    lab.sh("head", "mount -t tmpfs none /sys/class; mkdir -p /sys/class/infiniband/mlx5_0")
    limited = ("prlimit", "--memlock=65536")
    assert lab.spawn(*limited, LAUNCH, "check").ends().err == ""
    job = lab.spawn(*limited, "setpriv", "--bounding-set=-ipc_lock", "--inh-caps=-ipc_lock", LAUNCH, "check").ends()
    assert "the limit on locked memory is 64 KiB" in job.err


@pytest.mark.torch
def test_the_master_address_survives_docker0_a_loopback_name_and_an_alias(hosts):
    lab = hosts(2)
    for host in ("node1", "node2"):
        lab.sh(host, "ip link add docker0 up type bridge; ip addr add 10.77.1.1/24 dev docker0")
        lab.own_hosts_file(host, f"127.0.0.1 localhost\n127.0.1.1 {host}\n")
    lab.sh("node1", "ip link add a0 up type bridge; ip addr add 10.77.2.1/24 dev a0")
    (lab.state / "ssh/config").write_text("Host alias\n HostName node1\n")
    lab.script("import torch.distributed as d; d.init_process_group('gloo'); d.barrier(); " + SHOW_ENV)
    envs = lab.launch("--hosts", "alias,node2", "train.py").said()
    assert [(env["MASTER_ADDR"], env["GLOO_SOCKET_IFNAME"]) for env in envs.values()] == [("10.77.0.1", "eth0")] * 2
    envs = lab.launch("--hosts", "alias,node2", lab.script(SHOW_ENV), env={"GLOO_SOCKET_IFNAME": "mine"}).said()
    assert envs[1]["GLOO_SOCKET_IFNAME"] == "mine"


def test_a_blocked_port_names_both_hosts(hosts):
    lab = hosts(3)
    rule = "chain in { type filter hook input priority 0; ip saddr 10.77.0.3 tcp dport != 22 drop; }"
    lab.sh("node1", f"echo 'table inet wall {{ {rule}; }}' | nft -f -")
    verdict = lab.launch("--hosts", "node[1-3]", lab.script(""), status=125).verdict
    assert verdict["summary"].startswith("node3 cannot run the job: it cannot connect to node1 on port")


def test_the_host_named_as_master_gets_rank_0(hosts):
    lab = hosts(2)
    job = lab.launch("--hosts", "node[1-2]", "--master-addr", "node2", lab.script(SHOW_ENV))
    assert (job.report["ranks"][0]["host"], job.said()[1]["MASTER_ADDR"]) == ("node2", "node2")


@pytest.mark.parametrize("damage", ["mkdir -m 700 $d; chown 1 $d", "mkdir -m 777 $d", "ln -s /var $d"])
def test_a_state_folder_that_others_control_is_refused(hosts, damage):
    lab = hosts(1)
    lab.sh("node1", f"d=/tmp/launch-0; {damage}")
    summary = lab.launch("--hosts", "node1:1", lab.script(""), status=125).verdict["summary"]
    assert "/tmp/launch-0" in summary
    assert "LAUNCH_NODE_DIR" in summary


def test_a_tmp_that_cannot_be_written_gets_no_advice_about_ssh(here):
    verdict = here.launch(here.script(""), env={"LAUNCH_NODE_DIR": "/proc/none"}, status=125).verdict
    assert (verdict["kind"], "emptyDir at /tmp" in verdict["summary"], verdict["advice"]) == ("check-failed", True, [])
