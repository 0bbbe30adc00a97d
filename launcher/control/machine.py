"""A job's life: connect, check, prepare, train, perhaps again, and then one verdict.

No I/O and no clock: news comes in through the methods, and `step` returns what is to be done.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import signal

from ..config import interpreter
from ..config.job import Job
from ..config.plan import Plan
from ..diagnosis import group_oom, hosts, kinds, own_errors
from ..diagnosis.hosts import Problem
from ..events import AttemptFailed, StageStarted
from ..node.wire import from_agent
from ..node.wire.evidence import GroupMemory
from ..node.wire.frames import PREPARE
from ..node.wire.records import unreachable
from ..results import RankResult, Result, Verdict
from ..text.words import show_duration
from .assembly import Assembly
from .exchange import Action, Exchange, Failed, Linked, Step, Stopped, StopRequest, Sweep
from .growth import Growth
from .ledger import Ledger
from .pace import Pace
from .restarts import Restarts
from .roster import Node, Roster
from .saving import Saving
from .stages import checking
from .stages.attempt import Attempt
from .stages.stopping import Stopping
from .stages.training import Training


class Machine:
    def __init__(self, job: Job, plan: Plan, run_id: str) -> None:
        self._job, self._plan, self._run_id = job, plan, run_id
        self.roster = Roster(plan)
        self.exchange = Exchange(self.roster, self.lose)
        self.stage = "connect"
        self.stage_began = 0.0
        self.result: Result | None = None
        self.stopping = Stopping(self.exchange, job)
        self.assembly = Assembly(self.exchange, job, plan, run_id, self.stopping, self._enter)
        self._preparation = self.assembly.preparation
        self._growth = Growth(self.exchange, job, plan, self.assembly)
        self._training = Training(self.exchange, job, plan, self.stopping, self._growth, self._interrupted)
        self._saving = Saving(self.exchange, self.stopping)
        self._attempt: Attempt | None = None
        self._number = 0  # of the attempt
        self._ledger = Ledger()
        self._restarts = Restarts(job)
        self._history: list[Verdict] = []
        self._own_error: Verdict | None = None
        self._notes: set[str] = set()
        self._life = self._live()

    @property
    def pace(self) -> Pace | None:
        return self._attempt.pace if self._attempt and self._attempt.running else None

    @property
    def has_begun_its_work(self) -> bool:
        """Tell whether ranks or preprocessing have been started, so that all warnings of the set-up are out."""
        return self._attempt is not None or bool(self._preparation.outcomes.each)

    def step(self, now: float) -> list[Action]:
        exchange = self.exchange
        exchange.now, exchange.wake = now, math.inf
        if self.result is None:
            try:
                if not self._own_error:
                    self._growth.step()
                next(self._life)
                exchange.wake = min(exchange.wake, self._growth.wake)
            except StopIteration as end:
                self.result = end.value
            except Exception as error:
                if self._own_error:  # even stopping is broken: the agents stop their ranks when their links close
                    self.result = self._result(self._own_error, [])
                self.abort(own_errors.describe(error))
        return exchange.take_actions()

    def linked(self, index: int, label: str | None = None) -> None:
        node = self.roster.nodes[index]
        node.label = label or node.label
        self.exchange.answer(node, Linked())

    def receive(self, index: int, message: from_agent.Message, now: float) -> None:
        node, exchange = self.roster.nodes[index], self.exchange
        attempt, preparation = self._attempt_on(node), self._growth.preparations.get(node, self._preparation)
        exchange.now = now
        if not node.linked:
            return
        match message:
            case from_agent.Beat():
                self._hear_of_memory(node, message.memory)
                if attempt:
                    attempt.heard_beat(node, message.quiet)
            case from_agent.Pulse():
                if attempt:
                    attempt.warnings.hear(node, message)
            case from_agent.Reached():
                if attempt:
                    attempt.reaches += message.ranks
            case from_agent.HasTorch():
                if attempt:
                    attempt.warnings.allow_for_torch()
            case from_agent.Matched():
                if attempt:
                    attempt.heard_match(node, message)
            case from_agent.Ready():
                checking.receive_facts(node, message)
                exchange.answer(node, message)
            case from_agent.Prepared():
                preparation.receive(node, message)
                exchange.answer(node, message)
            case from_agent.Waiting():
                node.waits_for = message.what
            case from_agent.Raised() | from_agent.Exited():
                if message.rank == PREPARE:
                    preparation.receive(node, message)
                elif attempt:
                    attempt.receive(node, message)
            case from_agent.Stacks():
                if not message.number:
                    exchange.answer(node, message)
                elif attempt:  # it may also be a late answer to `launch stacks`
                    attempt.warnings.receive(node, message)
            case from_agent.Readings() | from_agent.Handlers():
                pass  # a late answer to `launch top` or `launch signal`
            case from_agent.AtWork():
                self._saving.hear(node, message)
            case from_agent.Idle() if node.is_leaving:
                self._see_off(node, message)
            case from_agent.Listening() | from_agent.Probed() | from_agent.Idle() | from_agent.Examined():
                exchange.answer(node, message)
            case from_agent.ProbedAll() | from_agent.PortClosed() | from_agent.Tried():
                exchange.answer(node, message)
            case from_agent.NonceLeft() | from_agent.NonceFound() | from_agent.FileFound() | from_agent.SavesFound():
                exchange.answer(node, message)
            case from_agent.Note():
                self._say_once(node, message.text, message.warning)
            case from_agent.Unable():
                self.lose(index, Problem(kinds.CHECK_FAILED, message.trouble.cause, message.trouble.fix), now)
            case from_agent.Fault() if node not in self.roster.active:  # the job does not need it
                cause = "launch itself failed there: " + message.traceback.strip().rpartition("\n")[2]
                self.lose(index, Problem(kinds.CHECK_FAILED, cause), now)
            case from_agent.Fault():
                self.abort(message.traceback, node.label)
            case from_agent.Hello() | from_agent.Paused() | from_agent.WantsInput() | from_agent.Rejoined():
                pass  # these concern the link alone
            case from_agent.Wanted() | from_agent.Received() | from_agent.Synced() | from_agent.CodeListed():
                pass  # `sync/` has these
            case from_agent.Signalled() | from_agent.Leaving():
                pass  # the controller turns these into `request_stop` and `hear_that_it_leaves`
            case _:
                unreachable(message)

    def _attempt_on(self, node: Node) -> Attempt | None:
        attempt = self._attempt
        return attempt if attempt and attempt.running and node in attempt.nodes else None

    def _say_once(self, node: Node, text: str, warning: bool) -> None:
        """Many hosts may have the same to say."""
        if text not in self._notes:
            self._notes.add(text)
            self.exchange.say(f"{node.label}: {text}", warning)

    def _hear_of_memory(self, node: Node, memory: GroupMemory | None) -> None:
        node.memory = memory
        if memory and (warning := group_oom.warning(memory)):
            self._say_once(node, warning, warning=True)

    def lose(self, index: int, problem: Problem, now: float, heard: float | None = None) -> None:
        """`heard` is when the host's own time-out began at the latest: infinite if it has none."""
        node, heard = self.roster.nodes[index], now if heard is None else heard
        if node.linked and node.facts and now - heard < self._job.node_timeout:  # else it is out of reach
            self.exchange.actions.append(Sweep(index))
        if node.linked and (attempt := self._attempt_on(node)):
            node.empty_at = heard + self.stopping.time_to_empty(node)
            attempt.lose(node)
        self.exchange.lose(node, group_oom.explained(problem, node.memory))

    def hear_that_it_leaves(self, index: int, problem: Problem, now: float, heard: float) -> None:
        """The host is lost to the job. Its link is kept while it ends its ranks, which may be saving."""
        node = self.roster.nodes[index]
        if node.linked and (attempt := self._attempt_on(node)):
            node.is_leaving, node.problem = True, node.problem or problem
            attempt.lose(node)
        else:
            self.lose(index, problem, now, heard)

    def _see_off(self, node: Node, idle: from_agent.Idle) -> None:
        assert node.problem
        if node in self.exchange.pending:
            self.exchange.answer(node, idle)
        else:
            self.stopping.remark_on_cut_leftovers(node, idle)
        if idle.survivors:
            self.lose(node.index, node.problem, self.exchange.now)
        else:
            self.exchange.lose(node, node.problem)

    def swept(self, index: int) -> None:
        self.roster.nodes[index].empty_at = 0

    def request_stop(self, request: StopRequest) -> None:
        """The first request counts, except that a real one outranks a warning."""
        stop = self.exchange.stop
        if stop is None or (stop.warning and not request.warning):
            self.exchange.stop = request

    def kill(self) -> None:
        """Give up on the grace period."""
        self.stopping.hurry = True
        self.request_stop(StopRequest(signal.SIGINT))

    def abort(self, traceback: str, host: str | None = None) -> None:
        """End the job for an exception in our own code, with the usual grace for its ranks."""
        if not self._own_error:
            self._own_error = own_errors.verdict(traceback, self.stage, host)
            self._life, self.exchange.wake = self._wind_up(self._own_error), self.exchange.now

    def _wind_up(self, verdict: Verdict) -> Step[Result]:
        if self.stage == "prepare":
            yield from self.stopping.end_all(self._preparation.outcomes)
        elif self._attempt and self._attempt.running:
            yield from self.stopping.end_all(self._attempt.outcomes)
        return self._conclude(verdict)

    def relay(self, number: int, may_kill: bool) -> None:
        self._training.relay(number, may_kill)

    def _enter(self, stage: str, nodes: list[Node]) -> None:
        self._ledger.book_stage(self.stage, self.exchange.now)
        self._saving.forget()
        self.stage, self.stage_began = stage, self.exchange.now
        self.exchange.emit(StageStarted(stage, self._number, [node.label for node in nodes]))

    def _live(self) -> Step[Result]:
        verdict: Verdict | None
        try:
            while True:
                address, port = yield from self.assembly.run()
                verdict = (yield from self._train(address, port)) if self._job.trains else None
                if self._attempt and self._attempt.makes_way:
                    self._restarts.forget_failures()
                    yield from self.stopping.outwait_survivors()
                elif verdict and (yield from self._may_restart(verdict)):
                    self._spend_a_restart(self._with_remarks(verdict))
                else:
                    break
                yield from self._regroup()
            if verdict and self._calls_for_a_deep_check(verdict):
                with contextlib.suppress(Stopped):
                    self._enter("check", self.roster.active)
                    found = yield from self.assembly.check_deeply()
                    self.stopping.remarks += [f"deep check: {each}" for each in found or ["nothing was found wrong"]]
        except Failed as failure:
            verdict = failure.verdict
            if self.stage == "prepare":
                yield from self.stopping.end_all(self._preparation.outcomes)
                if self._preparation.outcomes.failures:
                    verdict = self._preparation.outcomes.verdict("prepare")  # now with its exit status
        except Stopped:
            if self.stage == "prepare":
                yield from self.stopping.end_all(self._preparation.outcomes, as_asked=True)
            verdict = self._interrupted()
        return self._conclude(verdict)

    def _calls_for_a_deep_check(self, verdict: Verdict) -> bool:
        is_possible = not self.exchange.stop and len(self.roster.troubled()) < len(self.roster.active)
        return self._job.deep_check and kinds.named(verdict.kind) in kinds.MAY_BE_HARDWARE and is_possible

    def _conclude(self, verdict: Verdict | None) -> Result:
        verdict = verdict and self._with_remarks(verdict)
        return self._result(verdict, self._attempt.results(verdict) if self._attempt else [])

    def _result(self, verdict: Verdict | None, ranks: list[RankResult]) -> Result:
        exit_code = (verdict.exit_code or 1) if verdict else 0
        self._ledger.book_stage(self.stage, self.exchange.now)
        return self._describe(exit_code, self._number, verdict, self._history, ranks)

    def so_far(self, failed: AttemptFailed | None) -> Result:
        """Describe a job that goes on, perhaps just after an attempt has failed."""
        earlier = self._history[: -1 if failed else None]
        verdict = failed.verdict if failed else None
        ranks = self._attempt.results(verdict) if self._attempt and failed else []
        return self._describe(0, failed.attempt if failed else self._number, verdict, earlier, ranks)

    def _describe(
        self, exit_code: int, attempt: int, verdict: Verdict | None, earlier: list[Verdict], ranks: list[RankResult]
    ) -> Result:
        return Result(
            self._run_id, exit_code, attempt + 1, verdict, earlier, ranks, progress=self._ledger.progress(),
            host_changes=list(self.assembly.changes),
        )  # fmt: skip

    def _with_remarks(self, verdict: Verdict) -> Verdict:
        remarks, self.stopping.remarks = self.stopping.remarks, []
        advice, active = verdict.advice, self._job.active_python
        if active and verdict.kind == kinds.MISSING_MODULE.name:
            line = interpreter.advice(self._job.interpreter, active)
            advice = [line[0].upper() + line[1:]]
        elif (
            verdict.kind == kinds.HOST_LOST.name
            and self._job.max_restarts
            and self._plan.minimum < len(self._plan.hosts)
        ):
            advice = [line.replace(kinds.TO_OUTLIVE_A_HOST, "").strip() for line in advice]
        elif verdict.kind == kinds.BREAKPOINT.name and verdict.rank == self._job.debug_rank:
            advice = []  # it had a terminal
        return dataclasses.replace(verdict, evidence=[*verdict.evidence, *remarks], advice=advice)

    def _train(self, address: str, port: int) -> Step[Verdict | None]:
        exchange = self.exchange
        self._enter("train", self.roster.active)
        attempt = self._attempt = Attempt(exchange, self._job, self._attempt)
        self._training.start(attempt, self._run_id, self._number, address, port)
        verdict = yield from self._training.see_through(attempt)
        self._ledger.book_attempt(attempt.pace, self.stage_began, exchange.now)
        if not (verdict or attempt.makes_way):
            attempt.warnings.tell_of_no_progress()
            world = len(attempt.outcomes.each)
            everyone = {1: "the rank", 2: "both ranks"}.get(world, f"all {world} ranks")
            exchange.say(f"{everyone} finished in {show_duration(exchange.now)}{self._ledger.summary()}")
        return verdict

    def _may_restart(self, verdict: Verdict) -> Step[bool]:
        assert self._attempt
        if self.exchange.stop or not kinds.named(verdict.kind).restart_helps:
            return False
        if self._job.max_repeats and self._job.max_restarts:
            yield from self._attempt.look_for_saves()
        self._restarts.note(self._attempt.failure(verdict), self.exchange.now)
        if not self._restarts.may_restart:
            self.stopping.remarks += self._restarts.reasons_to_stop
            return False
        with contextlib.suppress(Stopped):
            yield from self.stopping.outwait_survivors()
        if not (has_enough := self.roster.can_go_on()):
            self.stopping.remarks.append("it does not restart, since it cannot do without the hosts that are gone")
        return has_enough and not self.exchange.stop

    def _spend_a_restart(self, verdict: Verdict) -> None:
        exchange, roster = self.exchange, self.roster
        exchange.emit(AttemptFailed(self._number, verdict))
        self._history.append(verdict)
        if hint := self._restarts.hint():
            exchange.say(hint, warning=True)
        exchange.say(self._restarts.spend(exchange.now))
        blamed = verdict.hosts if kinds.named(verdict.kind).blames_host else []
        faulty = [node for node in roster.active if node.label in blamed]
        if faulty and roster.can_go_on(also_without=faulty):
            for node in faulty:
                if not node.problem:
                    node.problem = Problem(kinds.CHECK_FAILED, "it showed a GPU fault", "Have it checked and rebooted.")
                    self._growth.keep_out(node, node.problem)
        if kinds.named(verdict.kind) in kinds.MAY_BE_HARDWARE:
            for node in roster.nodes:
                node.deep_checked = False

    def _regroup(self) -> Step[None]:
        roster = self.roster
        if self.exchange.stop:
            raise Stopped
        if not roster.can_go_on():  # lost while the ranks made way
            raise Failed(hosts.verdict(roster.problems(), "train"))
        if not self._job.prepare_dir:  # then its output is in /tmp, which may have been cleaned
            for node in roster.active:
                node.prepared = False
        self._number += 1
        self.assembly.regroup(self._number)
        self.stage = "check"
        yield from self.stopping.outwait_lost_hosts()

    def _interrupted(self) -> Verdict:
        stop = self.exchange.stop
        assert stop
        if self._plan.rendezvous and stop.signal and not stop.origin:  # the other nodes print this verdict too
            stop = stop._replace(origin=self.roster.nodes[0].label)
        return stop.verdict(self.stage)
