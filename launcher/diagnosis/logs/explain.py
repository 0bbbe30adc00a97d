"""The core of `launch explain`: from the text of a job's logs to the verdict for the last run in them.

If launch itself printed a verdict there, that is read back. Otherwise the log's errors go to the same judge as those of
a live job.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ...results import Verdict
from ..judge import judge
from .lines import Source
from .records import to_run
from .scanner import Scanner
from .sections import MOST_RANKS
from .selection import select


class Log(NamedTuple):
    blocks: Iterable[str]  # each ends at a line's end
    source: Source = Source()  # the rank that the file's name gives, if any


class Explanation(NamedTuple):
    verdict: Verdict | None
    earlier: str  # a clause such as "an earlier run in the log failed", or empty
    findings: Sequence[str] = ()  # the kinds of those that launch has printed in it


def explain(logs: Iterable[Log]) -> Explanation:
    """Judge the last run. Several logs are those of one job: its ranks', its hosts', or its stdout and stderr."""
    sections, failures, line = [], 0, 0
    findings: set[str] = set()
    for log in logs:
        scanner = Scanner(log.source)
        for block in log.blocks:
            scanner.feed(block)
        sections.append(scanner.finish())
        findings |= scanner.finder.findings
        failures, line = max((failures, line), (scanner.finder.earlier_failures, scanner.finder.earlier_failure_line))
    verdict = next((section.verdict for section in sections if section.verdict), None)
    if not verdict and not any(section.succeeded for section in sections):
        selection = select(sections)
        verdict = judge(to_run(sections, selection))
        if selection.earlier_runs:
            failures, line = failures + 1, 0
        if verdict and any(section.is_crowded for section in sections):
            crowd = f"the log names over {MOST_RANKS:,} ranks, so further ones may have failed in the same way"
            verdict = dataclasses.replace(verdict, evidence=[*verdict.evidence, crowd])
    earlier = ""
    if failures:
        which = "an earlier run" if failures == 1 else f"{failures} earlier runs"
        where = f", {'' if failures == 1 else 'the last '}at line {line}" if line and len(sections) == 1 else ""
        earlier = f"{which} in the log failed{where}"
    if verdict and earlier:
        verdict = dataclasses.replace(verdict, evidence=[*verdict.evidence, earlier])
    return Explanation(verdict, earlier, sorted(findings))
