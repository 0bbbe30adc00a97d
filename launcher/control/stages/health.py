"""The controller's side of the health check, which comes with each attempt and puts no load on the hosts.

Each host's agent reports the state of its GPUs and InfiniBand ports. What is wrong with those is called an ailment. A
host with one gives way to a spare host if there is one, but an ailment alone never ends or shrinks a job. So without a
spare the ranks start at once, and the findings follow as warnings.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from ...diagnosis import hosts, kinds
from ...diagnosis.hosts import HostWarning, Problem
from ...node.wire import from_agent, to_agent
from ...node.wire.facts import PORT_FIX, Ailment, Health, Port
from ...text.words import plural
from ..exchange import Exchange, Resumable
from ..host_state import Checkup
from ..roster import Node
from . import checking

_GATHER_SECONDS = 1.0  # how long a late finding waits for those of other hosts, so that equal ones share a line


def examine(exchange: Exchange, nodes: Sequence[Node], is_a_check: bool = False) -> Resumable[None]:
    """Bring each node's `health` up to date, and wait for that.

    For `launch check`, it is a finding if nvidia-smi has said nothing.
    """
    questions = dict.fromkeys(_take_those_due(nodes), to_agent.Examine(is_awaited=True))
    replies = yield from exchange.ask(questions, from_agent.Examined)  # the agent has a time-out of its own
    for node, reply in replies.items():
        _store(node, reply.health or Health([], node.health.ports, unread="it did not answer"))
        if is_a_check and node.health.unread:
            cause = f"the health of its GPUs is not known without nvidia-smi, and {node.health.unread}"
            node.health.ailments.append(Ailment(cause, "Jobs run without it.", is_sure=False))


def _take_those_due(nodes: Sequence[Node]) -> list[Node]:
    """Mark as asked, and list, the hosts with GPUs or ports that were not asked since the last attempt began."""
    due = [
        node
        for node in nodes
        if Checkup.HEALTH in node.due and node.facts and not node.problem
        if node.facts.gpus or node.facts.infiniband or not node.facts.gpus_are_counted
    ]
    for node in due:
        node.due.discard(Checkup.HEALTH)
    return due


def _store(node: Node, health: Health) -> None:
    node.health = health
    if node.facts and health.busy_gpus:
        node.facts.busy_gpus = list(health.busy_gpus)


class Warnings:
    """Warns of the findings about hosts that stay in the job, each once."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._known: set[tuple[str, HostWarning]] = set()  # each with its host
        self._waiting: list[tuple[str, HostWarning]] = []
        self._due_at = math.inf
        self.unanswered: set[Node] = set()

    def ask(self, nodes: Sequence[Node]) -> None:
        """Ask these hosts for their health, without waiting. The answers go to `hear`."""
        for node in _take_those_due(nodes):
            self.unanswered.add(node)
            self._exchange.send(node, to_agent.Examine(is_awaited=False))

    def add(self, node: Node, ailments: Sequence[Ailment]) -> None:
        """Take in a host's ailments, and the processes of others on its GPUs, for the next `give`."""
        warnings = [HostWarning(each.cause, each.fix) for each in ailments]
        warnings += [hosts.busy_gpus(node.health.busy_gpus)] if node.health.busy_gpus else []
        if new := [(node.label, each) for each in warnings if (node.label, each) not in self._known]:
            self._known.update(new)
            self._waiting += new
            self._due_at = min(self._due_at, self._exchange.now + _GATHER_SECONDS)

    def hear(self, node: Node, health: Health) -> None:
        """Take in an answer that the job has not waited for."""
        self.unanswered.discard(node)
        _store(node, health)
        self.add(node, health.ailments)

    def give_when_due(self) -> float:
        """Give the warnings that have waited long enough, and return when to call again."""
        if self._exchange.now >= self._due_at:
            self.give()
        return self._due_at

    def give(self) -> None:
        checking.warn(self._exchange, self._waiting)
        self._waiting, self._due_at = [], math.inf


def compare(nodes: Sequence[Node]) -> None:
    """Set each node's `ailments` to those that it reported, plus what its InfiniBand lacks of the other hosts'.

    NCCL takes whichever ports are up, so their number and rates count, and their names do not. Beside InfiniBand,
    Ethernet ports are taken to serve something else.
    """
    used = {
        node: {name: port for name, port in node.health.ports.items() if port.is_used}
        for node in nodes
        if node.facts and node.facts.infiniband
    }
    only_ethernet = all(port.is_ethernet for ports in used.values() for port in ports.values())
    fastest_first = {
        node: sorted((each for each in ports.items() if each[1].is_ethernet == only_ethernet), key=_slowness)
        for node, ports in used.items()
    }
    count = int(_usual([len(ports) for ports in fastest_first.values()]))
    complete = [ports for ports in fastest_first.values() if len(ports) >= count]
    rates = [_usual([ports[place][1].rate for ports in complete]) for place in range(count)]
    for node in nodes:
        is_explained = node not in used or any(each.port for each in node.health.ailments)
        lacks = () if is_explained else _shortcomings(fastest_first[node], rates)
        node.ailments = [*node.health.ailments, *(Ailment(cause, PORT_FIX, is_sure=False) for cause in lacks)]


def _slowness(named: tuple[str, Port]) -> float:
    return -named[1].rate


def _usual(values: list[float]) -> float:
    """Return the most that at least half of the values reach."""
    return sorted(values)[len(values) // 2] if values else 0


def _shortcomings(ports: list[tuple[str, Port]], usual_rates: list[float]) -> Iterator[str]:
    """Compare a host's ports with the usual ones. Both lists have the fastest first."""
    if len(ports) < len(usual_rates):
        yield f"it has {plural(len(ports), 'active InfiniBand port')}, and other hosts {len(usual_rates)}"
        return
    for (name, port), usual in zip(ports, usual_rates, strict=False):
        if 0 < port.rate < usual:
            yield f"InfiniBand port {name} runs at {port.rate:g} Gb/s, and those of other hosts at {usual:g}"


def problem(node: Node) -> Problem | None:
    """Return the node's first ailment that is certain, as a `Problem`, for callers that may refuse a host."""
    return next((Problem(kinds.CHECK_FAILED, each.cause, each.fix) for each in node.ailments if each.is_sure), None)
