"""Wording the warning for a job that has stalled, but has not failed: which ranks hold up the others, and where.

`control/stages/warning.py` collects the ranks' stacks and calls this. It uses the same reasoning as the verdict for a
hang.
"""

from __future__ import annotations

from collections.abc import Sequence

from . import absence, collectives, stacks, stuck_gpus, wording
from .outcome import Outcome, RunEvidence


def warning(outcomes: Sequence[Outcome], only_a_mismatch: bool) -> str:
    """Return the text. With `only_a_mismatch`, it is empty unless the ranks disagree on a collective."""
    run = RunEvidence(outcomes)
    if mismatch := collectives.find_mismatch(outcomes, has_failed=False):
        at = f", at {mismatch.at}" if mismatch.at else ""
        return f"{wording.of_a_mismatch(mismatch, run)}{at}"
    if only_a_mismatch:
        return ""
    alive = [each for each in outcomes if each.stack]
    holdup = absence.among(outcomes)
    culprits, sure = holdup.culprits, holdup.sure
    lines = stacks.summarise({each.rank: each.stack for each in alive if each.stack}, most=4)
    if early := [each for each in outcomes if each.finished]:
        lines.append(f"{stacks.name_ranks(each.rank for each in early)} had exited with status 0")
    holds = "hold" if culprits[1:] else "holds"
    lead = [f"{wording.name(culprits, run)} {'' if sure else 'likely '}{holds} up the others"] if culprits else []
    if holdup.gpus:
        lead += holdup.evidence[:1]
    elif holdup.all_have_arrived:
        lead.append(stuck_gpus.STUCK_CALL_SO_FAR)
    return "; ".join([*lead, *lines])
