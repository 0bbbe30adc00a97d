"""The reasons for which a GPU runs out of memory, each with its rule and its advice. gpu_memory.py asks here.

The error's own figures (gpu_figures.py) show another process and fragmentation, also in a saved log. In a live job the
rank adds a *census* of its tensors (node/wire/census.py), which tells the model from its activations, and from a
variable that keeps growing. Each rule looks for one reason, and `reason_for` has their order.
"""

from __future__ import annotations

import re
from typing import NamedTuple

from ..node.wire.census import Census, Holder
from ..text.words import shorten, show_size
from .gpu_figures import Figures
from .phases import Moment, Phase

_MUCH, _NOTABLE, _SOME = 0.5, 0.25, 0.1  # shares of the GPU, or of what the rank's tensors take
_USUAL_OVERHEAD = 2 << 30  # what CUDA and NCCL may take in any process
# Tensors of 1 to 10 MiB share segments of this size, and may leave a third of each unused however they come and go.
# See `large_segment_size` in c10/core/AllocatorConfig.h.
_SHARED_SEGMENT = 20 << 20
_FEW_STEPS = 3  # from this many on, a count that matches the steps is taken to be no accident

_LOOK_FOR_OTHERS = (
    "Look with nvidia-smi for another process on that GPU, and check that each rank picks its GPU by LOCAL_RANK."
)
_PICK_A_GPU = (
    'Call torch.cuda.set_device(int(os.environ["LOCAL_RANK"])) before anything uses CUDA, and load checkpoints with '
    'map_location="cpu".\nStart no more ranks on a host than it has GPUs.'
)
_EXPAND = "Against fragmentation, run with PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True in the environment."
_SMALLER_BATCH = (
    "Lower the batch size or sequence length, and accumulate gradients to make up for it.\n"
    "Or use activation checkpointing, or mixed precision."
)


class Facts(NamedTuple):
    """All that is known of one out-of-memory error."""

    figures: Figures
    moment: Moment
    census: Census  # an empty and incomplete one, if the rank took none
    traceback: str

    @property
    def model_state(self) -> int:
        census = self.census
        return census.parameters + census.gradients + census.buckets + census.optimizer_state

    @property
    def needed(self) -> int:
        """Return what the model takes once it is all on the GPU, with all its gradients and optimizer state."""
        census, phase = self.census, self.moment.phase
        trains = phase.is_part_of_a_step and (self.moment.steps is not None or phase != Phase.FORWARD)
        parameters = census.parameters + (census.parameters_on_the_cpu if phase == Phase.SET_UP else 0)
        gradients = max(census.gradients, census.trainable if trains else 0)
        return parameters + census.buckets + gradients + max(census.optimizer_state, census.adam_state)

    @property
    def has_census(self) -> bool:
        return self.census.is_complete or bool(self.census.parameters)

    @property
    def has_trained(self) -> bool:
        """Tell whether a whole step has fitted. The first does not count, as it begins without optimizer state."""
        return (self.moment.steps or 0) >= 2


class Reason(NamedTuple):
    """Why the GPU is full. `because` continues the verdict's sentence."""

    because: str
    fix: str
    evidence: tuple[str, ...] = ()
    is_inferred: bool = False
    holders: tuple[Holder, ...] = ()  # the variables that it blames


def reason_for(facts: Facts) -> Reason | None:
    """Return the reason of the first rule that finds one. Those that leave the least doubt come first."""
    rules = (
        _request_exceeds_the_gpu, _others_have_much, _used_outside_torch, _growth, _growth_by_joining,
        _others_have_enough, _evaluation_with_graphs, _much_fragmentation, _outside_training, _kept_tensors,
        _growth_out_of_sight, _larger_batch, _model_state, _activations, _fragmentation,
    )  # fmt: skip
    return next(filter(None, (rule(facts) for rule in rules)), None)


def without_figures(moment: Moment, census: Census | None) -> Reason | None:
    """Find the reason for an error that has no figures, as those of CUDA itself and of cuBLAS have not."""
    if moment.phase == Phase.STARTING and not (census and census.parameters + census.other > _USUAL_OVERHEAD):
        return Reason("something else had taken it", _LOOK_FOR_OTHERS)
    return (
        Reason("the model is too large for it", _for_a_model(None), (), True) if moment.phase == Phase.SET_UP else None
    )


# The rules that need only the error's figures


def _request_exceeds_the_gpu(facts: Facts) -> Reason | None:
    figures = facts.figures
    if figures.request <= figures.total or facts.moment.phase in (Phase.SET_UP, Phase.LOADING):
        return None
    because = f"one tensor of {show_size(figures.request)} is larger than the whole GPU"
    fix = "Check the shapes at that line. Lower the batch size or sequence length, or compute it in chunks."
    late = ("earlier steps fitted, so this batch is likely larger than theirs",) if facts.has_trained else ()
    return Reason(because, fix, (*_batch(facts), *(late if facts.moment.phase.is_part_of_a_step else ())))


def _others_have_much(facts: Facts) -> Reason | None:
    return _others_have(facts, _MUCH)


def _others_have_enough(facts: Facts) -> Reason | None:
    """Blame processes that have less than half of the GPU, if the request would have been met without them."""
    figures = facts.figures
    is_known = bool(figures.processes) or figures.others > _USUAL_OVERHEAD * (1 if figures.own is not None else 4)
    would_fit = figures.request <= figures.free + figures.others and facts.needed <= figures.room + figures.others
    return _others_have(facts, 0.15) if is_known and would_fit else None


def _others_have(facts: Facts, share: float) -> Reason | None:
    figures, census = facts.figures, facts.census
    is_held_by_its_limit = figures.allowed is not None and figures.request <= figures.free
    if figures.others < share * figures.total or is_held_by_its_limit:
        return None
    size = show_size(figures.others)
    largest = sorted(figures.processes.items(), key=lambda pair: -pair[1])[:4]
    listed = ", ".join(
        f"pid {pid}{' (a rank of this job)' if pid in census.fellow_ranks else ''} has {show_size(used)}"
        for pid, used in largest
    )
    evidence = (listed,) if listed else ()
    of_ranks = sum(figures.processes.get(pid, 0) for pid in census.fellow_ranks)
    if of_ranks >= figures.others / 2:
        return Reason(
            f"other ranks of this job use the same GPU, and have {show_size(of_ranks)}", _PICK_A_GPU, evidence
        )
    if census.is_on_anothers_gpu and not census.fellow_ranks:
        fix = f"{_PICK_A_GPU}\n{_LOOK_FOR_OTHERS}"
        return Reason(f"it is not this rank's own GPU, and other processes have {size} of it", fix, evidence, True)
    if figures.own is None:
        return Reason(f"another process has taken up to {size} of it", _LOOK_FOR_OTHERS, evidence, is_inferred=True)
    who = "other processes have" if len(figures.processes) > 1 else "another process has"
    return Reason(f"{who} {size} of it", _LOOK_FOR_OTHERS, evidence)


def _used_outside_torch(facts: Facts) -> Reason | None:
    figures = facts.figures
    if figures.outside_torch < max(_NOTABLE * figures.total, _USUAL_OVERHEAD):
        return None
    return Reason(
        f"this process has {show_size(figures.outside_torch)} of it outside torch's allocator",
        "Look for another library in the script that takes GPU memory, such as JAX, TensorFlow, CuPy or an inference "
        "engine, and limit its share.\nNCCL also takes some for each process group.",
    )


def _much_fragmentation(facts: Facts) -> Reason | None:
    """Put fragmentation before other reasons only where it is severe, since any full GPU has some."""
    figures = facts.figures
    share = 1 / 3 if figures.request <= _SHARED_SEGMENT else 1 / 5
    is_severe = figures.cached >= max(share * figures.room, figures.request)
    return _fragmentation(facts) if is_severe and facts.needed <= figures.room else None


def _fragmentation(facts: Facts) -> Reason | None:
    figures = facts.figures
    if not _is_fragmented(figures):
        return None
    because = (
        f"its memory is fragmented: torch holds {show_size(figures.cached)} unused, but no piece of "
        f"{show_size(figures.request)}"
    )
    if facts.census.has_expandable_segments:
        fix = "Pad batches to a few fixed shapes, or lower the batch size. Each stream and CUDA graph has its own pool."
        return Reason(because, fix, ("the allocator's segments are expandable already",))
    return Reason(because, f"{_EXPAND}\nIf that is not enough, pad batches to a few fixed shapes, or use smaller ones.")


def _is_fragmented(figures: Figures) -> bool:
    """Tell whether the allocator holds much unused, and the request would fit if that were in one piece."""
    return figures.cached >= _SOME * figures.room and 0 < figures.request <= figures.room - figures.allocated


def _outside_training(facts: Facts) -> Reason | None:
    """Find the reason in what the script was doing: loading, saving, or setting up the model."""
    census, figures = facts.census, facts.figures
    if facts.moment.phase == Phase.LOADING:
        fix = 'Load it with map_location="cpu", and delete it once load_state_dict has copied it.'
        return Reason("the checkpoint is loaded onto the GPU", f"{fix}\n{_for_a_model(census)}", is_inferred=True)
    if facts.moment.phase == Phase.SAVING:
        fix = "Copy each tensor to the CPU as it is saved, or save shards with torch.distributed.checkpoint."
        return Reason("saving makes a copy of the state on the GPU", fix, is_inferred=True)
    if facts.moment.phase != Phase.SET_UP:
        return None
    if "/torch/nn/parallel/distributed.py" in facts.traceback:
        return Reason("DDP's buckets for the gradients do not fit beside the parameters", _for_model_state(census))
    waiting = census.parameters_on_the_cpu
    evidence = (f"another {show_size(waiting)} of parameters were still on the CPU",) if waiting else ()
    is_seen = census.parameters + waiting >= _MUCH * figures.allocated and census.is_complete
    return Reason("the model's parameters do not fit", _for_a_model(census), evidence, is_inferred=not is_seen)


# The rules that need the census


def _growth(facts: Facts) -> Reason | None:
    """Find variables that have gained tensors at every step."""
    steps = facts.moment.steps or 0
    growing = [each for each in facts.census.holders if _grows(each, facts)]
    size = sum(each.size for each in growing)
    if not growing or not _matters(size, facts.figures):
        return None
    first = growing[0]
    what = f"`{_name(first)}` keeps tensors of earlier steps" if first.name else "tensors of earlier steps are kept"
    rate = f"{_describe(first)} after {steps} steps: about {show_size(first.size / steps)} more at each"
    return Reason(f"memory grows from step to step: {what}", _for_kept(first), (rate,), True, tuple(growing))


def _grows(holder: Holder, facts: Facts) -> bool:
    """Tell whether a variable has tensors of many steps: by their graphs' ages, or else by their number."""
    if holder.steps_spanned is not None:
        return holder.steps_spanned >= 1.5  # what one step has made spans less than 1
    steps = facts.moment.steps or 0
    if steps < _FEW_STEPS or not _is_a_pile(holder) or facts.moment.phase == Phase.EVALUATION:
        return False
    if abs(holder.items - steps) <= 1:  # the step under way may have added its own
        return True
    # Several items at each step, or one at every few steps, may be chance. A large request then points to the batch.
    each_step = holder.items // steps
    is_a_multiple = 0 < each_step <= 64 and holder.items % steps <= min(each_step, steps // 4)
    is_a_fraction = any(abs(holder.items - steps / period) <= 1 for period in (2, 4, 5, 10, 20, 25, 50, 100))
    return (is_a_multiple or is_a_fraction) and facts.figures.request <= _SOME * facts.figures.room


def _is_a_pile(holder: Holder) -> bool:
    """Tell whether a variable's size comes from its having many tensors, and not from one large one."""
    return holder.items >= _FEW_STEPS and holder.largest <= holder.size / 2


def _matters(size: float, figures: Figures) -> bool:
    """Tell whether this much is a large part of the whole, or else a part that would have met the request."""
    return size >= _NOTABLE * figures.allocated or size >= max(figures.request, _SOME / 2 * figures.allocated)


def _growth_by_joining(facts: Facts) -> Reason | None:
    """Find a tensor that is replaced by a slightly longer one at each step, as in `all = torch.cat([all, new])`."""
    steps, request = facts.moment.steps or 0, facts.figures.request
    if steps < _FEW_STEPS or not re.search(r"\b(cat|concat|concatenate|[vh]stack)\(", _last_source_line(facts)):
        return None
    for each in facts.census.holders:
        if each.name and each.size >= _NOTABLE * facts.figures.allocated and 0.99 <= request / each.size <= 1.5:
            because = f"memory grows from step to step: `{_name(each)}` is made longer at each"
            return Reason(because, _for_kept(each), (), True, (each,))
    return None


def _last_source_line(facts: Facts) -> str:
    return "".join(re.findall(r'File ".*\n +(.*)', facts.traceback)[-1:])


def _evaluation_with_graphs(facts: Facts) -> Reason | None:
    census = facts.census
    rest = facts.figures.allocated - facts.model_state
    if facts.moment.phase != Phase.EVALUATION or census.in_graphs < max(_MUCH * rest, _SOME * facts.figures.allocated):
        return None
    keepers = tuple(each for each in _hoards(facts) if each.has_graph)[:1]
    return Reason(
        "it runs without torch.no_grad(), and so keeps its activations",
        "Evaluate under `with torch.no_grad():` or torch.inference_mode(). model.eval() leaves autograd on.",
        (f"autograd's graphs hold {show_size(census.in_graphs)}", *map(_describe, keepers)),
        is_inferred=True,
        holders=keepers,
    )


def _hoards(facts: Facts) -> list[Holder]:
    """List the variables that keep a large part of the memory in many tensors, or in the graphs of many passes."""
    # In a backward pass, a graph that goes through a layer many times is that of a recurrent model.
    return [
        each
        for each in facts.census.holders
        if each.name and _is_a_pile(each) and each.size >= _NOTABLE * facts.figures.allocated
        if each.is_container or facts.moment.phase != Phase.BACKWARD
    ]


def _kept_tensors(facts: Facts) -> Reason | None:
    """Find a variable that keeps much, where the steps do not show that it grows: a loop's results, or a data set."""
    figures = facts.figures
    if facts.has_trained and facts.moment.phase.is_part_of_a_step and figures.request > _NOTABLE * figures.room:
        return None  # earlier steps had room beside it, and so large a request points to this step's batch
    if hoards := _hoards(facts):
        first = hoards[0]
        because = f"`{_name(first)}` has grown to {show_size(first.size)}"
        return Reason(because, _for_kept(first), (_describe(first),), True, (first,))
    for each in facts.census.holders[:1]:
        is_data = each.name and not each.has_graph and each.size > max(_MUCH * figures.room, 2 * figures.request)
        if is_data:
            fix = "Keep it on the CPU and move a batch at a time, or delete it once it is no longer needed."
            return Reason(f"`{_name(each)}` takes {show_size(each.size)} of it", fix, (), True, (each,))
    return None


def _growth_out_of_sight(facts: Facts) -> Reason | None:
    """Infer growth from a small request that fails late, while most memory is in no tensor that Python can reach."""
    census, figures = facts.census, facts.figures
    unseen = figures.allocated - facts.model_state - census.other
    is_late = (facts.moment.steps or 0) >= _FEW_STEPS and census.is_complete and census.parameters
    if not is_late or unseen < _MUCH * figures.allocated or figures.request > _SOME * figures.room:
        return None
    # A variable with the graphs of many steps gets this far if torch does not show what a graph has saved.
    graphs = [each for each in census.holders if each.has_graph and _grows(each, facts)]
    if not graphs and (facts.moment.phase == Phase.BACKWARD or not census.weighs_graphs):
        return None  # what is unseen may be this step's activations, which a backward pass lets go of as it fails
    fix = (
        "Look for what is kept from each step: a loss or an output with its graph, or the handle of an asynchronous "
        "collective.\nIf nothing is, this batch is larger than the earlier ones: cap its length."
    )
    evidence = [f"{show_size(unseen)} is in no tensor that the script's variables show"]
    evidence += [f"`{_name(each)}` keeps the graphs of earlier steps" for each in graphs[:1] if each.name]
    return Reason("memory grows from step to step", fix, tuple(evidence), is_inferred=True)


def _larger_batch(facts: Facts) -> Reason | None:
    if not facts.has_trained or facts.moment.phase not in (Phase.FORWARD, Phase.BACKWARD, Phase.UNKNOWN):
        return None
    if not facts.has_census:
        return None
    fitted = f"{facts.moment.steps} steps had fitted, and no variable was found to grow with them"
    return Reason(
        "this step's batch is larger than the earlier ones, and its activations do not fit",
        "Cap the sequence length, or make batches by their number of tokens. Or lower the batch size for all steps.",
        (fitted, *_batch(facts)),
        is_inferred=True,
    )


def _model_state(facts: Facts) -> Reason | None:
    """Find that the parameters, their gradients and the optimizer's state leave too little room, whatever the batch."""
    census, figures, phase = facts.census, facts.figures, facts.moment.phase
    if phase == Phase.EVALUATION or not (census.parameters or phase == Phase.OPTIMIZER):
        return None
    needed, state = facts.needed, census.optimizer_state or census.adam_state
    evidence: tuple[str, ...] = ()
    if needed > 1.05 * facts.model_state:
        evidence = (
            f"with all gradients{' and optimizer state' if state else ''}, the model needs {show_size(needed)}",
        )
    if phase == Phase.OPTIMIZER:
        if census.is_complete and needed < _NOTABLE * figures.allocated:
            return None
        if needed < figures.room and census.optimizer_state >= census.adam_state > 0:
            fix = f"Give the optimizer fused=True or foreach=False, which need less room.\n{_for_model_state(census)}"
            return Reason("the optimizer's state leaves no room for the update's temporary tensors", fix, evidence)
        because = "the optimizer's state does not fit beside the parameters and gradients"
        return Reason(because, _for_model_state(census), evidence, is_inferred=not census.is_complete)
    if needed > figures.room:
        parts = "parameters, gradients and optimizer state" if state else "parameters and their gradients"
        return Reason(f"the {parts} do not fit, whatever the batch size", _for_model_state(census), evidence)
    if facts.model_state >= 2 / 3 * (figures.allocated + figures.request):
        parts = "parameters and optimizer state" if census.optimizer_state else "parameters"
        fix = f"{_for_model_state(census)}\nA smaller batch may be enough, too."
        return Reason(f"the model's {parts} leave too little room for a step", fix, evidence)
    if facts.moment.steps == 1 and census.optimizer_state >= _NOTABLE * (figures.allocated + figures.request):
        fix = f"{_for_model_state(census)}\nA smaller batch may be enough, too."
        evidence += ("the first step fitted, since the optimizer makes its state only at the end of that",)
        return Reason("the optimizer's state leaves too little room for the activations", fix, evidence, True)
    return None


def _activations(facts: Facts) -> Reason | None:
    census, phase = facts.census, facts.moment.phase
    if phase == Phase.EVALUATION:
        fix = "Lower the batch size for evaluation, and move its results to the CPU as they come."
        if not facts.has_census:
            because = "it runs without torch.no_grad(), or its batch is too large"
            return Reason(because, f"Check that it runs under torch.no_grad().\n{fix}", is_inferred=True)
        return Reason("its batch is too large", fix, _batch(facts), is_inferred=True)
    is_in_a_pass = phase in (Phase.FORWARD, Phase.BACKWARD) or census.in_graphs >= _NOTABLE * facts.figures.allocated
    if not facts.has_census or not is_in_a_pass:
        return None
    # Without a count of steps, this may as well be the end of a growth that the census did not see.
    is_seen = census.is_complete and facts.moment.steps is not None
    return Reason("the activations of this batch do not fit", _SMALLER_BATCH, _batch(facts), is_inferred=not is_seen)


# Advice


def _for_a_model(census: Census | None) -> str:
    if census and census.is_sharded:
        return "Shard the model over more GPUs, or offload it to the CPU."
    return (
        "Shard the model over the GPUs with FSDP or ZeRO-3, and build it on the meta device or the CPU until then.\n"
        "Or load it in bfloat16, or quantized."
    )


def _for_model_state(census: Census) -> str:
    shard = "Shard the parameters, gradients and optimizer state over the GPUs, with FSDP or ZeRO."
    lines = ["Shard over more GPUs, or offload to the CPU." if census.is_sharded else shard]
    lines.append("Or use an optimizer with less state (8-bit Adam, Adafactor), or train fewer parameters (LoRA).")
    if census.buckets and census.gradients:
        lines.append(f"DDP's gradient_as_bucket_view=True saves {show_size(census.buckets)}.")
    return "\n".join(lines)


def _for_kept(holder: Holder) -> str:
    where = f" in `{_name(holder)}`" if holder.name else ""
    if holder.has_graph:
        return (
            f"Keep .item() or .detach().cpu(){where}, and not the tensor, which holds its autograd graph.\n"
            "Detach any state that is carried from one step to the next."
        )
    return f"Move what is kept{where} to the CPU with .cpu(), or keep less of it."


def further_advice(figures: Figures, census: Census | None) -> list[str]:
    """Return what may help besides, whichever reason was found."""
    advice = []
    if _is_fragmented(figures) and not (census and census.has_expandable_segments):
        advice.append(_EXPAND)
    if census and census.fellow_ranks:
        advice.append(_PICK_A_GPU.splitlines()[0])
    if figures.allowed is not None and figures.request <= figures.free:
        advice.append("The GPU had room, so a higher set_per_process_memory_fraction may be enough.")
    return advice


# Evidence


def _name(holder: Holder) -> str:
    return shorten(holder.name, 80)


def _describe(holder: Holder) -> str:
    size = show_size(holder.size)
    if not holder.name:
        return f"{holder.items} tensors of one size take {size}" if holder.is_container else f"old graphs hold {size}"
    if not holder.is_container:
        return f"`{_name(holder)}` holds {size} in the graphs of {holder.items} forward passes"
    return f"`{_name(holder)}` has {holder.items} items, which hold {size}{' with their graphs' * holder.has_graph}"


def _batch(facts: Facts) -> tuple[str, ...]:
    return (f"the model's input has the shape {' and '.join(facts.census.batch)}",) if facts.census.batch else ()
