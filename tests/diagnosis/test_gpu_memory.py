"""The reason that is given for a GPU that is out of memory, by the error's figures and the rank's census."""

import pytest
from logs import verdict_of

from launcher.diagnosis import live
from launcher.node.wire.census import Census, Holder, StepsTaken
from launcher.node.wire.evidence import Evidence, Report, Thrown

GIB = 1 << 30
TORCH = "/env/site-packages/torch"
FORWARD = [f"{TORCH}/nn/modules/module.py:_call_impl", f"{TORCH}/nn/modules/linear.py:forward"]
BACKWARD = [f"{TORCH}/autograd/graph.py:_engine_run_backward", *FORWARD]
UPDATE = [f"{TORCH}/optim/adam.py:step"]


def message(request=0.5, allocated=78.0, cached=0.2, free=0.1, own=None, others=""):
    """Return torch's message for a GPU of 80 GiB. An `own` of 0 leaves this process's figure out."""
    own = 80 - free if own is None else own
    this = f"Including non-PyTorch memory, this process has {own:.2f} GiB memory in use. " if own else ""
    return (
        f"CUDA out of memory. Tried to allocate {request:.2f} GiB. GPU 0 has a total capacity of 80.00 GiB of which "
        f"{free:.2f} GiB is free. {others}{this}Of the allocated memory {allocated:.2f} GiB is allocated by PyTorch, "
        f"and {cached:.2f} GiB is reserved by PyTorch but unallocated."
    )


def process(pid, gib):
    return f"Process {pid} has {gib:.2f} GiB memory in use. "


def frames(places):
    parts = (place.rpartition(":") for place in ["/job/train.py:<module>", *places])
    return "".join(f'  File "{file}", line 1, in {function}\n' for file, _, function in parts)


def census(parameters=2, optimizer_state=4, holders=(), other=70, **more):
    sizes = {"parameters": parameters, "trainable": parameters, "optimizer_state": optimizer_state, "other": other}
    return Census(**{name: int(size * GIB) for name, size in sizes.items()}, holders=holders, **more)


def pile(items, gib=60, **more):
    return [Holder("kept", int(gib * GIB), items, is_container=True, **more)]


def cause_of(text, places, steps=None, counted=None, before=0, name="torch.OutOfMemoryError"):
    taken = None if steps is None else StepsTaken(steps, before)
    report = Report([Thrown(name, text, frames(places))], steps=taken, census=counted)
    return live.cause_of(1, Evidence(report, shimmed=True), "node1")


@pytest.mark.parametrize(
    ("text", "said", "advised"),
    [
        (message(allocated=17, own=78.05), "this process has 60.8 GiB of it outside torch's", "another library"),
        (message(allocated=17, own=18, others=process(7, 61.9)), "because another process has 61.9 GiB", "nvidia-smi"),
        (message(allocated=17, own=0, others=process(7, 61.9) + process(8, 18)), "process has 61.9 GiB", "nvidia-smi"),
        (message(allocated=17, own=0, others=process(7, 79.9)), "outside torch's allocator", "another library"),
        (message(allocated=17, own=0), "likely because another process has taken up to 62.7 GiB", "nvidia-smi"),
        (message(allocated=58, own=59, others=process(7, 20.9)), "another process has 20.9 GiB", "nvidia-smi"),
        (message(request=3, allocated=60, cached=18), "fragmented: torch holds 18 GiB", "expandable_segments"),
        (message(request=30, allocated=60, cached=18), "out of memory in the forward pass\n", "Lower the batch"),
        (message(request=512, allocated=1, free=78), "one tensor of 512 GiB is larger than the whole GPU", "shapes"),
        (
            "CUDA out of memory. Tried to allocate 1.00 GiB (GPU 0; 16.00 GiB total capacity; 9.00 GiB already "
            "allocated; 512.00 MiB free; 14.50 GiB reserved in total by PyTorch)",
            "fragmented: torch holds 5.5 GiB", "expandable_segments",
        ),
        ("CUDA out of memory. GPU 0 has a total capacity of 0 bytes of which 1.2.3 GiB is free", "pass\n", "Lower"),
    ],
)  # fmt: skip
def test_the_figures_in_a_log_show_the_reason(text, said, advised):
    verdict = verdict_of(f"Traceback (most recent call last):\n{frames(FORWARD)}torch.OutOfMemoryError: {text}\n")
    assert verdict.kind == "cuda-oom"
    assert said in verdict.summary + "\n"
    assert advised in verdict.advice[0]


@pytest.mark.parametrize(
    ("text", "places", "steps", "counted", "said"),
    [
        (message(), FORWARD, 0, census(), "step 1, because the activations"),
        (message(), FORWARD, None, census(), "forward pass, likely because the activations"),
        (message(cached=9, allocated=69), FORWARD, 0, census(), "because the activations"),
        (message(), FORWARD, 1, census(12, 24, other=40), "likely because the optimizer's state leaves too little"),
        (message(), FORWARD, 0, census(30, 0, adam_state=60 * GIB), "do not fit, whatever the batch size"),
        (message(), UPDATE, 0, census(18, 36, adam_state=36 * GIB), "no room for the update's temporary tensors"),
        (message(), FORWARD, 50, census(), "step 51, likely because this step's batch is larger"),
        (message(), FORWARD, 50, census(holders=pile(50, 0.01)), "batch is larger"),
        (message(), FORWARD, 50, census(holders=pile(51)), "grows from step to step: `kept`"),
        (message(), FORWARD, 50, census(holders=pile(403)), "grows from step to step: `kept`"),
        (message(), FORWARD, 500, census(holders=pile(50)), "grows from step to step: `kept`"),
        (message(), FORWARD, 50, census(20, 40, pile(50, 6), 18), "grows from step to step: `kept`"),
        (message(), FORWARD, 50, census(holders=pile(37, steps_spanned=36)), "grows from step to step: `kept`"),
        (message(), FORWARD, 50, census(holders=pile(37)), "`kept` has grown to 60 GiB"),
        (message(), FORWARD, 24, census(holders=pile(24, 10, steps_spanned=0.9)), "batch is larger"),
        (message(), FORWARD, 6, census(holders=pile(7, 30, largest=29 * GIB)), "batch is larger"),
        (message(0.01, 62, 16), FORWARD, None, census(holders=pile(37)), "`kept` has grown to 60 GiB"),
        (message(request=25), FORWARD, 50, census(holders=pile(200, 30)), "batch is larger"),
        (message(), BACKWARD, 0, census(holders=[Holder("loss", 60 * GIB, 500, has_graph=True)]), "the activations"),
        (message(), FORWARD, 0, census(holders=[Holder("data", 60 * GIB)]), "`data` takes 60 GiB"),
        (message(), FORWARD, 50, census(other=3), "likely because memory grows from step to step"),
        (message(), FORWARD, 50, census(other=3, weighs_graphs=False), "batch is larger"),
        (message(), FORWARD, 9, census(is_evaluating=True, in_graphs=65 * GIB), "without torch.no_grad()"),
        (message(), ["/job/train.py:validate", *FORWARD], 9, census(), "after step 9, likely because its batch"),
        (message(allocated=30, own=31), FORWARD, 0, census(is_on_anothers_gpu=True), "not this rank's own GPU"),
    ],
)  # fmt: skip
def test_the_census_shows_the_reason(text, places, steps, counted, said):
    assert said in cause_of(text, places, steps, counted).why


@pytest.mark.parametrize("is_set", [False, True])
def test_expandable_segments_are_advised_unless_they_are_set(is_set):
    cause = cause_of(message(3, 60, 18), FORWARD, 50, census(other=50, has_expandable_segments=is_set))
    assert "fragmented" in cause.why
    assert ("expandable_segments" in cause.kind.fix) != is_set


@pytest.mark.parametrize(
    ("places", "said"),
    [
        ([], "in step 111"),
        (BACKWARD, "in the backward pass of step 111"),
        ([*UPDATE, "/job/model.py:training_step"], "in the forward pass of step 111"),
        (["/job/train.py:train_and_evaluate", *FORWARD], "in the forward pass of step 111"),
        (["/job/train.py:test", "/job/train.py:train_step", *FORWARD], "in the forward pass of step 111"),
        (["/job/train.py:train", "/job/train.py:run_validation", *FORWARD], "in evaluation after step 110"),
        (["/job/train.py:save_checkpoint"], "while saving a checkpoint after step 110"),
        ([f"{TORCH}/serialization.py:load"], "while loading a checkpoint after step 110"),
        ([f"{TORCH}/optim/adagrad.py:__init__"], "while setting up the model after step 110"),
    ],
)
def test_the_phase_is_read_from_the_frames_and_the_step_counts_those_of_a_checkpoint(places, said):
    assert said in cause_of("CUDA error: out of memory", places, 10, before=100, name="RuntimeError").why


@pytest.mark.parametrize(
    ("places", "steps", "step"), [([], 6, 7), (FORWARD, 0, 1), ([], 0, None), (FORWARD, None, None)]
)
def test_any_exception_has_its_step(places, steps, step):
    assert cause_of("'label'", places, steps, name="KeyError").step == step


def test_the_step_is_read_back_from_a_printed_verdict():
    printed = (
        "launch: rank 0 on a raised KeyError\n  facts     stage=train ranks=0 step=7\n  kind      python-exception\n"
    )
    assert verdict_of(printed).step == 7
