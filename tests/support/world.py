"""The state machine among pretend agents, with its invariants checked at every step."""

import math
from collections import deque

from simulation import exited, raised, ready, routine_answer

from launcher.config.job import build
from launcher.control.exchange import Connect, Dismiss, Emit, Send, StopRequest, Sweep
from launcher.control.lives.training import TrainingLife
from launcher.control.machine import Machine
from launcher.diagnosis.hosts import Problem
from launcher.diagnosis.kinds import HOST_LOST, HOST_UNREACHABLE
from launcher.events import Notice
from launcher.node.processes.shutdown import LEFTOVER_GRACE
from launcher.node.wire import from_agent, messages, to_agent
from launcher.runtime.briefing import beat_period
from launcher.runtime.planning import make_plan

PEER_GONE = "RuntimeError: Connection closed by peer"
ERRORS = ["ValueError: x", PEER_GONE, "RuntimeError: Timed out waiting 9ms", "RuntimeError: uncorrectable ECC error"]


class World:
    """Agents that answer in order, but at any pace, and that may fail at any moment."""

    def __init__(self, chance, environ=None, **options):
        self.chance, self.now = chance, 0.0
        self.job = build("train.py", (), options)
        self.plan = make_plan(self.job, environ or {})
        self.machine = Machine(self.job, self.plan, "run", TrainingLife)
        self.down, self.probed, self.calls, self.sizes, self.stops_for_growth = set(), set(), [], [], 0
        self.queues, self.running, self.raised, self.prepared = {}, {}, set(), set()
        self.stopped_at = None
        self.orphaned_until, self.sweeps = {}, []  # by lost node: when it ends its ranks by itself
        self.started, self.started_at = [], 0.0
        self.said, self.boots = [], 0
        self.graces = {}  # by node: what it gives its ranks once it is lost
        self.ranks_hang = bool(chance and self.job.hang_timeout and chance.random() < 0.2)

    @property
    def attempts(self):
        return len(set(self.started))

    def step(self):
        actions = self.machine.step(self.now)
        if any(isinstance(action, Send) and isinstance(action.message, to_agent.Start) for action in actions):
            self.check_the_start()
            assert all(end <= self.now for end in self.orphaned_until.values()), "a lost host still has ranks"
            assert not self.machine.exchange.stop
        for action in actions:
            if isinstance(action, Connect):
                self.connect(action.node)
            elif isinstance(action, Emit) and isinstance(action.event, Notice):
                self.said.append(action.event.text)
                if "can join" in action.event.text:
                    self.check_the_stop_for_growth()
            elif isinstance(action, Sweep):
                self.sweeps.append(action.node)
            elif isinstance(action, Dismiss):
                self.cut_off(action.node, heard=self.now)
            elif isinstance(action, Send) and action.node in self.queues:
                self.obey(action.node, action.message)

    def check_the_start(self):
        active = [each.index for each in self.machine.roster.active]
        assert not any(ranks - {-1} for ranks in self.running.values()), "the last attempt is still alive"
        assert not any(self.running.get(node) for node in active), "preprocessing is still alive"
        assert self.plan.minimum <= len(set(active)) == len(active) <= self.plan.size
        self.sizes.append(len(active))

    def connect(self, node):
        assert node not in self.queues, "it has two agents"
        self.calls.append((node, self.now))
        self.prepared.discard(node)
        self.probed.discard(node)
        if node in self.down:
            self.queues[node] = deque([Problem(HOST_UNREACHABLE, "down")])
        else:
            self.queues[node], self.running[node] = deque([None, ready(f"n{node}.{self.boots}", 2)]), set()

    def lose(self, node, heard=None):
        self.cut_off(node, self.now if heard is None else heard)
        self.machine.lose(node, Problem(HOST_LOST, "gone"), self.now, heard)

    def leave(self, node):
        """Its agent ends its ranks by itself, and says so."""
        self.queues[node].append(from_agent.Leaving("its agent got SIGTERM"))
        self.obey(node, to_agent.Stop(self.graces[node], 15))
        self.queues[node].append(Problem(HOST_LOST, "its link closed"))

    def check_the_stop_for_growth(self):
        joining = {each.index for each in self.machine.roster.spares()}
        assert self.job.grow
        assert self.sizes[-1] < self.plan.size, "a job of full size was stopped"
        assert joining & self.probed, "the ranks were stopped for no host that reaches the others"
        assert not self.job.prepare or joining <= self.prepared, "the ranks were stopped before the host was prepared"
        self.stops_for_growth += 1

    def cut_off(self, node, heard):
        """Its agent may not notice, and then keeps its ranks until its own deadline and the grace after it."""
        self.queues.pop(node, None)
        if self.running.pop(node, set()) - {-1}:
            grace = self.graces[node].longest + LEFTOVER_GRACE
            self.orphaned_until[node] = heard + self.job.node_timeout + 2 * beat_period(self.job) + grace + 1

    def obey(self, node, message):
        assert to_agent.decode(messages.encode(message)[9:]) == message
        if answer := routine_answer(message):
            self.queues[node].append(answer)
        elif isinstance(message, to_agent.Prepare) and node in self.prepared:
            self.queues[node].append(from_agent.Prepared("t", skipped=True))
        elif isinstance(message, to_agent.Prepare):
            self.running[node] = {-1}
        elif isinstance(message, to_agent.Start):
            active = {each.index for each in self.machine.roster.active}
            assert not self.job.prepare or active <= self.prepared, "a rank started before the barrier"
            self.running[node], self.raised = {message.first_rank, message.first_rank + 1}, set()
            self.started.append(message.attempt)
            self.started_at, self.graces[node] = self.now, message.grace_if_lost
        elif isinstance(message, to_agent.Stop):
            self.stopped_at = self.stopped_at or self.now
            ends = [exited(r, 1, raised=True) if r in self.raised else exited(r, -15, True) for r in self.running[node]]
            self.queues[node] += [*ends, from_agent.Idle([])]
            self.running[node] = set()

    def deliver(self, node):
        message = self.queues[node].popleft()
        if message is None:
            self.machine.linked(node)
        elif isinstance(message, Problem):
            del self.queues[node]
            self.running.pop(node, None)
            self.machine.lose(node, message, self.now)
        elif isinstance(message, from_agent.Leaving):
            self.machine.hear_that_it_leaves(node, Problem(HOST_LOST, message.reason), self.now, self.now)
        else:
            self.probed |= {node} if isinstance(message, from_agent.ProbedAll) else set()
            self.prepared |= {node} if isinstance(message, from_agent.Prepared) else set()
            self.machine.receive(node, message, self.now)

    def fail(self, rank, error):
        self.raised.add(rank)
        node = next(node for node, ranks in self.running.items() if rank in ranks)
        self.queues[node].append(raised(rank, error))

    def end(self, node, rank, returncode):
        self.running[node].remove(rank)
        self.queues[node].append(exited(rank, returncode, raised=rank in self.raised))
        if rank == -1 and not returncode:
            self.queues[node].append(from_agent.Prepared("t", skipped=False))

    def settle(self, until=0.0):
        while True:
            self.step()
            waiting = [node for node, queue in self.queues.items() if queue]
            if waiting:
                self.deliver(waiting[0])
            elif self.now < until and not self.machine.result:
                self.now = min(self.machine.exchange.wake, until)
            else:
                return self.machine.result

    def anything(self, trouble):
        chance, roll = self.chance, self.chance.random()
        waiting = [node for node, queue in self.queues.items() if queue]
        alive = [(node, rank) for node, ranks in self.running.items() for rank in ranks]
        alive = [(node, rank) for node, rank in alive if rank == -1 or not self.ranks_hang]
        if roll < trouble / 8 and self.queues:
            node = chance.choice(list(self.queues))
            self.lose(node, chance.choice([self.now, self.now, self.now - self.job.node_timeout, math.inf]))
        elif roll < trouble / 7.9 and (node := next((node for node, rank in alive if rank >= 0), None)) is not None:
            self.leave(node)
        elif roll < trouble / 7.7:
            self.machine.abort("KeyError: 1")
        elif roll < trouble / 6:
            chance.choice(
                [self.machine.kill, lambda: self.machine.request_stop(StopRequest(2, warning=roll < 0.007))]
            )()
        elif waiting and roll < 0.7:
            self.deliver(chance.choice(waiting))
        elif alive and roll < 0.9:
            node, rank = chance.choice(alive)
            if chance.random() < trouble * 3 and rank >= 0 and rank not in self.raised:
                self.fail(rank, chance.choice(ERRORS))
            else:
                broken = chance.choice([-7, -9, 3]) if chance.random() < trouble * 2 else 0
                self.end(node, rank, chance.choice([0, 1, 1, 1]) if rank in self.raised else broken)
        elif self.sweeps and roll < 0.91:
            if (node := self.sweeps.pop()) % 2:  # the others cannot be reached
                self.orphaned_until.pop(node, None)
                self.machine.swept(node)
        else:
            self.now += chance.expovariate(2)
            for node, queue in self.queues.items():
                quiet = self.now - self.started_at if self.running.get(node) else 0
                queue.append(from_agent.Beat(0, False, quiet))
