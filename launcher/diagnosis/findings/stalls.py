"""The finding `stall`, for a job that makes no progress but has not failed: which ranks hold up the others, and where.

`control/stages/pace_watch.py` collects the ranks' stacks and calls this. It uses the same reasoning as the verdict for
a hang.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...results import Finding
from .. import absence, collectives, kinds, stacks, stuck_gpus, wording
from ..frames import telling_place
from ..outcome import Outcome, RunEvidence


def finding(lead: str, outcomes: Sequence[Outcome], step: int | None, only_a_mismatch: bool) -> Finding | None:
    """Return a finding that begins with `lead`. With `only_a_mismatch`, ranks have to disagree on a collective."""
    run = RunEvidence(outcomes)
    if mismatch := collectives.find_mismatch(outcomes, has_failed=False):
        summary = f"{lead}: {wording.of_a_mismatch(mismatch, run)}{f', at {mismatch.at}' if mismatch.at else ''}"
        ranks, advice = [each.rank for each in mismatch.culprits], kinds.COLLECTIVE_MISMATCH.advice
        return Finding(kinds.STALL.name, summary, ranks, step, mismatch.at or None, [], advice, mismatch.sure)
    if only_a_mismatch:
        return None
    alive = [each for each in outcomes if each.stack]
    holdup = absence.among(outcomes)
    culprits, sure = holdup.culprits, holdup.sure
    lines = stacks.summarise({each.rank: each.stack for each in alive if each.stack}, most=4)
    if early := [each for each in outcomes if each.finished]:
        lines.append(f"{stacks.name_ranks(each.rank for each in early)} had exited with status 0")
    holds = "hold" if culprits[1:] else "holds"
    who = [f"{wording.name(culprits, run)} {'' if sure else 'likely '}{holds} up the others"] if culprits else []
    if holdup.gpus:
        who += holdup.evidence[:1]
    elif holdup.all_have_arrived:
        who.append(stuck_gpus.STUCK_CALL_SO_FAR)
    summary, ranks = f"{lead}: {'; '.join([*who, *lines])}", [each.rank for each in culprits]
    is_in_its_code = bool(culprits) and not holdup.gpus
    frame = telling_place(culprits[0].stack.frames) if is_in_its_code and culprits[0].stack else None
    at = str(frame) if frame else None
    advice = kinds.STALL.advice if is_in_its_code else []
    return Finding(kinds.STALL.name, summary, ranks, step, at, [], advice, measured=bool(culprits) and sure)
