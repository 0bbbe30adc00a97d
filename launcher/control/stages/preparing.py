"""The controller's side of --prepare, the preprocessing that has to finish before any rank starts.

Hosts that share the output folder need the work done only once, so one of them is picked as their worker. Without
--prepare-dir, each machine has a worker. A worker that has finished leaves a marker file with a random token in the
folder. The other hosts wait until they see that token, which proves that the output has reached them.
"""

from __future__ import annotations

import dataclasses
import math
from collections import Counter

from ...config.job import Job
from ...diagnosis import hosts, kinds
from ...diagnosis.hosts import Problem
from ...diagnosis.outcome import Outcome
from ...node.wire import from_agent, to_agent
from ...node.wire.frames import PREPARE
from ...node.wire.records import Word
from ...results import Verdict
from ...text.ranges import fold
from ...text.words import show_duration
from ..exchange import Exchange, Failed, Questions, Resumable
from ..host_state import HostEvent, HostState
from ..outcomes import Outcomes
from ..roster import Node
from .checking import ANSWER_TIMEOUT


class Preparation:
    """The preprocessing of one job, over all its attempts.

    Methods that return a `Resumable` are generators, which yield while they wait for the agents' answers.
    """

    def __init__(self, exchange: Exchange, job: Job, run_id: str) -> None:
        self._exchange, self._job, self._run_id = exchange, job, run_id
        self.outcomes = Outcomes([])
        self._by_node: dict[Node, Outcome] = {}
        self._tokens: dict[str, None] = {}  # the tokens of the markers that this job has accepted
        self._refused: list[tuple[Node, from_agent.Trouble]] = []
        self._round = 0  # how many times `run` has begun

    def on(self, side: Exchange) -> Preparation:
        """Return a preparation for a host that joins the running job, and is reached through the exchange `side`.

        That host accepts the markers that the job already uses, so it does not redo the work under the running ranks.
        """
        late = Preparation(side, self._job, self._run_id)
        late._tokens, late._round = self._tokens, 1
        return late

    def receive(self, node: Node, message: from_agent.Prepared | from_agent.Raised | from_agent.Exited) -> None:
        """Take in an agent's news: that it refuses the work, or that the command has raised or exited."""
        if isinstance(message, from_agent.Prepared):
            if message.trouble:
                self._refused.append((node, message.trouble))
        elif node in self._by_node:
            self.outcomes.record(self._by_node[node], message, self._exchange.now)

    def run(self) -> Resumable[None]:
        """Prepare the hosts that are not prepared yet.

        Return early if a host is lost, and raise `Failed` if the work fails.
        """
        exchange, began = self._exchange, self._exchange.now
        worker_of = yield from self._find_workers()
        if exchange.roster.troubled():
            return
        workers = list(dict.fromkeys(worker_of.values()))
        question = to_agent.Prepare(Word(self._run_id), accept=list(self._tokens))
        self._by_node = {node: Outcome(PREPARE, node.label) for node in workers}
        self.outcomes = Outcomes(list(self._by_node.values()))
        done = yield from self._await_prepared(dict.fromkeys(workers, question), began)
        self._tokens.update(dict.fromkeys(reply.token for reply in done.values()))
        waiters = {
            node: to_agent.Verify(Word(done[worker].token))
            for node, worker in worker_of.items()
            if worker in done and node is not worker and node.state is not HostState.PREPARED
        }
        if not exchange.roster.can_go_on():
            return
        seen = yield from self._await_prepared(waiters, began)
        for node in (*done, *seen):
            node.advance(HostEvent.FINISH_PREPARING)
        if worked := [node.label for node in workers if node in done and not done[node].skipped]:
            exchange.say(f"preprocessing finished on {fold(worked)} in {show_duration(exchange.now - began)}")
        elif done and self._round == 1:
            exchange.say("preprocessing is up to date, and was skipped")

    def _find_workers(self) -> Resumable[dict[Node, Node]]:
        """Map each host to the host that does the work for it.

        Which machines share the folder is found by experiment: each leaves a file there, and then looks for the
        others'.
        """
        exchange, active = self._exchange, self._exchange.roster.active
        self._round += 1
        first_on: dict[str, Node] = {}
        by_machine = {node: first_on.setdefault(node.facts.machine, node) for node in active if node.facts}
        if len(first_on) == 1:
            return by_machine
        nonce, machines = Word(f"{self._run_id}.{self._round}"), list(first_on.values())
        marks = {node: to_agent.LeaveNonce(nonce, index) for index, node in enumerate(machines)}
        yield from exchange.ask(marks, from_agent.NonceLeft, ANSWER_TIMEOUT)
        seen = yield from exchange.ask(
            dict.fromkeys(machines, to_agent.FindNonce(nonce)), from_agent.NonceFound, ANSWER_TIMEOUT
        )
        first_sharer: dict[Node, Node] = {}
        for index, node in enumerate(machines):
            # The lowest index among the files that this machine sees names the first machine that shares its folder.
            first = seen[node].first if node in seen else -1
            first_sharer[node] = first_sharer[machines[first]] if 0 <= first < index else node
        if self._job.prepare_dir:
            return {node: first_sharer[machine] for node, machine in by_machine.items()}
        sizes = Counter(first_sharer.values())
        if (sharers := [node.label for node in machines if sizes[first_sharer[node]] > 1]) and self._round == 1:
            exchange.say(
                f"{fold(sharers)} share the working folder, and each runs --prepare. If it writes there, they will"
                " overwrite each other's files: name its output with --prepare-dir, and it runs once.",
                warning=True,
            )
        return by_machine

    def _await_prepared(self, questions: Questions, began: float) -> Resumable[dict[Node, from_agent.Prepared]]:
        """Send each host its question, and wait until all are prepared or the job has lost too many hosts.

        Raise `Failed` if the command fails, a host refuses the work, or --prepare-timeout has passed since `began`.
        """
        exchange, roster = self._exchange, self._exchange.roster
        replies = exchange.expect(questions, from_agent.Prepared)
        deadline = began + (self._job.prepare_timeout or math.inf)
        losses = exchange.losses
        while exchange.pending:
            yield from exchange.pause(min(deadline, self.outcomes.explain_wait(exchange, self._job.full_grace)))
            if self.outcomes.failures:
                # Other machines may be failing in the same way, so wait a second for their errors.
                yield from exchange.until(lambda: len(self.outcomes.errors) >= len(exchange.pending), 1.0)
                raise Failed(self.outcomes.verdict("prepare"))
            if self._refused:
                found = [
                    (node.label, Problem(kinds.PREPARE_REFUSED, why.cause, why.fix)) for node, why in self._refused
                ]
                raise Failed(hosts.verdict(found, "prepare"))
            if exchange.losses > losses and not roster.can_go_on():
                break
            losses = exchange.losses
            if exchange.pending and exchange.now >= deadline:
                raise Failed(self._timeout_verdict([node.label for node in exchange.pending]))
        return replies

    def _timeout_verdict(self, late: list[str]) -> Verdict:
        limit = show_duration(self._job.prepare_timeout or 0)
        summary = f"preprocessing on {fold(late)} {kinds.PREPARE_TIMEOUT.wording} within {limit}"
        return dataclasses.replace(kinds.PREPARE_TIMEOUT.verdict(summary, "prepare"), host=late[0], hosts=late)
