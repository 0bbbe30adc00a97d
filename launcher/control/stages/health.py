"""The controller's side of the health check, which comes before each attempt and puts no load on the hosts.

Each host's agent reports the state of its GPUs and InfiniBand ports. What is wrong with those is called an ailment. A
host with one gives way to a spare host if there is one, but an ailment alone never ends or shrinks a job.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from ...diagnosis import kinds
from ...diagnosis.hosts import Problem
from ...node.wire import from_agent, to_agent
from ...node.wire.facts import PORT_FIX, Ailment, Health
from ..exchange import Exchange, Resumable
from ..host_state import Checkup
from ..roster import Node


def examine(exchange: Exchange, nodes: Sequence[Node]) -> Resumable[None]:
    """Bring each node's `ailments` up to date.

    A host is asked only if an attempt has been started since its last report.
    """
    due = [
        node for node in nodes if Checkup.HEALTH in node.due and node.facts and (node.facts.gpus or node.health.ports)
    ]
    # This needs no time-out, since the agent has its own.
    replies = yield from exchange.ask(dict.fromkeys(due, to_agent.Examine()), from_agent.Examined)
    for node, reply in replies.items():
        node.health = reply.health or Health([], node.health.ports)
        node.due.discard(Checkup.HEALTH)
    compare(nodes)


def compare(nodes: Sequence[Node]) -> None:
    """Set each node's `ailments` to those that it reported, plus the ports that are down only there.

    Most hosts have ports that nobody uses, so one that is down counts only if most other hosts have it up.
    """
    up = Counter(port for node in nodes for port, is_up in node.health.ports.items() if is_up)
    for node in nodes:
        reported = {each.port for each in node.health.ailments}
        down = (port for port, is_up in node.health.ports.items() if not is_up and port not in reported)
        down_only_here = [port for port in down if 2 * up[port] >= len(nodes)]
        causes = (f"InfiniBand port {port} is down, and up on other hosts" for port in down_only_here)
        node.ailments = [*node.health.ailments, *(Ailment(cause, PORT_FIX, is_sure=False) for cause in causes)]


def problem(node: Node) -> Problem | None:
    """Return the node's first ailment that is certain, as a `Problem`, for callers that may refuse a host."""
    return next((Problem(kinds.CHECK_FAILED, each.cause, each.fix) for each in node.ailments if each.is_sure), None)
