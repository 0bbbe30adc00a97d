"""A detached job's life on the launching machine: every host is connected and checked, spares too. The lead goes on."""

from __future__ import annotations

import dataclasses

from ...config.job import Job
from ...config.plan import Plan
from ...diagnosis import hosts, kinds
from ...diagnosis.hosts import Problem
from ...results import Result, Verdict
from ..exchange import Failed, Step, Stopped
from ..machine import Machine


class Vetting(Machine):
    """If it ends well, the hosts of `roster.active` have all reached the first of them at `address`."""

    def __init__(self, job: Job, plan: Plan, run_id: str) -> None:
        super().__init__(dataclasses.replace(job, prepare=None), plan._replace(size=len(plan.hosts)), run_id)
        self.address = ""

    def _live(self) -> Step[Result]:
        try:
            self.address, _ = yield from self.assembly.run()
        except Failed as failure:
            return self._conclude(failure.verdict)
        except Stopped:
            return self._conclude(self._interrupted())
        return self._conclude(self._lack_of_a_lead())

    def _lack_of_a_lead(self) -> Verdict | None:
        first = self.roster.active[0]
        if first.facts and first.facts.lead_python:
            return None
        cause = "it would lead the detached job, which takes Python 3.10 or later, and it has none"
        fix = "Install one there, name one with --python, or put a host that has one first."
        return hosts.verdict([(first.label, Problem(kinds.CHECK_FAILED, cause, fix))], "check")
