"""The rules that blame a full GPU on a script's variables: one that grows from step to step, or some that keep much.

They all need the rank's census (node/wire/census.py). gpu_reasons.py has the other rules, and the order of all.
"""

from __future__ import annotations

import re

from ..node.wire.census import Holder
from ..text.words import shorten, show_size
from .gpu_facts import MUCH, NOTABLE, SOME, Facts, Reason
from .gpu_figures import Figures
from .phases import Phase

CAP_THE_BATCH = (
    "Cap the sequence length, or make batches by their number of tokens. Or lower the batch size for all steps."
)
_FEW_STEPS = 3  # from this many on, a count that matches the steps is taken to be no accident


def growth(facts: Facts) -> Reason | None:
    """Find variables that have gained tensors at every step."""
    steps = facts.moment.steps or 0
    growing = [each for each in facts.census.holders if _grows(each, facts)]
    size = sum(each.size for each in growing)
    if not growing or not _matters(size, facts.figures):
        return None
    first = growing[0]
    what = f"`{_name(first)}` keeps tensors of earlier steps" if first.name else "tensors of earlier steps are kept"
    rate = f"{_describe(first)} after {steps} steps: about {show_size(first.size / steps)} more per step"
    because, fix = f"memory grows from step to step: {what}", _for_kept(first, facts)
    if facts.outruns(size / max(min(steps, first.items), 1)) and facts.moment.phase != Phase.OPTIMIZER:
        because = f"this step's batch is larger than the earlier ones, and {because}"
        fix = f"{CAP_THE_BATCH}\n{fix}"
    return Reason(because, fix, (rate,), True, tuple(growing))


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
    return (is_a_multiple or is_a_fraction) and facts.figures.request <= SOME * facts.figures.room


def _is_a_pile(holder: Holder) -> bool:
    """Tell whether a variable's size comes from its having many tensors, and not from one large one."""
    return holder.items >= _FEW_STEPS and holder.largest <= holder.size / 2


def _matters(size: float, figures: Figures) -> bool:
    """Tell whether this much is a large part of the whole, or else a part that would have met the request."""
    return size >= NOTABLE * figures.allocated or size >= max(figures.request, SOME / 2 * figures.allocated)


def growth_by_joining(facts: Facts) -> Reason | None:
    """Find a tensor that is replaced by a slightly longer one at each step, as in `all = torch.cat([all, new])`."""
    steps, request = facts.moment.steps or 0, facts.figures.request
    is_evaluation = facts.moment.phase == Phase.EVALUATION
    if steps < _FEW_STEPS and not is_evaluation:
        return None
    if not re.search(r"\b(cat|concat|concatenate|[vh]stack)\(", _last_source_line(facts)):
        return None
    for each in facts.census.holders:
        if each.name and each.size >= NOTABLE * facts.figures.allocated and 0.99 <= request / each.size <= 1.5:
            turn = "batch" if is_evaluation else "step"
            because = f"memory grows from {turn} to {turn}: `{_name(each)}` gets longer with each {turn}"
            return Reason(because, _for_kept(each, facts), (), True, (each,))
    return None


def _last_source_line(facts: Facts) -> str:
    return "".join(re.findall(r'File ".*\n +(?!File ")(\S.*)', facts.traceback)[-1:])


def evaluation_with_graphs(facts: Facts) -> Reason | None:
    census = facts.census
    if facts.moment.phase != Phase.EVALUATION or census.in_graphs < max(
        MUCH * facts.rest, SOME * facts.figures.allocated
    ):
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
    # If the graph of a backward pass goes through a layer many times, it is that of a recurrent model.
    return [
        each
        for each in facts.census.holders
        if each.name and _is_a_pile(each) and each.size >= NOTABLE * facts.figures.allocated
        if each.is_container or each.is_left_behind or facts.moment.phase != Phase.BACKWARD
    ]


def kept_tensors(facts: Facts) -> Reason | None:
    """Find a variable that keeps much, where the steps do not show that it grows: a loop's results, or a data set."""
    figures = facts.figures
    if facts.has_trained and facts.moment.phase.is_part_of_a_step and figures.request > NOTABLE * figures.room:
        return None  # earlier steps had room beside it, and so large a request points to this step's batch
    for each in _hoards(facts)[:1]:
        if not _is_a_checkpoint(each):
            return Reason(f"{_takes([each])} of it", _for_kept(each, facts), (_describe(each),), True, (each,))
    data = [each for each in large_variables(facts) if each.size > 2 * figures.request]
    if sum(each.size for each in data) > MUCH * figures.room and not any(map(_is_a_checkpoint, data[:1])):
        fix = (
            "Keep data on the CPU and move a batch at a time, and delete what is no longer needed.\n"
            "If that is one batch already, lower the batch size."
        )
        return Reason(f"{_takes(data)} of it", fix, (), True, tuple(data))
    return _kept_checkpoint(facts)


def large_variables(facts: Facts) -> list[Holder]:
    """List the variables with plain data, and no graph, that take a twentieth of the rank's tensors or more."""
    least = SOME / 2 * facts.figures.allocated
    return [each for each in facts.census.holders if each.name and not each.has_graph and each.size >= least]


def _is_a_checkpoint(holder: Holder) -> bool:
    return holder.is_a_state_dict


def _kept_checkpoint(facts: Facts) -> Reason | None:
    """Find a state dict with memory of its own, as `torch.load` onto the GPU makes, and what was loaded with it."""
    first = next(filter(_is_a_checkpoint, facts.census.holders), None)
    if first is None or facts.needed > facts.figures.room:
        return None
    name = first.name.partition("['")[0]
    size = sum(each.size for each in facts.census.holders if each.name.partition("['")[0] == name)
    if not _matters(size, facts.figures):
        return None
    whole = Holder(name, size)
    return Reason(
        f"`{_name(whole)}` keeps a checkpoint of {show_size(size)} on it",
        f'Load a checkpoint with map_location="cpu", and delete `{_name(whole)}` once load_state_dict has copied it.\n'
        "Keep any other copy of the weights on the CPU.",
        is_inferred=True,
        holders=(whole,),
    )


def growth_out_of_sight(facts: Facts) -> Reason | None:
    """Infer growth from a small request that fails late, while most memory is in no tensor that Python can reach."""
    census, figures = facts.census, facts.figures
    unseen = facts.rest - census.other
    is_late = (facts.moment.steps or 0) >= _FEW_STEPS and census.is_complete and census.parameters
    if not is_late or unseen < MUCH * figures.allocated or figures.request > SOME * figures.room:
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


# Advice and evidence


def _for_kept(holder: Holder, facts: Facts) -> str:
    where = f" in `{_name(holder)}`" if holder.name else ""
    if holder.is_a_librarys and _is_the_trainers_evaluation(facts):
        return (
            "Set eval_accumulation_steps in TrainingArguments, so that the Trainer moves its predictions to the CPU.\n"
            "Or give it a preprocess_logits_for_metrics that makes them smaller."
        )
    if holder.has_weights and not holder.has_graph:
        return f"Keep the weights{where} on the CPU or on disk, or keep fewer copies."
    if not holder.has_graph:
        if holder.is_a_librarys:
            return f"`{_name(holder)}` is a library's variable. Look for its option to keep less, or to use the CPU."
        return f"Move what is kept{where} to the CPU with .cpu(), or keep less of it."
    detach = f".item() or .detach().cpu(){where}, and not the tensor, which holds its autograd graph."
    if holder.is_left_behind or _grows(holder, facts) or facts.moment.phase == Phase.EVALUATION:
        return f"Keep {detach}\nDetach any state that is carried from one step to the next."
    return (
        "If losses are added up for one backward(), call backward() for each micro-batch instead: gradients add up.\n"
        f"If it is only for the record, keep {detach}"
    )


def _is_the_trainers_evaluation(facts: Facts) -> bool:
    return bool(re.search(r'/transformers/trainer\.py", line \d+, in (evaluation|prediction)_loop', facts.traceback))


def _name(holder: Holder) -> str:
    return shorten(holder.name, 80)


def _describe(holder: Holder) -> str:
    size = show_size(holder.size)
    if not holder.name:
        return f"{holder.items} tensors of one size take {size}" if holder.is_container else f"old graphs hold {size}"
    if not holder.is_container:
        return f"`{_name(holder)}` holds {size} in the graphs of {holder.items} forward passes"
    return f"`{_name(holder)}` has {holder.items} items, which hold {size}{' with their graphs' * holder.has_graph}"


def _takes(holders: list[Holder]) -> str:
    """Say how much some variables take together, as "`x`, `y` and `z` take 3 GiB"."""
    names = [f"`{_name(each)}`" for each in holders]
    *first, last = names if len(names) <= 5 else [*names[:4], f"{len(names) - 4} more variables"]
    size = show_size(sum(each.size for each in holders))
    return f"{', '.join(first)} and {last} take {size}" if first else f"{last} takes {size}"
