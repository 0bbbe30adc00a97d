"""The life of an ordinary job: connect, check, prepare and train, perhaps several times over, and then one verdict.

`launch check` and --prepare-only have the same life, and leave it before the training.
"""

from __future__ import annotations

import contextlib

from ...diagnosis import hosts, kinds
from ...diagnosis.hosts import Problem
from ...events import AttemptFailed
from ...results import Result, Verdict
from ...text.progress import closing
from ...text.words import show_duration
from ..exchange import Failed, Resumable, Stopped
from ..host_state import Checkup, HostEvent
from ..machine import Life, Machine
from ..restarts import Restarts
from ..stages import health
from ..stages.attempt import Attempt
from ..stages.training import Training


class TrainingLife(Life):
    """Makes attempts at the job until one succeeds, or until no restart is left or would help."""

    def __init__(self, machine: Machine) -> None:
        super().__init__(machine)
        self._job, self._exchange, self._roster = machine.job, machine.exchange, machine.roster
        self._stopping, self._assembly = machine.stopping, machine.assembly
        self._training = Training(
            self._exchange, self._job, machine.plan, self._stopping, machine.growth, machine.interrupted
        )
        self._restarts = Restarts(self._job)

    def live(self) -> Resumable[Result]:
        machine, preparation = self.machine, self._assembly.preparation
        verdict: Verdict | None
        try:
            verdict = yield from self._make_attempts()
            if verdict and self._calls_for_a_deep_check(verdict):
                with contextlib.suppress(Stopped):
                    machine.enter("check", self._roster.active)
                    found = yield from self._assembly.check_deeply()
                    self._stopping.remarks += [f"deep check: {each}" for each in found or ["nothing was found wrong"]]
        except Failed as failure:
            verdict = failure.verdict
            if machine.stage == "prepare":
                yield from self._stopping.end_all(preparation.outcomes)
                if preparation.outcomes.failures:
                    verdict = preparation.outcomes.verdict("prepare")  # judged again, since the exit status is in
        except Stopped:
            if machine.stage == "prepare":
                yield from self._stopping.end_all(preparation.outcomes, as_asked=True)
            verdict = machine.interrupted()
        machine.findings.repeat(verdict)
        return machine.conclude(verdict)

    def _make_attempts(self) -> Resumable[Verdict | None]:
        """Return the verdict of the last attempt, or None if that has succeeded."""
        while True:
            address, port = yield from self._assembly.run()
            if not self._job.trains:
                return None
            attempt, verdict = yield from self._train(address, port)
            if attempt.makes_way:
                self._restarts.forget_failures()
                yield from self._stopping.outwait_survivors()
            elif verdict and (yield from self._may_restart(attempt, verdict)):
                self._spend_a_restart(self.machine.with_remarks(verdict))
                yield from self._put_out_faulty_hosts(verdict)
            else:
                return verdict
            yield from self._regroup()

    def _calls_for_a_deep_check(self, verdict: Verdict) -> bool:
        is_possible = not self._exchange.stop and len(self._roster.troubled()) < len(self._roster.active)
        return self._job.deep_check and kinds.named(verdict.kind).may_be_hardware and is_possible

    def _train(self, address: str, port: int) -> Resumable[tuple[Attempt, Verdict | None]]:
        machine, exchange = self.machine, self._exchange
        machine.enter("train", self._roster.active)
        self._stopping.cut_files = []
        attempt = machine.attempt = Attempt(exchange, self._job, machine.findings, machine.attempt)
        self._training.start(attempt, machine.run_id, machine.attempt_number, address, port)
        verdict = yield from self._training.run_until_ranks_exit(attempt)
        machine.book(attempt)
        if not (verdict or attempt.makes_way):
            attempt.pace_watch.tell_of_no_progress()
            world = len(attempt.outcomes.each)
            everyone = {1: "the rank", 2: "both ranks"}.get(world, f"all {world} ranks")
            exchange.say(f"{everyone} finished in {show_duration(exchange.now)}{closing(machine.progress())}")
        return attempt, verdict

    def _may_restart(self, attempt: Attempt, verdict: Verdict) -> Resumable[bool]:
        if self._exchange.stop or not kinds.named(verdict.kind).restart_helps:
            return False
        if self._job.max_repeats and self._job.max_restarts:
            yield from attempt.look_for_saves()
        self._restarts.note(attempt.failure(verdict), self._exchange.now)
        if not self._restarts.may_restart:
            self._stopping.remarks += self._restarts.reasons_to_stop
            return False
        with contextlib.suppress(Stopped):
            yield from self._stopping.outwait_survivors()
        if not (has_enough := self._roster.can_go_on()):
            self._stopping.remarks.append("it does not restart, since it cannot do without the hosts that are gone")
        return has_enough and not self._exchange.stop

    def _spend_a_restart(self, verdict: Verdict) -> None:
        """Announce the restart, and have the deep check repeated if the verdict casts doubt on the hardware."""
        machine, exchange, roster, kind = self.machine, self._exchange, self._roster, kinds.named(verdict.kind)
        exchange.emit(AttemptFailed(machine.attempt_number, verdict))
        machine.history.append(verdict)
        if hint := self._restarts.hint():
            exchange.say(hint, warning=True)
        exchange.say(self._restarts.spend(exchange.now))
        if kind.may_be_hardware:
            for node in roster.nodes:
                node.due.add(Checkup.DEEP_CHECK)

    def _put_out_faulty_hosts(self, verdict: Verdict) -> Resumable[None]:
        """Give a problem to the hosts that the verdict blames, if the job can do without them."""
        roster, kind = self._roster, kinds.named(verdict.kind)
        faulty = [node for node in roster.active if node.label in verdict.hosts]
        if kind.suspects_host:
            suspects = [node for node in faulty if roster.can_go_on(also_without=[node])]
            yield from health.examine(self._exchange, suspects)
            faulty = [node for node in suspects if any(each.is_sure for each in node.health.ailments)]
        if (kind.blames_host or kind.suspects_host) and roster.can_go_on(also_without=faulty):
            for node in faulty:
                if not node.problem:
                    node.problem = Problem(kinds.CHECK_FAILED, "it showed a GPU fault", "Have it checked and rebooted.")
                    self.machine.growth.keep_out(node, node.problem)

    def _regroup(self) -> Resumable[None]:
        """Settle which hosts the next attempt has, and wait until no rank of the last one can be alive."""
        machine, roster = self.machine, self._roster
        if self._exchange.stop:
            raise Stopped
        if not roster.can_go_on():  # hosts were lost while the ranks were being stopped for --grow
            raise Failed(hosts.verdict(roster.problems(), "train"))
        if not self._job.prepare_dir:  # without it, the output of --prepare is in /tmp, which may have been cleaned
            for node in roster.active:
                node.advance(HostEvent.NEED_PREPARING)
        machine.attempt_number += 1
        self._assembly.regroup(machine.attempt_number)
        machine.stage = "check"
        yield from self._stopping.outwait_lost_hosts()
