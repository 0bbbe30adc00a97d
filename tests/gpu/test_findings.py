"""The probes under NCCL. Simulated kernels compute nothing, so these jobs fill their tensors themselves."""

import pytest
from nccl_script import start

FILLS = """
    class Fills(torch.optim.Optimizer):
        def step(self, weights, gradients):
            for parameter in self.param_groups[0]["params"]:
                parameter.data.fill_(weights); parameter.grad.fill_(gradients)
    net = torch.nn.Sequential(torch.nn.Linear(8, 8, device="cuda"), torch.nn.Linear(8, 8, device="cuda"))
    model, optimizer = torch.nn.parallel.DistributedDataParallel(net), Fills(net.parameters(), {})
    def train(model, data, weights, gradients, loss=1):
        mean = model(torch.full((4, 8), float(data), device="cuda")).mean()
        mean.data.fill_(loss); mean.backward(); optimizer.step(weights, gradients)
"""


def findings(job):
    assert "a probe failed" not in job.ends().err
    return {each["kind"]: each for each in job.report["findings"]}


def test_no_probe_breaks_a_capture_in_whichever_step(gpus):
    job = start(gpus, FILLS + """
    del model; __import__("gc").collect()  # DDP would tie the gradients to the default stream
    def step(): train(net, 1, 1, 1); reduce()
    for _ in range(12):
        with torch.cuda.stream(torch.cuda.Stream()): work(0.02); step()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()): step()
    torch.cuda.synchronize()""", "--verbose", ranks=2)  # fmt: skip
    assert findings(job) == {}


def test_no_probe_waits_for_the_gpu(gpus):
    """Rank 0 takes all its steps while its GPU waits in a collective, which rank 1 joins only after that."""
    job = start(gpus, FILLS + """
    RANK and wait_for("ran ahead")
    reduce()
    for step, _ in enumerate(torch.utils.data.DataLoader(torch.arange(20), shuffle=True), 1):
        train(net, step, step + RANK, 1 + RANK)
    touch("ran ahead"); torch.cuda.synchronize()""", "--verbose", "--stall-timeout", 30, ranks=2)  # fmt: skip
    found = findings(job)
    assert "called past" in found["replicas-differ"]["summary"]


@pytest.mark.parametrize("is_healthy", [True, False])
def test_a_nan_and_the_same_batches(gpus, is_healthy):
    job = start(gpus, FILLS + f"""
    for step in range(1, 20):
        is_spoilt = step >= 13 and not {is_healthy}
        loss = float("nan") if is_spoilt and (RANK or step > 13) else step
        train(model, step + 100 * RANK * {is_healthy}, float("nan") if is_spoilt else step, step, loss)
        work(0.05); values.tolist()""", "--verbose", ranks=2)  # fmt: skip
    found = findings(job)
    assert found.keys() == (set() if is_healthy else {"same-batches", "not-finite"})
    assert is_healthy or (found["not-finite"]["step"], found["not-finite"]["ranks"]) == (13, [1])
