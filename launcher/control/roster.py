"""The state machine's picture of the job's hosts: what is known of each, which are in use, and which are spares.

A *spare* is a host that waits to take the place of another, or to join a job that is short of hosts.
"""

from __future__ import annotations

import copy
from collections.abc import Iterable

from ..config.plan import Plan
from ..diagnosis.hosts import Problem
from ..node.wire.evidence import GroupMemory
from ..node.wire.facts import Ailment, Facts, Health
from ..node.wire.spec import Grace
from .host_state import WITH_A_LINK, Checkup, HostEvent, HostState, after


class Node:
    """One host. `index` is its place in the plan, and `label` its name in messages."""

    def __init__(self, index: int, label: str) -> None:
        self.index, self.label = index, label
        self.busy_at = 0.0  # when its link last carried output, behind which an answer has to wait
        self.empty_at = 0.0  # for a lost host, the time by which it has surely ended its ranks
        self.grace_if_lost = Grace(0, 0)  # the grace that it gives its ranks if it loses touch with the controller
        self.start_over()

    def start_over(self) -> None:
        """Forget all that was learnt from its agent, since it is going to get a new one."""
        self._state = HostState.IDLE
        self.due = set(Checkup)  # the tests that it has yet to get
        self.facts: Facts | None = None
        self.health = Health([], {})
        self.ailments: list[Ailment] = []  # what the health check has found
        self.waits_for = ""  # describes another job's preprocessing, while the host waits for that
        self.problem: Problem | None = None  # why the job cannot use it
        self.ranks = range(0)
        self.own_addr = ""  # its own address on the route between the hosts, if that is known
        self.memory: GroupMemory | None = None  # the latest reading of its memory

    def take_over(self, facts: Facts) -> None:
        """Start from what the launching machine of a detached job has found out about it."""
        self._state, self.facts, self.health = HostState.HANDED_OVER, facts, facts.health or self.health
        self.due.discard(Checkup.DEEP_CHECK)

    @property
    def state(self) -> HostState:
        return self._state

    def advance(self, event: HostEvent) -> None:
        self._state = after(self._state, event)

    @property
    def linked(self) -> bool:
        """Whether it has a link, or one has been asked for."""
        return self._state in WITH_A_LINK

    @property
    def was_called(self) -> bool:
        return self._state not in (HostState.IDLE, HostState.HANDED_OVER)

    @property
    def is_checked(self) -> bool:
        return self._state in (HostState.CHECKED, HostState.PREPARED)


class Roster:
    """All hosts of a plan. The `active` ones are in use, in the order of their ranks."""

    def __init__(self, plan: Plan) -> None:
        self.nodes = [Node(index, host.label) for index, host in enumerate(plan.hosts)]
        self.active = self.nodes[: plan.size]
        self._spares = self.nodes[plan.size :]
        self._size, self._minimum = plan.size, plan.minimum
        self._pinned = self.nodes[0] if plan.pinned else None  # a host that the job cannot do without

    def of_only(self, node: Node) -> Roster:
        """Return a roster with this node alone, so that the stages can check and prepare it apart from the others."""
        alone = copy.copy(self)
        alone.active, alone._spares, alone._minimum = [node], [], 1
        return alone

    @property
    def is_short(self) -> bool:
        return len(self.active) < self._size

    @property
    def has_room(self) -> bool:
        """Tell whether the job would be short of hosts even if all its spares joined."""
        return self.is_short and len(self.active) + len(self.spares()) < self._size

    def troubled(self) -> list[Node]:
        return [node for node in self.active if node.problem]

    def problems(self) -> list[tuple[str, Problem]]:
        return [(node.label, node.problem) for node in self.active if node.problem]

    def spares(self) -> list[Node]:
        """List the spares that could be used, the healthy ones first."""
        return sorted((node for node in self._spares if not node.problem), key=lambda node: bool(node.ailments))

    def can_do_without(self, nodes: list[Node]) -> bool:
        return self._pinned not in nodes and len(self.active) - len(nodes) + len(self.spares()) >= self._minimum

    def can_go_on(self, also_without: Iterable[Node] = ()) -> bool:
        """Tell whether the job can do without the hosts that have a problem."""
        return self.can_do_without(list({*self.troubled(), *also_without}))

    def may_leave(self, node: Node) -> bool:
        return node is not self._pinned

    def has_a_spare_for(self, node: Node) -> bool:
        """Tell whether the node may leave, and a healthy spare is left after the troubled hosts have got theirs."""
        return self.may_leave(node) and sum(not spare.ailments for spare in self.spares()) > len(self.troubled())

    def replace(self, node: Node) -> Node | None:
        """Put a spare in the node's place, or go on without it."""
        place, best = self.active.index(node), self.spares()[:1]
        self.active[place : place + 1] = best
        self._spares = [spare for spare in self._spares if spare not in best]
        return best[0] if best else None

    def fill_up(self) -> list[Node]:
        """Take in spares, each at its place in the hostfile. Rank 0 stays on the host where it has last saved."""
        joining = self.spares()[: self._size - len(self.active)]
        for node in joining:
            self._spares.remove(node)
            later = (place for place, each in enumerate(self.active) if place and each.index > node.index)
            self.active.insert(next(later, len(self.active)), node)
        return joining

    def keep_as_a_spare(self, node: Node) -> None:
        self._spares.append(node)

    def call_again(self, node: Node) -> None:
        """Forget what is known of a host, so that it can be called afresh. Meanwhile it is not a spare."""
        self._spares = [spare for spare in self._spares if spare is not node]
        node.start_over()

    def assign_ranks(self) -> int:
        """Number the ranks of the active hosts, and return how many there are."""
        world = 0
        for node in self.active:
            node.ranks = range(world, world + (node.facts.ranks if node.facts else 0))
            world = node.ranks.stop
        return world
