"""These tests run in .venv-cuda, on the real CUDA build of torch: scripts/test --sites gpu."""

import pytest
import simgpu


@pytest.fixture(autouse=True)
def quick_torch(monkeypatch):
    monkeypatch.setenv("PYTHON_TEST_QUICK_TORCH", "1")


@pytest.fixture
def gpus(here):
    """This machine, with four simulated GPUs."""
    # After a time-out, torch waits four times this long for its dumps, which would go to the home folder.
    here.env |= {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "500", "TORCH_FR_DUMP_TEMP_FILE": str(here / "dumps/rank_")}
    (here / "dumps").mkdir()
    return simgpu.install(here)
