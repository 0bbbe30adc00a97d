"""A rank that ends while a thread of gloo is still freeing a collective's tensors."""

import pytest

pytestmark = pytest.mark.torch

# Rank 1 lets go of its tensor before the collective can end, so gloo's thread is the one to free it.
STILL_FREEING = """
    import torch, torch.distributed as dist
    class SlowToFree:
        def __del__(self):
            touch("freeing")
            until = time.monotonic() + 0.2
            while time.monotonic() < until: pass
            touch("freed")
    dist.init_process_group("gloo")
    tensor = torch.ones(1)
    if RANK:
        tensor.extra = SlowToFree()
        dist.all_reduce(tensor, async_op=True)
        del tensor; touch("let-go"); wait_for("freeing")
    else:
        wait_for("let-go"); dist.all_reduce(tensor)
"""


@pytest.mark.parametrize("preload", [(), ("--preload", "torch")], ids=["fresh", "preloaded"])
def test_a_rank_that_has_succeeded_does_not_abort(here, preload):
    here.launch("--nproc-per-node", 2, *preload, here.script(STILL_FREEING))
    assert (here / "freed").exists()
