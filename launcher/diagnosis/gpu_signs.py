"""The signs that a rank's GPU has stopped, in a job that waits under NCCL. `holdups.py` asks here.

Apart from what the driver says, a sign counts only if it sets a few ranks apart from others that are waiting too.
"""

from __future__ import annotations

from collections.abc import Collection

from ..node.wire.progress import Call
from . import groups
from .outcome import Outcome

# The collectives that no rank can complete until every rank has done its part, unlike a broadcast.
_NEED_EVERY_RANK = ("all_reduce", "allreduce", "all_gather", "allgather", "reduce_scatter", "all_to_all", "barrier")
_FULL_LOAD = 0.9


def find(ranks: Collection[Outcome], waiting: Collection[Outcome], absent: Collection[Outcome]) -> dict[Outcome, str]:
    """Return the ranks whose GPU has stopped, each with the rest of a sentence that gives the best sign of that.

    `waiting` are the ranks that wait for their GPUs, and `absent` those that have not made a call.
    """
    found: dict[Outcome, str] = {}
    before = [each for each in waiting if each.trace and each.trace.gpu_is_before_its_calls]
    if len(before) <= len(waiting) / 2:
        found |= dict.fromkeys(before, "had enqueued its calls, and its GPU had not started them")
    if len(left_behind := _left_behind(ranks)) <= len(ranks) / 2:
        found |= left_behind
    answers = {each: each.trace.gpu_answers if each.trace else None for each in ranks}
    # A GPU that waits in NCCL runs a kernel, and so looks fully loaded.
    loads = {each: each.gpu.load for each in waiting if each.gpu and each.gpu.load is not None}
    idle = [each for each, load in loads.items() if not load and not answers[each]]
    if not absent and len(idle) <= sum(load > _FULL_LOAD for load in loads.values()):
        found |= dict.fromkeys(idle, "had calls open on a GPU that was idle, while the others were at full load")
    silent = [each for each, answer in answers.items() if answer is False and (each in absent or not absent)]
    if len(silent) <= sum(bool(answers[each]) for each in waiting):
        found |= dict.fromkeys(silent, "had a GPU that did not answer a test, while the others did")
    for each in ranks:
        if each.trace and each.trace.gpu_error:
            found[each] = f"got an error from its GPU: {each.trace.gpu_error}"
        # A GPU may work on with an ailment, so one that does is not blamed beside a rank that is absent.
        if each.gpu and each.gpu.ailment and (each in absent or not absent or answers[each] is False):
            found[each] = f"had GPU {each.gpu.device}, of which nvidia-smi or the kernel says: {each.gpu.ailment}"
    return found


def is_by_the_driver(outcome: Outcome) -> bool:
    """Tell whether the driver itself reports a fault of this rank's GPU, which is then no guess."""
    return bool((outcome.gpu and outcome.gpu.ailment) or (outcome.trace and outcome.trace.gpu_error))


def needs_every_rank(operation: str) -> bool:
    return any(name in operation.lower() for name in _NEED_EVERY_RANK)


def _left_behind(ranks: Collection[Outcome]) -> dict[Outcome, str]:
    """Return the ranks with an open collective that another has completed, as after an error on their GPU."""
    traces = {each: each.trace for each in ranks if each.trace}
    furthest: dict[str, int] = {}
    for trace in traces.values():
        for group in trace.groups:
            furthest[group.name] = max(group.completed, furthest.get(group.name, -1))
    found = {}
    for outcome, trace in traces.items():
        open_groups = {group.name: group for group in trace.groups if group.is_open}
        for call in reversed(trace.calls):
            if call.group in open_groups and _never_ended(call) and call.number <= furthest[call.group]:
                name = groups.describe(open_groups[call.group])
                found[outcome] = f"never completed collective {call.number} of {name}, which others did"
    return found


def _never_ended(call: Call) -> bool:
    return needs_every_rank(call.operation) and not (call.complete or call.has_left_the_gpu)
