"""Counting GPUs when nvidia-smi is slow, missing or refused, on a made-up /dev, /proc and /sys."""

import os
import sys

import fake_nvidia
import pytest

from launcher.node.checks import counting, gpus
from launcher.node.checks.gpus import Gpus

TORCH = "class accelerator: is_available = lambda: True; device_count = lambda: 6"


@pytest.fixture
def node(here, monkeypatch):
    """`node(FILES, GPUS)` makes those files in /dev, and gives the driver that many GPUs."""
    monkeypatch.setenv("LAUNCH_NODE_DIR", here.env["LAUNCH_NODE_DIR"])
    for name in ("DEV", "PROC", "SYS"):
        monkeypatch.setattr(counting, name, str(here / name))
    here.env |= {"PYTHONPATH": str(here.path), "PATH": str(here / "bin")}
    here.write("torch.py", TORCH)

    def make(files, driven=0, file_system="tmpfs"):
        for name in files:
            here.write(f"DEV/{name}", "")
        for index in range(driven):
            here.write(f"PROC/driver/nvidia/gpus/0000:0{index + 1}:00.0/information", "")
        here.write("PROC/mounts", f"udev {here / 'DEV'} {file_system} rw 0 0\n")

    yield make
    (here / "answer").touch()


def nvidia(*minors):
    return ["nvidiactl", "nvidia-uvm", *(f"nvidia{minor}" for minor in minors)]


@pytest.mark.parametrize(
    ("minors", "driven", "file_system", "count"),
    [
        ((0, 1, 2), 3, "devtmpfs", 3),
        ((4, 6), 8, "tmpfs", 2),  # a container
        ((0, 1), 0, "tmpfs", 2),  # a sandbox
        ((0,), 3, "devtmpfs", None),  # the others have not been used since the boot
        ((0, 1, 2, 3), 3, "tmpfs", None),  # one is stale
    ],
)
def test_device_files_count_only_where_they_must_be_right(node, minors, driven, file_system, count):
    node(nvidia(*minors), driven, file_system)
    assert counting.by_device_files() == count


def test_a_denied_device_does_not_count(node, monkeypatch):
    node(nvidia(0, 1, 2), 3, "devtmpfs")
    monkeypatch.setattr(os, "access", lambda path, _: not path.endswith("1"))
    assert counting.by_device_files() == 2


@pytest.mark.parametrize("behaviour", ["missing", "refused", "slow"])
def test_the_device_files_give_the_size_and_the_numa_nodes(here, node, behaviour):
    node(nvidia(0, 1, 2), 3)
    here.write("SYS/bus/pci/devices/0000:03:00.0/numa_node", "1")
    if behaviour != "missing":
        fake_nvidia.install(here)
        here.env["SIMGPU_SMI"] = str(here / "answer") if behaviour == "slow" else behaviour
    found = Gpus(here.env, sys.executable)
    assert (found.visible, found.fault, found.doubt) == (["0", "1", "2"], "", "")
    assert found.numa_nodes(["0", "2"]) == [0, 1]
    assert Gpus({**here.env, "CUDA_VISIBLE_DEVICES": "2,3,0"}).visible == ["2"]


def test_without_device_files_torch_is_asked_if_the_size_depends_on_it(here, node, monkeypatch):
    monkeypatch.setattr(gpus, "_PATIENCE", 0)
    fake_nvidia.install(here)
    here.env["SIMGPU_SMI"] = str(here / "answer")
    assert len(Gpus(here.env, sys.executable).visible) == 6
    assert not Gpus(here.env, sys.executable, needs_a_count=False).is_counted


@pytest.mark.parametrize(("bus", "others"), [("0000:29:00.0", 6), ("0000:00:02.0", 0)])
def test_torch_counts_intels_gpus_but_is_not_asked_about_a_laptops(here, node, bus, others):
    here.write(f"SYS/devices/{bus}/vendor", "0x8086\n")
    (here / "SYS/class/drm/renderD128").mkdir(parents=True)
    (here / "SYS/class/drm/renderD128/device").symlink_to(here / f"SYS/devices/{bus}")
    found = Gpus(here.env, sys.executable)
    assert (found.others, found.doubt) == (others, "")


def test_an_accelerator_that_torch_does_not_find_is_a_doubt(here, node):
    node(["davinci_manager"])
    assert Gpus(here.env, sys.executable).others == 6
    here.write("torch.py", "raise ImportError")
    assert Gpus(here.env, sys.executable).doubt


def test_a_node_without_gpus_starts_no_process(here, node, monkeypatch):
    monkeypatch.setattr("subprocess.Popen", None)
    found = Gpus(here.env, sys.executable)
    assert (found.visible, found.others, found.fault, found.doubt) == ([], 0, "", "")


def test_a_forbidden_gpu_is_no_fault_and_leaves_no_gap(here, node):
    fake_nvidia.install(here)
    fake_nvidia.afflict(here, {"fault": "forbidden"})
    found = Gpus(here.env, is_patient=True)
    assert (found.visible, found.fault) == (["0", "1"], "")
    assert found.card("1").number == "2"
