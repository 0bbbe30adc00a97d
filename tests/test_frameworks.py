"""Scripts that know nothing of launch, on two hosts of two ranks."""

import pytest
from harness import ROOT

pytestmark = [pytest.mark.torch, pytest.mark.slow]


def assert_distributed(job):
    found = job.said()
    assert [(found[rank]["rank"], found[rank]["world"], found[rank]["moved"]) for rank in range(4)] == [
        (rank, 4, True) for rank in range(4)
    ]
    assert len({each["batch"] for each in found.values()}) == 4
    assert all(each["weights"] == found[0]["weights"] for each in found.values())


@pytest.mark.parametrize(("command", "name"), [("deepspeed", "deepspeed"), ("run", "trainer"), ("torchrun", "compile")])
def test_over_ssh(hosts, command, name):
    assert_distributed(
        hosts(2).launch(command, "--hosts", "node[1-2]:2", ROOT / f"tests/support/frameworks/with_{name}.py")
    )


def test_lightning_under_slurm(hosts):
    lab = hosts(2, slurm=True)
    script = ROOT / "tests/support/frameworks/with_lightning.py"
    assert_distributed(lab.launch("sbatch", "--nnodes", 2, "--gpus-per-node", 2, "--wait", script))


def test_lightning_over_ssh(hosts):
    assert_distributed(hosts(2).launch("--hosts", "node[1-2]:2", ROOT / "tests/support/frameworks/with_lightning.py"))
