"""The life of `launch exec`: a command runs once on each host, to its own end, whatever becomes of the others.

There is no barrier, so a host starts as soon as it is ready. Its command counts as the rank with that host's index.
"""

from __future__ import annotations

from ...diagnosis.outcome import Outcome
from ...node.wire import from_agent, to_agent
from ...node.wire.records import Word
from ...results import RankResult, Result
from ..exchange import Resumable, Stopped
from ..machine import Life, Machine
from ..outcomes import Outcomes
from ..roster import Node
from ..stages import checking


class EachHost(Life):
    """Starts the command on each host that is ready, and ends with the worst of their exit statuses."""

    def __init__(self, machine: Machine) -> None:
        super().__init__(machine)
        self._outcomes = {node: Outcome(node.index, node.label) for node in machine.roster.active}

    def hear(self, node: Node, message: from_agent.Message) -> None:
        if isinstance(message, from_agent.Exited):
            self._outcomes[node].returncode = message.returncode
        elif isinstance(message, from_agent.Ready) and not (node.problem or self.machine.exchange.stop):
            self._start(node)

    def _start(self, node: Node) -> None:
        machine, count = self.machine, len(self._outcomes)
        machine.stage, node.ranks = "exec", range(node.index, node.index + 1)
        start = to_agent.Start(
            run_id=Word(machine.run_id), attempt=0, max_restarts=0, first_rank=node.index, world=count,
            node_rank=node.index, nodes=count, master_addr=Word(""), master_port=0, own_addr=Word(""),
            grace_if_lost=machine.job.full_grace,
        )  # fmt: skip
        machine.exchange.send(node, start)

    def _have_all_ended(self) -> bool:
        return all(node.problem or outcome.returncode is not None for node, outcome in self._outcomes.items())

    def live(self) -> Resumable[Result]:
        machine, outcomes, verdict = self.machine, list(self._outcomes.values()), None
        checking.call(machine.exchange, machine.roster.active)
        try:
            yield from machine.exchange.until(self._have_all_ended)
        except Stopped:
            verdict = machine.interrupted()
        yield from machine.stopping.end_all(Outcomes(outcomes), as_asked=verdict is not None)
        ranks = [RankResult(each.rank, each.host, each.returncode) for each in outcomes]
        worst = max(_status(each.returncode) for each in outcomes)
        return Result(machine.run_id, verdict.exit_code or 1 if verdict else worst, 1, verdict, ranks=ranks)


def _status(returncode: int | None) -> int:
    """Turn a return code into a shell's exit status. It is 125 if the command's end was never heard of."""
    return 125 if returncode is None else returncode if returncode >= 0 else 128 - returncode
