"""The finding `replicas-differ`, from the ranks' looks at their weights and gradients.

Weights that differ are not enough, since shards, stages and local SGD differ by design. The gradients tell which case
it is. Where they are equal, the ranks average them, and so are meant to be replicas. Where they differ too, it is a
fault only if the ranks exchange nothing else that could be meant to join their work.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from typing import NamedTuple

from ...node.system.wording import first_few
from ...node.wire.observations import Pick, Traffic, Weights
from ...results import Finding
from .. import kinds
from ..stacks import name_ranks

_LOOKS_IN_A_ROW = 3
_LEAST_STEPS = 8  # without traffic, in a job that has finished
_STEPS_ALONE = 10  # that a script may take before it makes its process group
_ROUNDING = 1e-4  # weights that are this close may only have been rounded differently, as by unlike GPUs
_MOST_OPEN_LOOKS, _MOST_PARTS = 256, 4096


class Reason(NamedTuple):
    """Why replicas differ. `fixes` has the advice by framework, and under "" for any other."""

    words: str
    fixes: dict[str, str]
    is_sure: bool = False


_PAST = Reason("the model is called past its DistributedDataParallel wrapper, so gradients are never averaged", {
    "": "Call the wrapper, as in model(x), and not model.module or the module that it wraps. Move other methods into"
    " forward().",
    "trainer": "In compute_loss and training_step, call the `model` that is passed in, and not self.model.",
    "accelerate": "Call the model that accelerator.prepare() returns, and not the original or unwrap_model()'s.",
    "lightning": "Compute the loss within training_step, and with manual optimization call self.manual_backward().",
    "fabric": "Call the model that fabric.setup() returns, and not the original or its `module`.",
}, is_sure=True)  # fmt: skip
_NO_SYNC = Reason("each step's last backward pass is under no_sync, so its gradients are not averaged", {
    "": "Run the last forward and backward pass before each optimizer.step() outside no_sync().",
    "accelerate": "Use `with accelerator.accumulate(model)`, or leave no_sync() for each step's last batch.",
})  # fmt: skip
_NOT_AVERAGED = Reason("their gradients differ, although the model has a DistributedDataParallel wrapper", {
    "": "Clip or scale gradients alike in all ranks. Compute the whole loss through the wrapper, and call backward().",
})  # fmt: skip
_NO_WRAPPER = Reason("the model has no wrapper, and nothing else averages its gradients", {
    "": "Wrap it, and call what that returns: model = DistributedDataParallel(model).",
    "accelerate": "Use what accelerate returns: model, optimizer = accelerator.prepare(model, optimizer).",
    "lightning": 'Give the Trainer strategy="ddp".',
    "fabric": "Use what Fabric returns: model, optimizer = fabric.setup(model, optimizer).",
})  # fmt: skip
_DROPPED = Reason("the script has let go of the model's wrapper, so nothing averages its gradients", {
    "": "Keep the wrapper, and call that. To save or evaluate, use model.module without assigning it to model.",
})  # fmt: skip
_AVERAGED_IN_VAIN = Reason("the gradients that the script all-reduces are not those that the optimizer uses", {
    "": "All-reduce each gradient in place, and wait for that, after backward() and before optimizer.step().",
})  # fmt: skip
_NO_GROUP = Reason("the script trains without a process group, so each rank has a model of its own", {
    "": "Call torch.distributed.init_process_group() and wrap the model, or start one rank.",
    "trainer": "Without GPUs, give TrainingArguments ddp_backend=\"gloo\". Otherwise start one rank.",
    "lightning": 'Give the Trainer strategy="ddp", with devices and num_nodes as launch has them, or start one rank.',
})  # fmt: skip
_OUTSIDE = Reason("the optimizer has parameters outside the model's wrapper, whose gradients nobody averages", {
    "": "Make them part of the model before it is wrapped, or give them a wrapper of their own.",
    "accelerate": "Pass each module that has parameters to accelerator.prepare().",
})  # fmt: skip
_LATE = Reason("parameters were added or unfrozen after the model was wrapped, so DDP does not average them", {
    "": "Add and unfreeze them before wrapping the model, or wrap it anew afterwards.",
})  # fmt: skip
_UNLIKE_STEPS = Reason("the ranks do not all call optimizer.step() for the same batches", {
    "": "Skip a step in all ranks or in none: decide from a value that they have all-reduced.",
})  # fmt: skip
_SETTINGS = Reason("the ranks' optimizers have different settings", {
    "": "Step the scheduler in every rank, and give it a metric that has been all-reduced.",
}, is_sure=True)  # fmt: skip
_UNLIKE_START = Reason("they began with different weights, and only their gradients are averaged", {
    "": "Load or initialise the weights before wrapping the model, or alike in every rank, or broadcast them.",
}, is_sure=True)  # fmt: skip
_CHANGED = Reason("some ranks change their weights or their optimizer's state on their own", {
    "": "Load checkpoints, reset layers and clamp weights in every rank, and not in rank 0 alone.",
})  # fmt: skip


class _Part:
    """What is known of one part of the model. A *look* is complete once all ranks of its group have sent theirs."""

    def __init__(self) -> None:
        self.open: dict[int, list[Weights]] = defaultdict(list)  # by turn
        self._heard: Counter[int] = Counter()  # by turn, how many ranks have sent their look
        self.latest: list[Weights] = []  # the latest complete look
        self.equal_before = 0  # the last step before which the weights were equal
        self.differing: list[list[Weights]] = []  # the first and the latest few of the looks in a row that differ
        self.began_alike: bool | None = None  # the optimizers' settings were equal at the first look

    def add(self, entry: Weights) -> bool:
        """Take some ranks' look, and return whether that completes it."""
        look = self.open[entry.turn]
        look.append(entry)
        self._heard[entry.turn] += len(entry.ranks)
        if self._heard[entry.turn] < entry.group_size:
            if len(self.open) > _MOST_OPEN_LOOKS:
                del self._heard[max(self.open)], self.open[max(self.open)]
            return False
        del self._heard[entry.turn]
        self.latest = self.open.pop(entry.turn)
        if self.began_alike is None:
            self.began_alike = len({each.settings for each in look}) == 1
        if _differing(look):
            self.differing = [*self.differing[:1], *self.differing[1:][-_LOOKS_IN_A_ROW:], look]
        elif any(pick.weights for pick in entry.picks):
            self.differing, self.equal_before = [], entry.step
        return True


class ReplicaRule:
    """Compares the looks of one attempt."""

    def __init__(self) -> None:
        self._parts: dict[str, _Part] = {}
        self._traffic: dict[int, Traffic] = {}  # by rank
        self._has_a_group = False

    def hear_of_weights(self, entry: Weights) -> Finding | None:
        self._has_a_group |= entry.role != "alone"
        if entry.part not in self._parts and len(self._parts) >= _MOST_PARTS:
            return None
        part = self._parts.setdefault(entry.part, _Part())
        return self._judge(part, has_finished=False) if part.add(entry) else None

    def hear_of_traffic(self, entry: Traffic) -> None:
        self._traffic.update(dict.fromkeys(entry.ranks, entry))

    def conclude(self) -> Finding | None:
        """Judge a job that has finished, in which nothing can bring the replicas together any more."""
        found = (self._judge(part, has_finished=True) for part in self._parts.values() if part.latest)
        return next(filter(None, found), None)

    def _judge(self, part: _Part, has_finished: bool) -> Finding | None:
        look, ranks = part.latest, sorted(rank for each in part.latest for rank in each.ranks)
        if look[0].role == "alone":
            is_due = (has_finished or look[0].turn > _STEPS_ALONE) and not self._has_a_group
            # Ranks with settings of their own are the trials of a sweep.
            if not (is_due and part.began_alike):
                return None
            summary = f"{_NO_GROUP.words}, which is likely not meant"
            return Finding(kinds.REPLICAS_DIFFER.name, summary, ranks, 1, look[0].at, [], [_fix(_NO_GROUP, look[0])])
        if len(part.differing) < (_LOOKS_IN_A_ROW if not has_finished else 1 if look[0].role == "wrapped" else 2):
            return None
        reason = self._reason(part, [self._traffic.get(rank, Traffic()) for rank in ranks], has_finished)
        return reason and _finding(part, reason)

    def _reason(self, part: _Part, traffic: list[Traffic], has_finished: bool) -> Reason | None:
        look, picks = part.latest, _differing(part.latest)
        role, called = look[0].role, {each.called for each in look}
        is_quiet = all(each.sort == "nothing" for each in traffic)
        is_over = has_finished and all(each.is_last and each.steps >= _LEAST_STEPS for each in traffic)
        stays_quiet = is_quiet and (is_over or all(each.is_settled for each in traffic))
        if not any(_gradients_differ(each) for one in part.differing[-2:] for each in _picks(one)):
            are_averaged = role == "wrapped" or all(each.sort == "averages" for each in traffic)
            if are_averaged and any(map(_is_beyond_rounding, picks)):
                return _why_with_equal_gradients(part)
            if role == "wrapped" or not stays_quiet:
                return None
        if role == "bare" and all(each.is_in_each_step for each in traffic) and part.differing[0][0].turn <= 4:
            return _AVERAGED_IN_VAIN
        if role != "wrapped":
            bare = _DROPPED if look[0].wrapped_at else _NO_WRAPPER
            reason = {"bare": bare if part.began_alike else None, "outside": _OUTSIDE, "late": _LATE}[role]
            return reason if stays_quiet else None
        if "hooked" in called:
            return None
        if called & {"past", "never"}:
            return _PAST._replace(is_sure="past" in called) if is_quiet else None
        if "unsynced" in called:
            return _NO_SYNC if stays_quiet else None
        if len({each.backward_passes for each in look}) > 1:
            return _UNLIKE_STEPS
        # Once the weights differ, gradients that are averaged are still equal. So these are not.
        return _NOT_AVERAGED


def _why_with_equal_gradients(part: _Part) -> Reason:
    if any(len({each.settings for each in look}) > 1 for look in part.differing):
        return _SETTINGS
    return _UNLIKE_START if part.differing[0][0].turn == 1 else _CHANGED


def _picks(look: list[Weights]) -> list[tuple[Pick, ...]]:
    """List, for each parameter that was picked, what the ranks have seen of it."""
    return [picks for picks in zip(*(each.picks for each in look), strict=False) if all(each.weights for each in picks)]


def _differing(look: list[Weights]) -> list[tuple[Pick, ...]]:
    """List the parameters whose weights differ. Under ZeRO by hand, the ranks' optimizers hold different ones."""
    are_alike = len({tuple(pick.name for pick in each.picks) for each in look}) == 1
    return [picks for picks in _picks(look) if are_alike and len({each.weights for each in picks}) > 1]


def _gradients_differ(picks: tuple[Pick, ...]) -> bool:
    return len({each.gradient for each in picks}) > 1


def _is_beyond_rounding(picks: tuple[Pick, ...]) -> bool:
    mixes, lengths = [each.mix for each in picks], [each.length for each in picks]
    return math.hypot(max(mixes) - min(mixes), max(lengths) - min(lengths)) > _ROUNDING * max(lengths)


def _fix(reason: Reason, entry: Weights) -> str:
    return reason.fixes.get(entry.framework, reason.fixes[""])


def _finding(part: _Part, reason: Reason) -> Finding:
    look, differing, first = part.latest, _differing(part.latest), part.differing[0][0]
    by_weights: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for each in look:
        by_weights[tuple(pick.weights for pick in each.picks)] += each.ranks
    *odd, most = sorted(by_weights.values(), key=len)
    ranks = sorted(rank for each in ([*odd, most] if len(most) <= sum(map(len, odd)) else odd) for rank in each)
    # A look is taken before its step, so it shows what the steps before that have done.
    step = max(first.step - 1, 1)
    is_exact = first.turn == 1 or part.equal_before == first.step - 1
    since = "from the start" if first.turn == 1 else f"since step {step}" + ("" if is_exact else " at the latest")
    names = first_few([picks[0].name for picks in differing if picks[0].name], 3)
    checked = f"{len(differing)} of the {len(look[0].picks)} parameters that were compared differ"
    evidence = [f"before step {look[0].step}, {checked}{names and ': ' + names}"]
    evidence += [f"before step {part.equal_before} they were still equal"] * (not is_exact and part.equal_before > 0)
    if reason is _SETTINGS:
        evidence += _odd_settings(
            next(each for each in reversed(part.differing) if len({e.settings for e in each}) > 1)
        )
    evidence += [f"the wrapper is made at {look[0].wrapped_at}"] if look[0].wrapped_at else []
    witness = next((each for each in look if each.called == "past"), look[0])
    summary = f"the models of {name_ranks(ranks)} differ{' from the rest' * (len(ranks) < first.group_size)} {since}"
    summary += f"{':' if reason.is_sure else ', likely because'} {reason.words}"
    advice = [_fix(reason, witness)]
    if reason is _NO_WRAPPER or reason is _NO_SYNC:
        advice.append("If the ranks are meant to train apart, as in an ensemble or local SGD, nothing is wrong.")
    return Finding(kinds.REPLICAS_DIFFER.name, summary, ranks, step, witness.at, evidence, advice, reason.is_sure)


def _odd_settings(look: list[Weights]) -> list[str]:
    by_settings = {each.settings: min(each.ranks) for each in sorted(look, key=lambda each: -min(each.ranks))}
    counts = Counter(word for settings in by_settings for word in settings.split())
    odd = {
        rank: [word for word in each.split() if counts[word] < len(by_settings)] for each, rank in by_settings.items()
    }
    return [", and ".join(f"rank {rank} has {' '.join(odd[rank][:3]) or 'others'}" for rank in sorted(odd)[:2])]
