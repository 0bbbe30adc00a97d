"""Finding the hosts that cannot connect to each other, in one round for any number of them.

The controller has each host's agent listen on a free TCP port, and then has the others connect to it. The deep check
uses this, and so does --grow before it lets a host join.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from ...node.wire import from_agent, to_agent
from ...node.wire.records import Record, Word
from ..exchange import Exchange, Resumable
from ..roster import Node


class Gap(Record):
    """A connection from one host to another that has failed."""

    caller: Node
    called: Node
    error: str

    def __str__(self) -> str:
        return f"{self.caller.label} cannot connect to {self.called.label} ({self.error})"


def listen(exchange: Exchange, nodes: Iterable[Node]) -> Resumable[dict[Node, to_agent.Probe]]:
    """Have each host listen on a free port. For each that does, return the order by which another connects to it."""
    offers = yield from exchange.ask(dict.fromkeys(nodes, to_agent.Listen(0, [])), from_agent.Listening)
    return {
        node: to_agent.Probe(offer.addresses or ["127.0.0.1"], offer.port, Word(offer.nonce))
        for node, offer in offers.items()
        if not offer.error
    }


def close_ports(exchange: Exchange, nodes: Iterable[Node]) -> Resumable[None]:
    yield from exchange.ask(dict.fromkeys(nodes, to_agent.ClosePort()), from_agent.PortClosed)


def find_gaps(exchange: Exchange, wanted: Mapping[Node, Sequence[Node]]) -> Resumable[list[Gap]]:
    """Have each host in `wanted` connect to those listed for it, and return the connections that fail.

    A host that is lost meanwhile makes no gap.
    """
    calls = yield from listen(exchange, wanted)
    called = {node: [each for each in others if each in calls] for node, others in wanted.items()}
    questions = {node: to_agent.ProbeAll([calls[each] for each in others]) for node, others in called.items()}
    replies = yield from exchange.ask(questions, from_agent.ProbedAll)
    yield from close_ports(exchange, calls)
    return [
        Gap(node, other, error)
        for node in wanted
        if node in replies
        for other, error in zip(called[node], replies[node].errors, strict=False)
        if error and other.linked
    ]
