"""The split of time under NCCL, where the GPU may hide what the CPU does."""

import pytest
from nccl_script import start

LOOP = """
    optimizer = torch.optim.SGD([torch.ones(1, device='cuda', requires_grad=True)], lr=0.1)
    def collate(_): time.sleep(0.15); return 0
    def get_batch(): time.sleep(0.15)
    batches, began = iter(torch.utils.data.DataLoader(range(10**6), collate_fn=collate)), time.monotonic()
    while not values[0].item():
        {before}
        work(0.25); values.fill_(time.monotonic() > began + 16); reduce(); optimizer.step()
        {after}
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "after", "data", "is_sure", "kinds"),
    [
        ("next(batches)", "pass", 0.15 / 0.4, True, ["waits-for-data"]),
        ("pass", "next(batches)", 0, True, []),
        ("pass", "get_batch()", 0.15 / 0.25, False, None),
    ],
    ids=["the-gpu-idles", "the-gpu-hides-it", "not-known"],
)
def test_a_wait_for_data_counts_as_far_as_the_gpu_is_idle(gpus, before, after, data, is_sure, kinds):
    job = start(gpus, LOOP.format(before=before, after=after), "--verbose", ranks=2).ends()
    progress, findings = job.report["progress"], job.report["findings"]
    assert "a probe failed" not in job.err
    assert (progress["shares"]["communication"], "compute and communication" in job.err) == (None, True)
    assert progress["shares"]["data"] == pytest.approx(data, abs=0.12 if not is_sure else 0.05), progress
    assert ("data" not in progress["unsure_shares"], '"data" the GPU hides is not known' not in job.err) == (
        is_sure,
    ) * 2
    assert [each["kind"] for each in findings if each["measured"]] == (kinds or []), findings
    assert 0 < progress["gpu_memory"]["used"] < progress["gpu_memory"]["limit"] == 16384 << 20
