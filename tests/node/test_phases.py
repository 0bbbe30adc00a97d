"""Which phase of training, and which place, a stack stands for. Each stack is made of real frames."""

import os
import sys

import pytest

from launcher.node.rank.phases import StackReader

SITE = "/env/site-packages/"
MODEL, FETCH = "torch/nn/modules/module.py _call_impl", "torch/utils/data/dataloader.py __next__"
SAVE, BARRIER = "torch/serialization.py save", "torch/distributed/distributed_c10d.py barrier"


def sight(*frames, loop=(), saver=None):
    """Read a stack with these files and functions, outermost first. A file that begins with ./ is the user's."""
    call = lambda: StackReader().read(sys._getframe(1), frozenset(loop), saver, below="sight")  # noqa: E731
    for file, function in (each.split() for each in reversed(frames)):
        names = {"inner_call": call}
        source = f"def {function}():\n    return inner_call()"
        exec(compile(source, file[1:] if file.startswith("./") else os.path.join(SITE, file), "exec"), names)
        call = names[function]
    return call()


@pytest.mark.parametrize(
    ("frames", "phase"),
    [
        ([FETCH, "./d.py __getitem__", MODEL, "torchvision/transforms.py forward"], "data"),
        (["torch/optim/adam.py step", "./t.py closure", FETCH], "data"),
        (["accelerate/data_loader.py __iter__", BARRIER], "data"),
        (["./t.py get_batch", "numpy/memmap.py __new__"], "data"),
        (["./t.py get_batch", MODEL, "./t.py forward"], "compute"),
        (["./t.py train", "/lib/python3.11/queue.py get"], "data"),
        (["./t.py train", "wandb/log.py log", "/lib/python3.11/queue.py get"], "other"),
        (["transformers/trainer_callback.py call_event", "./t.py on_save", "numpy/io.py write"], "checkpoint"),
        (["./t.py train", SAVE], "checkpoint"),
        (["transformers/trainer.py _save_checkpoint", BARRIER], "checkpoint"),
        (["./t.py save", "numpy/io.py write"], "checkpoint"),
        (["transformers/trainer.py _maybe_log_save_evaluate", "numpy/io.py write"], "other"),
        ([MODEL, "./t.py checkpoint", "./t.py block"], "compute"),
        ([MODEL, "torch/utils/checkpoint.py checkpoint"], "compute"),
        (
            ["torch/distributed/distributed_c10d.py all_gather_object", "torch/storage.py __reduce__", SAVE],
            "communication",
        ),
        ([MODEL, "torch/distributed/fsdp/hooks.py unshard", BARRIER], "communication"),
        ([MODEL, "torch/_dynamo/convert_frame.py compile"], "other"),
    ],
)
def test_the_phase(frames, phase):
    assert sight(*frames).phase == phase


def test_the_training_loop_is_not_judged_by_its_name():
    frames = "./t.py train_and_save_model", "numpy/io.py write"
    assert sight(*frames, loop=[("/t.py", "train_and_save_model")]).phase == "other"


def test_a_function_that_has_called_torch_save_goes_on_saving():
    frames = "./t.py hand_over", "numpy/io.py write"
    assert (sight(*frames).phase, sight(*frames, saver=("/t.py", "hand_over")).phase) == ("other", "checkpoint")


@pytest.mark.parametrize(
    ("below", "at"),
    [
        (
            [MODEL, "transformers/models/gpt2.py forward", "torch/nn/functional.py linear"],
            "transformers/models/gpt2.py:2",
        ),
        (["./t.py compute_loss", MODEL, "transformers/models/gpt2.py forward"], "t.py:2 in compute_loss"),
        (
            ["./t.py training_step", "transformers/trainer.py training_step", "x/y.py wrapper"],
            "transformers/trainer.py:2",
        ),
    ],
)
def test_the_place_under_a_framework(below, at):
    assert sight("./t.py main", "transformers/trainer.py train", *below).at.startswith(at)


def test_a_deep_stack_keeps_both_ends_and_odd_names_stay_one_frame():
    frames = sight("./a;b.py main", *["./t.py recurse"] * 80, "./t.py last").stack.split(";")
    assert (len(frames), frames[0], frames[-1], "..." in frames) == (40, "a,b.py:2 in main", "t.py:2 in last", True)
