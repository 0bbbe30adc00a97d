"""These tests run in .venv-cuda, on the real CUDA build of torch: scripts/test --sites gpu."""

import pytest
import simgpu


@pytest.fixture(autouse=True)
def quick_torch(monkeypatch):
    monkeypatch.setenv("PYTHON_TEST_QUICK_TORCH", "1")


@pytest.fixture
def gpus(here):
    """This machine, with four simulated GPUs."""
    return simgpu.install(here)
