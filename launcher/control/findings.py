"""The findings of one job, over all its attempts. This is part of the controller's state machine.

A finding is a verdict on a job that goes on. Whatever has found one reports it here. It is said once, is repeated in
the closing lines, goes into the report, and fails the attempt only if --stop-on names its kind.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable

from ..archive.record import Trail
from ..config.job import Job
from ..diagnosis import kinds
from ..events import Found
from ..results import Finding, Verdict
from .exchange import Exchange

_MOST_OF_A_KIND = 32  # that are said and kept
_MOST_REPEATED = 8  # in the closing lines


class Findings:
    """`fatal` is the finding that fails the current attempt, if there is one. Each attempt clears it."""

    def __init__(self, exchange: Exchange, job: Job) -> None:
        self._exchange, self._job = exchange, job
        self._by_kind: dict[str, dict[Hashable, Finding]] = {}
        self.fatal: Finding | None = None
        # What the earlier attempts have left, or a batch job's earlier run, and which of the two has ended last.
        self.trail: Trail | None = None
        self.trail_ended_by = "requeue"

    @property
    def all(self) -> list[Finding]:
        return [finding for found in self._by_kind.values() for finding in found.values()]

    def report(self, finding: Finding, about: Hashable = None, then: str = "", is_news: bool = False) -> None:
        """Take a finding, and say it unless one of its kind has been said about the same thing.

        `about` names that thing, such as a rank. With `is_news`, the finding is said anyway and replaces the earlier
        one. `then` is a sentence on what becomes of the job, which is said with it and not kept.
        """
        stops = finding.kind in self._job.stop_on
        if stops:
            self.fatal = self.fatal or finding
        found = self._by_kind.setdefault(finding.kind, {})
        if is_news or (about not in found and len(found) < _MOST_OF_A_KIND):
            found[about] = finding
            self._exchange.say(f"{finding.summary}. {then}" if then and not stops else finding.summary, warning=True)
            self._exchange.emit(Found(finding))

    def keep(self, finding: Finding, about: Hashable = None) -> None:
        """Take a finding for the report alone, since a verdict is about to say it."""
        self._by_kind.setdefault(finding.kind, {}).setdefault(about, finding)

    def revise(self, finding: Finding) -> None:
        """Put later figures in the place of a finding that has been said, if there is one."""
        if None in self._by_kind.get(finding.kind, {}):
            self._by_kind[finding.kind][None] = finding

    def withdraw(self, kind: kinds.Kind, about: Hashable) -> bool:
        """Drop a finding that has ceased to hold, and has done no harm. Return whether there was one."""
        return self._by_kind.get(kind.name, {}).pop(about, None) is not None

    def add_to(self, kind: kinds.Kind, words: str) -> None:
        """Add to the summary that is kept of a finding, such as how it has ended."""
        found = self._by_kind.get(kind.name, {})
        for about, finding in found.items():
            found[about] = dataclasses.replace(finding, summary=f"{finding.summary}; {words}")

    def repeat(self, verdict: Verdict | None) -> None:
        """Say the findings again, a line for each, as the job ends. The verdict of a failure has its own account."""
        covered = [verdict.kind, kinds.STALL.name] if verdict else []
        covered += [kinds.MEMORY_GROWTH.name] * (kinds.HOST_OOM.name in covered)
        found = [finding for finding in self.all if finding.kind not in covered]
        for finding in found[:_MOST_REPEATED]:
            self._exchange.say(f"found {finding.kind}: {finding.summary}", warning=True)
        if found[_MOST_REPEATED:]:
            self._exchange.say(f"the report has {len(found) - _MOST_REPEATED} more findings", warning=True)


def as_a_verdict(finding: Finding, hosts: list[str]) -> Verdict:
    """Return the verdict of an attempt that --stop-on has ended. `hosts` has the host of each rank."""
    kind, ranks = kinds.named(finding.kind), finding.ranks
    names = list(dict.fromkeys(hosts[rank] for rank in ranks))
    how = "with SIGKILL, so that no handler saves over a good checkpoint" if kind.spoils_checkpoints else ""
    return dataclasses.replace(
        kind.verdict(finding.summary, "train"), rank=next(iter(ranks), None), host=next(iter(names), None), ranks=ranks,
        hosts=names, measured=finding.measured, at=finding.at, step=finding.step, evidence=finding.evidence,
        advice=finding.advice, aftermath=f"--stop-on {kind.name} has ended the attempt{how and ', ' + how}.",
    )  # fmt: skip
