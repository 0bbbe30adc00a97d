"""The ways to count a node's GPUs without nvidia-smi, for when that is slow, missing or refused.

They run in the agent. Each returns None where it cannot tell. `gpus.py` chooses among them.
"""

from __future__ import annotations

import contextlib
import glob
import os
import re
import sys

from ..system.private_dir import NodeError
from ..system.procs import read_text
from ..system.programs import capture

DEV, PROC, SYS = "/dev", "/proc", "/sys"
_TIMEOUT = 90.0  # seconds. NVML can be as slow as nvidia-smi, and so can an import of torch from a file server
_NVML = "libnvidia-ml.so.1"
# A GPU that this user may not use has no handle, with the status NVML_ERROR_NO_PERMISSION, which is 4.
_ASK_NVML = f"""
import ctypes
nvml, count, handle = ctypes.CDLL("{_NVML}"), ctypes.c_uint(), ctypes.c_void_p()
if nvml.nvmlInit_v2() == 0 and nvml.nvmlDeviceGetCount_v2(ctypes.byref(count)) == 0:
    statuses = [nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(handle)) for index in range(count.value)]
    if set(statuses) <= {{0, 4}}:
        print("devices", statuses.count(0))
"""
# torchrun asks the same, in `determine_local_world_size` of torch/distributed/run.py. torch.accelerator came with 2.6.
_ASK_TORCH = """
import torch
backend = getattr(torch, "accelerator", None) or torch.cuda
print("\\ndevices", backend.device_count() if backend.is_available() else 0, flush=True)
"""
_OTHER_DEVICE_FILES = ("davinci_manager", "cambricon_ctl")  # of Huawei's Ascend, and of Cambricon's MLUs
_NVIDIA, _INTEL, _HABANA = "0x10de", "0x8086", "0x1da3"  # PCI vendor ids


def has_nvidias_driver() -> bool:
    return os.path.exists(f"{DEV}/nvidiactl")


def nvidia_models() -> list[int]:
    """List the PCI device ids of NVIDIA's display controllers, whether or not they have a driver."""
    return [
        int(read_text(device + "/device") or "0", 16)
        for device in glob.glob(f"{SYS}/bus/pci/devices/*")
        if read_text(device + "/vendor").strip() == _NVIDIA and read_text(device + "/class").startswith("0x03")
    ]


def nvidia_buses() -> list[str]:
    """List the PCI addresses of all GPUs that NVIDIA's driver has, in the order in which nvidia-smi numbers them."""
    return sorted(map(os.path.basename, glob.glob(f"{PROC}/driver/nvidia/gpus/*")))


def by_device_files() -> int | None:
    """Count the files /dev/nvidiaN that this process may open. That takes no time.

    None is opened, since that would initialise its GPU. access(2) heeds a cgroup that denies a device just as open(2)
    does: see inode_permission in the kernel's fs/namei.c.
    """
    files = [path for path in glob.glob(f"{DEV}/nvidia[0-9]*") if re.fullmatch(r".*/nvidia\d+", path)]
    gpus = len(nvidia_buses())  # 0 in a sandbox that hides them
    # A container gets the files of its own GPUs. The host's /dev may have stale ones, or gets each on its first use.
    is_the_hosts = re.findall(rf"(?m)^\S+ {DEV} (\S+)", read_text(f"{PROC}/mounts"))[-1:] == ["devtmpfs"]
    if not (files and has_nvidias_driver()) or 0 < gpus < len(files) or (is_the_hosts and gpus != len(files)):
        return None
    return sum(os.access(path, os.R_OK | os.W_OK) for path in files)


def may_have_nvml(env: dict[str, str]) -> bool:
    """Tell whether NVIDIA's library is worth looking for. /dev/dxg stands for the GPUs under WSL."""
    libraries = (os.path.join(folder, _NVML) for folder in env.get("LD_LIBRARY_PATH", "").split(":") if folder)
    return has_nvidias_driver() or any(map(os.path.exists, (f"{DEV}/dxg", *libraries)))


def by_nvml(env: dict[str, str]) -> int | None:
    """Ask the library behind nvidia-smi. A child process does that, since the library may hang or crash."""
    return _ask([sys.executable, "-I", "-S", "-c", _ASK_NVML], env)


def by_torch(python: str, env: dict[str, str]) -> int | None:
    """Ask the ranks' torch, which knows every maker's devices, and heeds their variables. That takes seconds.

    No device is no answer, since this torch may be a build for CPUs.
    """
    count = _ask([python, "-c", _ASK_TORCH], env) if python else None
    return count or None


def _ask(argv: list[str], env: dict[str, str]) -> int | None:
    with contextlib.suppress(OSError, NodeError):
        if found := re.search(r"(?m)^devices (\d+)$", capture(argv, env, _TIMEOUT)[1]):
            return int(found[1])
    return None


def has_another_makers_driver() -> bool:
    """Tell whether the node has accelerators that are neither NVIDIA's nor AMD's.

    What Intel builds into its CPUs is on PCI bus 0, and does not count, so that a laptop's jobs start no slower.
    """
    devices = (*glob.glob(f"{SYS}/class/drm/renderD*/device"), *glob.glob(f"{SYS}/class/accel/*/device"))
    return any(os.path.exists(f"{DEV}/{name}") for name in _OTHER_DEVICE_FILES) or any(
        read_text(device + "/vendor").strip() in (_INTEL, _HABANA)
        and not os.path.basename(os.path.realpath(device)).startswith("0000:00:")
        for device in devices
    )


def has_amds_driver() -> bool:
    return os.path.exists(f"{DEV}/kfd")


def amd_count(env: dict[str, str]) -> int:
    """Count AMD's GPUs. The driver lists CPUs among its nodes too, but those have a simd_count of 0."""
    if not has_amds_driver():
        return 0
    if "ROCR_VISIBLE_DEVICES" in env:
        return len([entry for entry in env["ROCR_VISIBLE_DEVICES"].split(",") if entry])
    nodes = glob.glob(f"{SYS}/class/kfd/kfd/topology/nodes/*/properties")
    return sum(bool(re.search(r"^simd_count [1-9]", read_text(path), re.M)) for path in nodes)
