"""The life of a detached job on the machine that launches it: every host is connected and checked, and that is all.

If it ends well, the job is handed to its *lead*, a launcher on the first host, which prepares and trains. The lead
cannot log in anywhere, so the spares are checked here too.
"""

from __future__ import annotations

import dataclasses

from ...config.job import Job
from ...config.plan import Plan
from ...diagnosis import hosts, kinds
from ...diagnosis.hosts import Problem
from ...results import Result, Verdict
from ..exchange import Failed, Resumable, Stopped
from ..machine import Life

_FINDINGS_SECONDS = 1.0


class CheckingForALead(Life):
    lead_address = ""  # once it has ended well: where all active hosts have reached the first of them

    @staticmethod
    def scope(job: Job, plan: Plan) -> tuple[Job, Plan]:
        return dataclasses.replace(job, prepare=None), plan._replace(size=len(plan.hosts))

    def live(self) -> Resumable[Result]:
        machine = self.machine
        try:
            self.lead_address, _ = yield from machine.assembly.run()
            yield from self._hear_quick_findings()
        except Failed as failure:
            return machine.conclude(failure.verdict)
        except Stopped:
            return machine.conclude(machine.interrupted())
        return machine.conclude(self._lack_of_a_lead())

    def _hear_quick_findings(self) -> Resumable[None]:
        """Give the health check a moment, since the user will not read the log for a GPU that is in use."""
        exchange = self.machine.exchange
        deadline = exchange.now + _FINDINGS_SECONDS
        while self.machine.assembly.health_warnings.unanswered and exchange.now < deadline:
            yield from exchange.pause(deadline)

    def _lack_of_a_lead(self) -> Verdict | None:
        first = self.machine.roster.active[0]
        if first.facts and first.facts.lead_python:
            return None
        cause = "it would lead the detached job, which takes Python 3.10 or later, and it has none"
        fix = "Install one there, name one with --python, or put a host that has one first."
        return hosts.verdict([(first.label, Problem(kinds.CHECK_FAILED, cause, fix))], "check")
