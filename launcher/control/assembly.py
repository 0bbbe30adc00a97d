"""Getting the hosts of an attempt together: connected, checked and prepared, with spares for those that fail.

This part of the controller's state machine runs before each attempt, which is one start of all ranks. A spare is a host
that waits to take the place of another. The stages themselves are in `stages/`.
"""

from __future__ import annotations

from collections.abc import Callable

from ..config.job import Job
from ..config.plan import Plan, check_ranks
from ..diagnosis import hosts, kinds
from ..diagnosis.fitness import Measurements
from ..errors import LaunchError
from ..node.wire.records import Word
from ..results import HostChange
from ..text.ranges import fold
from .exchange import Exchange, Failed, Resumable, Stopped
from .host_state import Checkup, HostState
from .outcomes import Outcomes
from .roster import Node
from .stages import checking, deep_check, health, sharing
from .stages.preparing import Preparation
from .stages.stopping import Stopping


class Assembly:
    """Leads the hosts through the stages before training, and records in `changes` which of them left or joined.

    `enter` is called with a stage's name and its hosts whenever one begins.
    """

    def __init__(
        self, exchange: Exchange, job: Job, plan: Plan, run_id: str, stopping: Stopping,
        enter: Callable[[str, list[Node]], object],
    ) -> None:  # fmt: skip
        self._exchange, self._roster, self._job, self._plan, self._enter = exchange, exchange.roster, job, plan, enter
        self.preparation = Preparation(exchange, job, run_id)
        self.changes: list[HostChange] = []
        self.measured: Measurements | None = None  # by the latest deep check
        self._stopping, self._run_id = stopping, run_id
        self._attempt = 0  # the number of the attempt that is being assembled
        self._ports: list[int] = []  # the master ports of earlier attempts, which are avoided
        self.health_warnings = health.Warnings(exchange)

    def run(self) -> Resumable[tuple[str, int]]:
        """Connect, check and prepare until all active hosts are ready, and return the master's address and port.

        A host that fails is replaced or left out. Raise `Failed` if the job cannot do without it.
        """
        exchange, roster, job = self._exchange, self._roster, self._job
        while True:
            yield from self._connect()
            self._enter("check", roster.active)
            yield from checking.check(exchange, job, self._plan)
            # The job waits for a host's health only if that could change anything.
            awaited = [node for node in roster.active if job.only_checks or roster.has_a_spare_for(node)]
            yield from health.examine(exchange, awaited, job.only_checks)
            self.health_warnings.ask(roster.active)
            health.compare(roster.active)
            if self._set_aside_the_ailing():
                continue
            needs_a_deep_check = job.deep_check and any(Checkup.DEEP_CHECK in node.due for node in roster.active)
            if needs_a_deep_check and (job.only_checks or not roster.troubled()):
                yield from self.check_deeply()
            if self._plan.grows and not roster.troubled():
                yield from self._check_the_folder_is_shared()
            stage, master = "check", None if roster.troubled() else (yield from self._find_master())
            if master and job.prepare and not job.only_checks and not self._is_prepared():
                self._enter(stage := "prepare", roster.active)
                yield from self.preparation.run()
            troubled = roster.troubled()
            if exchange.stop:
                raise Stopped
            if master and not troubled:
                self._ports = [*self._ports[-100:], master[1]]
                return master
            if not roster.can_go_on() or job.only_checks:
                raise Failed(hosts.verdict(roster.problems(), stage))
            self._replace(troubled)

    def _is_prepared(self) -> bool:
        return all(node.state is HostState.PREPARED for node in self._roster.active)

    def regroup(self, next_attempt: int) -> None:
        """Replace the hosts that have a problem, and take in those that have come back."""
        self._attempt = next_attempt
        self._replace(self._roster.troubled())
        if joining := [node.label for node in self._roster.fill_up()]:
            self.changes += (HostChange(next_attempt, host, "joined") for host in joining)
            self._exchange.say(f"the job grows to {len(self._roster.active)} hosts, with {fold(joining)}")

    def check_deeply(self) -> Resumable[list[str]]:
        """Run the deep check. Set `problem` on each host that fails it, and return a line for each finding."""
        nodes = [node for node in self._roster.active if not node.problem]
        check = deep_check.DeepCheck(self._exchange, nodes)
        self.measured = check.measured
        try:
            yield from check.run()
        except Stopped:
            yield from self._stopping.end_all(Outcomes([]))
            raise
        yield from self._stopping.end_all(Outcomes([]))
        return deep_check.conclude(self._exchange, self._job, nodes, check.measured)

    def _connect(self) -> Resumable[None]:
        """Connect to the hosts that have not been called yet. At a rendezvous without node ranks, sort them by name."""
        roster, rendezvous = self._roster, self._plan.rendezvous
        if fresh := [node for node in roster.active if not node.was_called]:
            self._enter("connect", fresh)
            yield from checking.connect(self._exchange, fresh)
            if rendezvous and rendezvous.node_rank is None:
                roster.active[1:] = sorted(roster.active[1:], key=lambda node: (len(node.label), node.label))

    def _check_the_folder_is_shared(self) -> Resumable[None]:
        if new := [node for node in self._roster.active[1:] if Checkup.SHARED_FOLDER in node.due]:
            yield from sharing.warn_unless_shared(self._exchange, new, Word(f"{self._run_id}.cwd{len(self.changes)}"))
        for node in new:
            node.due.discard(Checkup.SHARED_FOLDER)

    def _find_master(self) -> Resumable[tuple[str, int] | None]:
        """Number the ranks, and find an address and port at which they can meet, or None if a host has a problem."""
        try:
            check_ranks(self._job, self._roster.assign_ranks())
        except LaunchError as error:
            # Only the first attempt is refused for this. A later one may have fewer ranks because hosts were lost.
            if not self._attempt:
                raise Failed(kinds.BAD_OPTION.verdict(str(error), "check")) from None
        port = 0 if self._plan.rendezvous else self._job.master_port or 0
        return (yield from checking.find_master(self._exchange, self._job, self._plan, port, self._ports))

    def _set_aside_the_ailing(self) -> bool:
        """Swap each host that the health check has faulted for a healthy spare, or else warn of that host.

        Return whether any was swapped. A swapped host becomes a spare, since its replacement may turn out worse.
        """
        roster, changes_before = self._roster, len(self.changes)
        for node in [node for node in roster.active if not node.problem]:
            if self._job.only_checks and health.problem(node):
                node.problem = health.problem(node)
            elif node.ailments and roster.has_a_spare_for(node):
                self._take_out(node, (health.problem(node) or node.ailments[0]).cause)
                roster.keep_as_a_spare(node)
            else:
                self.health_warnings.add(node, node.ailments)
        self.health_warnings.give()
        return len(self.changes) > changes_before

    def _replace(self, nodes: list[Node]) -> None:
        for node in nodes:
            self._exchange.dismiss(node)
            self._take_out(node, node.problem.cause if node.problem else "")

    def _take_out(self, node: Node, cause: str) -> None:
        spare = self._roster.replace(node)
        instead = f"{spare.label} takes its place" if spare else "the job goes on without it"
        self._exchange.say(f"{node.label}: {cause}; {instead}", warning=True)
        self.changes.append(HostChange(self._attempt, node.label, "left", cause, spare.label if spare else None))
