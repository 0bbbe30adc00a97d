"""Who the others were waiting for: in hangs, and behind wrappers. tests/gpu/ has NCCL's time-outs."""

import os

import pytest

from launcher.diagnosis.frames import Frame
from launcher.diagnosis.stacks import Stack

GLOO = """
    import torch, torch.distributed as dist
    def read_shard(): time.sleep(999)
    dist.init_process_group("gloo")
    tensor = torch.ones(2)
    dist.barrier()
"""


@pytest.mark.torch
@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "culprits"),
    [
        ("read_shard() if RANK == 2 else dist.irecv(tensor, 2).wait() if RANK else dist.barrier()", [2]),
        ("read_shard() if RANK else dist.all_reduce(tensor, async_op=True).wait()", [1, 2]),
    ],
    ids=["point-to-point", "a-majority"],
)
def test_a_hang_under_gloo(here, script, culprits):
    # It prints until it is set up, so that slow imports are no hang.
    here.script("""
    import threading
    ready = threading.Event()
    def chatter():
        while not ready.wait(0.5): print("starting")
    threading.Thread(target=chatter).start()""" + GLOO + f"    ready.set()\n    {script}")  # fmt: skip
    options = ("--nproc-per-node", 3, "--preload", "torch", "--hang-timeout", 6)  # loading torch would silence chatter
    verdict = here.launch(*options, "train.py", status=124).verdict
    assert (verdict["kind"], verdict["ranks"]) == ("hang", culprits)


def test_a_hang_after_a_thread_has_died(here):
    here.script("""
        import threading
        if RANK: threading.Thread(target=int, args=["shard"]).start(); threading.Event().wait()
        time.sleep(999)
    """)
    verdict = here.launch("--nproc-per-node", 2, "--hang-timeout", 3, "train.py", status=124).verdict
    assert (verdict["ranks"], verdict["measured"]) == ([1], False)
    assert "a thread that raised ValueError" in verdict["evidence"][0]


@pytest.mark.torch
@pytest.mark.slow
def test_ranks_behind_a_shell_that_joins_their_streams(here):
    slow_exit = "import atexit; atexit.register(lambda: (dist.destroy_process_group(), wait_for('lost')))"
    here.script(f"""{GLOO}
    if RANK: {slow_exit}; raise ValueError("bad sample")
    try: dist.all_reduce(tensor)
    finally: touch("lost")""")
    verdict = here.launch("--nproc-per-node", 2, "--no-python", "sh", "-c", "python train.py 2>&1", status=1).verdict
    assert (verdict["ranks"], verdict["measured"]) == ([1], False)
    assert verdict["summary"].endswith("raised ValueError: bad sample")


@pytest.mark.parametrize(
    ("inner", "says"),
    [
        (
            ["accelerate/accelerator.py backward", "torch/_tensor.py backward", "torch/autograd/graph.py backward"],
            "waits in backward at accelerate/accelerator.py:1",
        ),
        (
            ["torch/nn/modules/module.py _call_impl", "peft/tuners/lora.py forward", "torch/nn/functional.py linear"],
            "is in forward at peft/tuners/lora.py:1, down in torch/nn/functional.py:1",
        ),
        (["/home/data.py collate", "numpy/pad.py pad"], "is in collate at data.py:1, down in numpy/pad.py:1"),
    ],
)
def test_under_a_framework_the_place_is_not_the_line_that_starts_its_loop(inner, says):
    pairs = (each.split() for each in ["/home/train.py <module>", "transformers/trainer.py train", *inner])
    frames = tuple(Frame(os.path.join("/env/site-packages", file), "1", function) for file, function in pairs)
    assert Stack(frames, "S").describe(many=False) == says
