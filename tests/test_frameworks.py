"""Scripts that know nothing of launch, on two hosts of two ranks."""

import json

import pytest
from harness import ROOT, wait_until

pytestmark = [pytest.mark.torch, pytest.mark.slow]


def assert_distributed(job):
    assert job.report["findings"] == []
    found = job.said()
    assert [(found[rank]["rank"], found[rank]["world"], found[rank]["moved"]) for rank in range(4)] == [
        (rank, 4, True) for rank in range(4)
    ]
    assert len({each["batch"] for each in found.values()}) == 4
    assert all(each["weights"] == found[0]["weights"] for each in found.values())


@pytest.mark.parametrize(
    ("command", "name", "steps"),
    [("deepspeed", "deepspeed", 4), ("run", "trainer", 12), ("torchrun", "compile", 4), ("run", "lightning", 4),
     ("run", "fsdp", 4)],
)  # fmt: skip
def test_over_ssh(hosts, command, name, steps):
    lab = hosts(2)
    (lab / "stay").touch()
    preload = ["--preload", "torch,torch._dynamo"] * (name == "fsdp")
    job = lab.start(command, "--hosts", "node[1-2]:2", *preload, ROOT / f"tests/support/frameworks/with_{name}.py")
    job.sees('"weights"', 4, timeout=240)

    def top_once_complete():
        top = json.loads(lab.command("top", "--json").out)
        return all(rank["steps"] >= steps for rank in top["ranks"]) and top

    top = wait_until(top_once_complete, "all steps to show")
    assert ([rank["steps"] for rank in top["ranks"]], top["steps"]) == ([steps] * 4, steps)
    assert top["steps_per_second"] is not None
    (lab / "stay").unlink()
    assert_distributed(job.ends())
    assert job.report["progress"]["steps_per_second"] > 0


def test_lightning_under_slurm(hosts):
    lab = hosts(2, slurm=True)
    script = ROOT / "tests/support/frameworks/with_lightning.py"
    assert_distributed(lab.launch("sbatch", "--nnodes", 2, "--gpus-per-node", 2, "--wait", script))
