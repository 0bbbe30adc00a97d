"""The finding `memory-growth`, and what such growth adds to the verdict that a host has run out of memory."""

from __future__ import annotations

import dataclasses

from ...node.wire.observations import Growth
from ...results import Finding, Verdict
from ...text.words import plural, show_duration, show_size
from .. import kinds
from ..stacks import name_ranks

_IN_A_RANK = [
    "Look for a list, a dict or a metric that keeps something of each step. Keep loss.item(), and not the tensor.",
]
_IN_WORKERS = [
    "Look for a cache, a list or an open file that the dataset or collate_fn keeps for each sample.",
    "Bound that, as with lru_cache(maxsize=...). Without persistent_workers it is freed after each epoch.",
]
_EXPLAINS = 0.25  # growth explains running out if it has taken this share of what was left when it began


def finding(growth: Growth, host: str, step: int | None) -> Finding:
    left = show_duration(float(f"{growth.room / growth.rate:.2g}"))
    end = f"the limit of {show_size(growth.limit)}" if growth.limit else "the end of that host's memory"
    when = f"At step {step}" if step else "When this was found"
    summary = f"{_who_grows(growth, host)}. {when}, {end} was about {left} away"
    advice = [
        *(_IN_WORKERS if growth.in_workers else _IN_A_RANK),
        "If it is a cache that fills up in time, all is well.",
    ]
    step = max(step - growth.steps, 1) if step else None
    return Finding(kinds.MEMORY_GROWTH.name, summary, growth.ranks, step, None, [_evidence(growth)], advice)


def explains_running_out(growth: Growth) -> bool:
    grown = growth.rate * growth.seconds
    return grown >= _EXPLAINS * (grown + growth.room)


def explained(verdict: Verdict, growth: Growth, host: str) -> Verdict:
    """Have a verdict that memory ran out name the ranks whose memory grew. The OOM killer may have taken another."""
    is_another = verdict.rank not in growth.ranks
    return dataclasses.replace(
        verdict, summary=f"{verdict.summary}, because {_who_grows(growth, host, 'grew')}", ranks=growth.ranks,
        rank=growth.ranks[0] if is_another else verdict.rank, host=host, hosts=[host],
        evidence=[_evidence(growth), *verdict.evidence],
        advice=[*(_IN_WORKERS if growth.in_workers else _IN_A_RANK), "More memory would only put this off."],
    )  # fmt: skip


def _who_grows(growth: Growth, host: str, verb: str = "grows") -> str:
    who = f"{'the workers of ' * growth.in_workers}{name_ranks(growth.ranks)} on {host}"
    rate = f"{show_size(growth.rate)}/s" if growth.rate >= 1 << 20 else f"{show_size(60 * growth.rate)}/min"
    return f"the memory of {who} {verb} by {rate}{' in all' * (len(growth.ranks) > 1)}"


def _evidence(growth: Growth) -> str:
    each_step = show_size(growth.rate * growth.seconds / max(growth.steps, 1) / len(growth.ranks))
    period = f"{show_duration(growth.seconds)} and {plural(growth.steps, 'step')}"
    return f"it rose steadily for {period}, by {each_step} a step and rank, to {show_size(growth.size)} in the largest"
