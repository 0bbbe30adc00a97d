"""The finding `not-finite`, for weights or losses that have become NaN or infinite and stay so."""

from __future__ import annotations

from collections.abc import Sequence

from ...node.wire.observations import NotFinite
from ...results import Finding
from .. import kinds
from ..stacks import name_ranks

_FROM_A_BATCH = "Look at that step's batch there, for an empty mask, a bad sample, or a log or a division of 0."
_FIRST_STEPS = 3  # too few for the training to have diverged
_FROM_THE_START = "Look for a learning rate that is far too high, a root, log or division at 0, or fp16 under Adam."
_TO_FIND_IT = {
    "": "To find the operation, run up to that step under torch.autograd.detect_anomaly().",
    "trainer": 'To find the layer, give TrainingArguments debug="underflow_overflow", in a job of one rank.',
    "lightning": "To find the operation, give the Trainer detect_anomaly=True.",
}
_IF_IT_DIVERGED = {
    "": "If the loss rose before, lower the learning rate, clip the gradients, or use bf16 in place of fp16.",
    "trainer": "If the loss rose before, lower learning_rate or max_grad_norm, or use bf16=True in place of fp16=True.",
    "lightning": 'If the loss rose before, lower the learning rate, set gradient_clip_val or precision="bf16-mixed".',
    "deepspeed": "If the loss rose before, lower the learning rate, or set gradient_clipping or bf16 in the config.",
}


def finding(entries: Sequence[NotFinite], world: int) -> Finding:
    """Word what some of a job's `world` ranks have told."""
    first = min(entries, key=lambda each: (each.what != "weights", each.step, not each.is_exact))
    everyone = sorted(rank for each in entries for rank in each.ranks)
    sources = _sources(entries, first.step)
    ranks = sorted(rank for each in sources for rank in each.ranks)
    step = min([first.step, *(each.loss_bad_at for each in entries if each.loss_bad_at)])
    evidence = []
    if first.what == "loss":
        summary = f"the loss of {name_ranks(everyone)} has been {first.defect} since step {step}"
        evidence.append("the weights are still finite, so each step is skipped, or that loss has no gradient")
        ranks = everyone if len(everyone) < world else ranks
    else:
        which = "the weights have" if first.are_many or not first.parameter else f"{first.parameter} has"
        summary = f"{which} been {first.defect} since step {first.step}{'' if first.is_exact else ' at the latest'}"
        summary += f", and it began in the loss of {name_ranks(ranks)}" if ranks else ""
        evidence += [f"such as {first.parameter}"] if first.are_many and first.parameter else []
        if not first.is_exact and first.finite_until:
            evidence.append(f"after step {first.finite_until} they were still finite")
        if step < first.step:
            evidence.append(f"a loss was not finite from step {step} on")
        elif first.is_exact and all(each.loss_good_until >= first.step for each in entries):
            evidence.append("that step's loss was still finite, so it began in the gradients or the optimizer")
    advice = [_IF_IT_DIVERGED.get(first.framework, _IF_IT_DIVERGED[""])]
    advice = [_FROM_A_BATCH] if ranks else [_FROM_THE_START] if step <= _FIRST_STEPS else advice
    advice += [_TO_FIND_IT.get(first.framework, _TO_FIND_IT[""])]
    advice += ["Checkpoints from that step on are spoilt."] if first.what == "weights" else []
    at = (sources or [first])[0].at
    return Finding(kinds.NOT_FINITE.name, summary, ranks or everyone, first.step, at, evidence, advice, measured=True)


def _sources(entries: Sequence[NotFinite], step: int) -> list[NotFinite]:
    """Return the entries of the ranks whose loss went wrong first, if all others are known to have had good ones."""
    earliest = min((each.loss_bad_at for each in entries if each.loss_bad_at), default=0)
    sources = [each for each in entries if 0 < each.loss_bad_at == earliest <= step]
    others = [each for each in entries if each.loss_bad_at != earliest]
    return sources if others and all(each.loss_good_until >= earliest for each in others) else []
