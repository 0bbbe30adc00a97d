"""--grow: hosts that have left are called again, and are checked and prepared beside the running attempt.

This is part of the controller's state machine. Each absent host has a task, a generator with an exchange of its own, so
none of this holds up the job or another host. A host that is ready becomes a spare. One further task tests the spares'
connections and puts them in `joining`, upon which `stages/training.py` stops the ranks for a larger attempt.
"""

from __future__ import annotations

import math
import signal
from collections import defaultdict

from ..config.job import Job
from ..config.plan import Plan
from ..diagnosis import kinds
from ..diagnosis.hosts import Problem
from ..node.wire import from_agent, to_agent
from ..text.ranges import fold
from .assembly import Assembly
from .exchange import Exchange, Failed, Resumable
from .roster import Node
from .stages import checking, health, reaching
from .stages.attempt import Attempt
from .stages.preparing import Preparation

_FIRST_PAUSE, _LONGEST_PAUSE = 2.0, 60.0  # seconds between two calls to an absent host
_MOST_DEPARTURES, _A_DAY = 3, 86400.0  # a host that has left this often within a day stays out
_OTHER_HOSTS_TIMEOUT = 30.0  # how long a ready host waits for others, so that the ranks stop once for all of them


class Growth:
    """Brings absent hosts back. The train stage calls `begin` and `end` around each attempt, and the machine `step`."""

    def __init__(self, exchange: Exchange, job: Job, plan: Plan, assembly: Assembly) -> None:
        self._exchange, self._roster, self._job, self._plan = exchange, exchange.roster, job, plan
        self._assembly = assembly
        self.joining: list[Node] = []  # the hosts that are ready to join, and for which the ranks should stop
        self.preparations: dict[Node, Preparation] = {}  # the --prepare that is running on each returning host
        self._invited: list[Node] = []  # the hosts for which the last attempt was stopped
        self._attempt: Attempt | None = None
        # Each absent host's task and its exchange. The key None has `_choose_who_joins`.
        self._tasks: dict[Node | None, tuple[Exchange, Resumable[None]]] = {}
        self._on_their_way: set[Node] = set()  # those that are being connected, checked or prepared
        self._to_call: set[Node] = set()  # the hosts to call again at once, without the usual pause
        self._left_at: dict[str, list[float]] = defaultdict(list)  # the times at which each host has left the job
        self._changes_seen = 0  # how many of the assembly's `changes` are counted in `_left_at`
        self._unfit: dict[str, Problem] = {}  # the faulty hosts, by a machine id that changes with a reboot
        self._told: set[tuple[str, str]] = set()  # the warnings given so far, each with its host

    def begin(self, attempt: Attempt) -> None:
        """Give each host that this attempt lacks a task, and start the task that lets them join."""
        if not self._plan.grows:
            return
        self._attempt, exchange, roster = attempt, self._exchange, self._roster
        changes = self._assembly.changes[self._changes_seen :]
        left = {change.host for change in changes if change.change == "left" and change.attempt}
        # A host that failed after the ranks were stopped for it counts as having left, too.
        for label in left | {node.label for node in self._invited if node.problem}:
            self._left_at[label].append(exchange.now)
        self._changes_seen = len(self._assembly.changes)
        absent = [node for node in roster.nodes if node.was_called and node not in attempt.nodes]
        for node in absent:
            if node not in self._tasks:
                side = exchange.beside(roster.of_only(node))
                self._tasks[node] = side, self._bring_back(side, node)
        side = exchange.beside(roster)
        self._tasks[None] = side, self._choose_who_joins(side)
        awaited = [node.label for node in absent if not self._leaves_too_often(node.label)]
        if awaited and roster.has_room and not self._plan.rendezvous:
            exchange.say(f"the job grows again when {fold(awaited)} can be used (--grow)")
        self.step()

    def end(self) -> None:
        """Note that the attempt is over. Hosts that are on their way go on, but no other is called until `begin`."""
        self._attempt, self._invited, self.joining = None, self.joining, []
        if chooser := self._tasks.pop(None, None):
            self._exchange.close(chooser[0])

    def keep_out(self, node: Node, problem: Problem) -> None:
        """Refuse a faulty host until it has been rebooted, since its checks may well pass."""
        if node.facts:
            self._unfit[node.facts.machine] = problem

    @property
    def wake(self) -> float:
        return min((side.wake for side, _ in self._tasks.values()), default=math.inf)

    def step(self) -> None:
        """Resume every task."""
        for side, task in self._tasks.values():
            side.now, side.wake = self._exchange.now, math.inf
            if not self._exchange.stop:
                next(task, None)

    def _leaves_too_often(self, label: str) -> bool:
        """Tell whether a host has left the job too often to be taken back. If so, the user is warned once."""
        if sum(self._exchange.now - each < _A_DAY for each in self._left_at[label]) < _MOST_DEPARTURES:
            return False
        self._say_once(label, f"it has left the job {_MOST_DEPARTURES} times within a day, so it is left out for a day")
        return True

    def _say_once(self, label: str, text: str) -> None:
        if (label, text) not in self._told:
            self._told.add((label, text))
            self._exchange.say(f"{label}: {text}", warning=True)

    def _turn_away(self, node: Node, problem: Problem) -> None:
        self._say_once(node.label, f"it answers, but cannot join: {problem.cause}. {problem.fix}".strip())
        self._exchange.lose(node, problem)

    def _is_wanted(self, node: Node) -> bool:
        attempt = self._attempt
        return bool(node.problem and attempt and node not in attempt.nodes and self._roster.has_room)

    def _bring_back(self, side: Exchange, node: Node) -> Resumable[None]:
        """Run one host's task: whenever the job wants the host, call it at growing intervals until it is a ready spare.

        A node that dials in at a rendezvous is only waited for. The node that comes may not be the one that left.
        """
        node_dials_in, pause = self._plan.rendezvous is not None, _FIRST_PAUSE
        while True:
            yield from side.until(lambda: self._is_wanted(node))
            yield from side.until(lambda: node in self._to_call, _FIRST_PAUSE if node_dials_in else pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
            self._to_call.discard(node)
            if not self._is_wanted(node) or (not node_dials_in and self._leaves_too_often(node.label)):
                continue
            self._roster.call_again(node)
            if not node_dials_in:
                self._on_their_way.add(node)
            yield from checking.connect(side, [node])
            self._on_their_way.add(node)
            yield from self._make_ready(side, node)
            self._on_their_way.discard(node)
            if not node.problem:
                self._to_call.discard(node)
                self._roster.keep_as_a_spare(node)
                yield from side.until(lambda: node.problem)
                pause = _FIRST_PAUSE if node.ranks else pause
            elif not node.problem.kind.host_is_absent:
                self._turn_away(node, node.problem)

    def _make_ready(self, side: Exchange, node: Node) -> Resumable[None]:
        """Check and prepare a returning host. If it could not start its ranks, set its `problem`."""
        if not node.problem and self._leaves_too_often(node.label):
            self._exchange.lose(node, Problem(kinds.CHECK_FAILED, "it has left the job too often"))
            return
        peers = [each for each in self._roster.active if each.is_checked]
        yield from checking.check(side, self._job, self._plan, peers)
        yield from health.examine(side, [node])
        health.compare([*peers, node])
        if node.facts and not node.problem:
            node.problem = self._unfit.get(node.facts.machine) or checking.gpu_problem(node) or health.problem(node)
        if self._job.prepare and not node.problem:
            self.preparations[node] = self._assembly.preparation.on(side)
            try:
                yield from self.preparations[node].run()
            except Failed as failure:
                yield from side.ask({node: to_agent.Stop(self._job.full_grace, signal.SIGTERM)}, from_agent.Idle)
                node.problem = Problem(kinds.CHECK_FAILED, failure.verdict.summary, "It is not run there again.")
                self.keep_out(node, node.problem)
            del self.preparations[node]

    def _choose_who_joins(self, side: Exchange) -> Resumable[None]:
        """Wait for spares, test their connections, and put those that pass in `joining`.

        The ranks are stopped only for hosts that have just connected to all others, both ways.
        """
        roster = self._roster
        while not self.joining and roster.is_short:
            yield from side.until(roster.spares)
            yield from self._await_the_others(side)
            ready = roster.spares()
            # A host may be lost and come back before the answers are in. Its facts are then new, and it does not join
            # yet.
            facts_before = {node: node.facts for node in ready}
            wanted = dict.fromkeys(roster.active, ready)
            wanted |= {node: [each for each in (*roster.active, *ready) if each is not node] for node in ready}
            for gap in (yield from reaching.find_gaps(side, wanted)):
                if not (gap.caller.problem or gap.called.problem):
                    newcomer = gap.caller if gap.caller in ready else gap.called
                    self._turn_away(newcomer, Problem(kinds.CHECK_FAILED, str(gap), "Check the routes and firewalls."))
            self.joining = [node for node in ready if node.facts is facts_before[node] and not node.problem]

    def _await_the_others(self, side: Exchange) -> Resumable[None]:
        """Once one host is ready, wait a while for more.

        Hosts that went together often come back together, so each that is still away is called once more.
        """
        roster = self._roster
        if self._plan.rendezvous:
            yield from side.until(lambda: not roster.has_room, 2 * _FIRST_PAUSE)  # time for waiting nodes to dial again
        else:
            away = (node for node in self._tasks if node and (node.problem or not node.is_checked))
            self._to_call = {
                node for node in away if node not in roster.active and not self._leaves_too_often(node.label)
            }
            yield from side.pause(side.now)  # yield once, so that those hosts' tasks see `_to_call`
        yield from side.until(
            lambda: not ((self._to_call or self._on_their_way) and roster.has_room), _OTHER_HOSTS_TIMEOUT
        )
        self._to_call = set()
