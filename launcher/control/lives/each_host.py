"""`launch exec`: a command runs once on each host, to its own end, whatever becomes of the others."""

from __future__ import annotations

from ...config.job import Job
from ...config.plan import Plan
from ...diagnosis.hosts import Problem
from ...diagnosis.outcome import Outcome
from ...node.wire import from_agent, to_agent
from ...node.wire.records import Word
from ...results import RankResult, Result
from ..exchange import Step, Stopped
from ..machine import Machine
from ..outcomes import Outcomes
from ..roster import Node
from ..stages import checking


class EachHost(Machine):
    """A host's command counts as the rank with that host's index."""

    def __init__(self, job: Job, plan: Plan, run_id: str) -> None:
        super().__init__(job, plan, run_id)
        self._outcomes = [Outcome(node.index, node.label) for node in self.roster.active]
        self._unfinished = set(self.roster.active)

    def receive(self, index: int, message: from_agent.Message, now: float) -> None:
        super().receive(index, message, now)
        node = self.roster.nodes[index]
        if isinstance(message, from_agent.Exited):
            self._outcomes[index].returncode = message.returncode
            self._unfinished.discard(node)
        elif isinstance(message, from_agent.Ready):
            if node.problem:
                self._unfinished.discard(node)
            elif not self.exchange.stop:
                self._start(node)

    def lose(self, index: int, problem: Problem, now: float, heard: float | None = None) -> None:
        super().lose(index, problem, now, heard)
        self._unfinished.discard(self.roster.nodes[index])

    def _start(self, node: Node) -> None:
        self.stage, node.ranks, count = "train", range(node.index, node.index + 1), len(self._outcomes)
        start = to_agent.Start(
            run_id=Word(self._run_id), attempt=0, max_restarts=0, first_rank=node.index, world=count,
            node_rank=node.index, nodes=count, master_addr=Word(""), master_port=0, own_addr=Word(""),
            grace_if_lost=self._job.full_grace,
        )  # fmt: skip
        self.exchange.send(node, start)

    def _live(self) -> Step[Result]:
        verdict = None
        checking.call(self.exchange, self.roster.active)
        try:
            yield from self.exchange.until(lambda: not self._unfinished)
        except Stopped:
            verdict = self._interrupted()
        yield from self.stopping.end_all(Outcomes(self._outcomes), as_asked=verdict is not None)
        ranks = [RankResult(each.rank, each.host, each.returncode) for each in self._outcomes]
        worst = max(_status(each.returncode) for each in self._outcomes)
        return Result(self._run_id, verdict.exit_code or 1 if verdict else worst, 1, verdict, ranks=ranks)


def _status(returncode: int | None) -> int:
    return 125 if returncode is None else returncode if returncode >= 0 else 128 - returncode
