"""From the flight recorder's dumps to a verdict, by the same analysis as for a live job."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from ...errors import LaunchError
from ...node.system.wording import first_few
from ...results import Verdict
from ..judge import judge_traces
from ..outcome import Outcome, RunEvidence
from ..stacks import name_ranks
from . import ranks, reading, selection
from .dump import Dump


def explain(paths: Sequence[str]) -> tuple[Verdict | None, list[str]]:
    """Return the verdict, or None if no rank was waiting, and lines that say which files and ranks are not in it."""
    loaded, remarks = reading.load_all(paths)
    numbered = {dump.path: dump for dump in ranks.with_ranks(loaded)}
    remarks += [
        f"{each.path} was left out, since its name gives no rank" for each in loaded if each.path not in numbered
    ]
    if not (loaded := list(numbered.values())):
        raise LaunchError(f"no dump could be read: {first_few(remarks, 2)}. Use the job's log.")
    dumps = selection.of_the_last_job(loaded)
    remarks = remarks if len(remarks) <= 3 else [*remarks[:2], f"and so were {len(remarks) - 2} more files"]
    if earlier := len(loaded) - len(dumps):
        remarks.append(f"{earlier} of the {len(loaded)} dumps seem to be from an earlier job, and were left out")
    return verdict_of(dumps, remarks), remarks


def verdict_of(dumps: Sequence[Dump], remarks: list[str]) -> Verdict | None:
    """Judge one job's dumps. `remarks` gains a line on any that are missing, and joins the evidence."""
    outcomes = _outcomes(dumps)
    if missing := [each.rank for each in outcomes if not each.trace]:
        remarks.append(f"there is no dump of {name_ranks(missing)}")
    verdict = judge_traces(RunEvidence(outcomes, is_live=False))
    if verdict and missing:
        advice = "Each host keeps its own ranks' dumps, so bring them together. A rank that has died writes none."
        verdict = dataclasses.replace(verdict, advice=[advice, *verdict.advice])
    return verdict and dataclasses.replace(verdict, evidence=[*verdict.evidence, *remarks])


def _outcomes(dumps: Sequence[Dump]) -> list[Outcome]:
    """Return an outcome for each rank that any dump names, with its trace if it has a dump itself."""
    groups = [group for dump in dumps for group in dump.trace.groups]
    furthest: dict[str, int] = {}
    for group in groups:
        furthest[group.name] = max(group.reached, furthest.get(group.name, -1))
    members = {group.name: group.members for group in groups}
    everyone = {dump.rank for dump in dumps}.union(*members.values())
    outcomes = {rank: Outcome(rank, "") for rank in sorted(everyone)}
    for dump in dumps:
        outcomes[dump.rank].trace = dump.trace
        for group in dump.trace.groups:
            # A number past every rank's last collective is a count of sends and receives, which says nothing here.
            if 0 <= (number := dump.idle_at.get(group.name, -1)) <= furthest[group.name]:
                group.reached = group.completed = number
    return list(outcomes.values())
