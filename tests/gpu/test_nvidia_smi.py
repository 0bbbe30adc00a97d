"""Jobs on simulated GPUs whose nvidia-smi is slow, missing or refused. NVML then counts them, with no torch."""

import os
import shutil

import pytest


@pytest.mark.parametrize("behaviour", ["/never", "refused", "missing"])
def test_a_job_starts_at_its_size_without_nvidia_smi(gpus, behaviour):
    if behaviour == "missing":
        folders = gpus.env["PATH"].split(os.pathsep)
        gpus.env["PATH"] = os.pathsep.join(each for each in folders if not shutil.which("nvidia-smi", path=each))
    env = {"SIMGPU_SMI": behaviour, "SIMGPU_COUNT": "3"}
    job = gpus.launch("torchrun", "--nproc-per-node", "auto", gpus.script(""), env=env)
    assert len(job.report["ranks"]) == 3
    assert "warning" not in job.err
    gpus.assert_clean()
