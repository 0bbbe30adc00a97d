"""The job's hosts: those in use, in rank order, and the spares."""

from __future__ import annotations

import copy
from collections.abc import Iterable

from ..config.plan import Plan
from ..diagnosis.hosts import Problem
from ..node.wire.evidence import GroupMemory
from ..node.wire.facts import Ailment, Facts, Health
from ..node.wire.spec import Grace


class Node:
    def __init__(self, index: int, label: str) -> None:
        self.index, self.label = index, label
        self.busy_at = 0.0  # when its link last carried output, behind which an answer has to wait
        self.empty_at = 0.0  # once it is lost: by when it has surely ended its ranks
        self.grace_if_lost = Grace(0, 0)  # what it then gives them
        self.start_over()

    def start_over(self) -> None:
        """Forget all that holds for only one agent."""
        self.called = False  # a link has been asked for
        self.linked = False
        self.facts: Facts | None = None
        self.health = Health([], {})
        self.ailments: list[Ailment] = []
        self.checked = False
        self.deep_checked = False
        self.knows_the_folder = False  # whether it shares the working folder
        self.is_examined = False  # since the last attempt began
        self.prepared = False
        self.is_leaving = False  # it is ending its ranks by itself, and can still be heard
        self.waits_for = ""  # another job's preprocessing
        self.problem: Problem | None = None
        self.ranks = range(0)
        self.own_addr = ""
        self.memory: GroupMemory | None = None  # as last heard


class Roster:
    def __init__(self, plan: Plan) -> None:
        self.nodes = [Node(index, host.label) for index, host in enumerate(plan.hosts)]
        self.active = self.nodes[: plan.size]
        self._spares = self.nodes[plan.size :]
        self._size, self._minimum = plan.size, plan.minimum
        self._pinned = self.nodes[0] if plan.pinned else None

    def of_only(self, node: Node) -> Roster:
        """Return a roster by which the stages take that node through on its own."""
        alone = copy.copy(self)
        alone.active, alone._spares, alone._minimum = [node], [], 1
        return alone

    @property
    def is_short(self) -> bool:
        return len(self.active) < self._size

    @property
    def has_room(self) -> bool:
        """Tell whether it would be short even with its spares."""
        return self.is_short and len(self.active) + len(self.spares()) < self._size

    def troubled(self) -> list[Node]:
        return [node for node in self.active if node.problem]

    def problems(self) -> list[tuple[str, Problem]]:
        return [(node.label, node.problem) for node in self.active if node.problem]

    def spares(self) -> list[Node]:
        """The best come first."""
        return sorted((node for node in self._spares if not node.problem), key=lambda node: bool(node.ailments))

    def can_do_without(self, nodes: list[Node]) -> bool:
        return self._pinned not in nodes and len(self.active) - len(nodes) + len(self.spares()) >= self._minimum

    def can_go_on(self, also_without: Iterable[Node] = ()) -> bool:
        """Tell whether it can do without the troubled hosts."""
        return self.can_do_without(list({*self.troubled(), *also_without}))

    def may_leave(self, node: Node) -> bool:
        return node is not self._pinned

    def has_a_spare_for(self, node: Node) -> bool:
        """Tell whether one is left that is not known to ail."""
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
        """It is no spare until it is kept as one."""
        self._spares = [spare for spare in self._spares if spare is not node]
        node.start_over()

    def assign_ranks(self) -> int:
        world = 0
        for node in self.active:
            node.ranks = range(world, world + (node.facts.ranks if node.facts else 0))
            world = node.ranks.stop
        return world
