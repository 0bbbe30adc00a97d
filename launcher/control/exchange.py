"""The state machine's only contact with the world: what it has heard, and what it wants done.

Stages are generators that yield whenever they need more news. Time is whatever the caller last said it was.
"""

from __future__ import annotations

import dataclasses
import math
import signal
from collections.abc import Callable, Generator, Mapping
from typing import Any, NamedTuple, TypeVar

from ..diagnosis import kinds
from ..diagnosis.hosts import Problem
from ..events import Event, Notice
from ..node.wire import from_agent, to_agent
from ..node.wire.records import Record
from ..results import Verdict
from ..text.words import signal_name
from .host_state import HostEvent
from .roster import Node, Roster

T = TypeVar("T")
Step = Generator[None, None, T]


class Connect(Record):
    node: int


class Send(Record):
    node: int
    message: to_agent.Order


class Dismiss(Record):
    node: int


class Sweep(Record):
    """Go back to a lost host, to see that nothing is left there."""

    node: int


class Emit(Record):
    event: Event


Action = Connect | Send | Dismiss | Sweep | Emit


class StallWarning(Notice):
    """A notice that --notify passes on."""


class Linked:
    """The answer to `Connect`."""


Questions = Mapping[Node, to_agent.Order | None]  # None: the answer comes unasked
Reply = TypeVar("Reply", bound=from_agent.Answer | Linked)


class StopRequest(NamedTuple):
    """A request to stop the job."""

    signal: int  # 0 for a call of `stop()`
    origin: str = ""  # the host that got the signal, unless the launcher did
    warning: bool = False  # a scheduler is going to end the job, so the ranks are to checkpoint first
    pre_empted: bool = False  # that warning is for pre-emption, and not for the time limit
    undecided: bool = False  # the scheduler is being asked whether this is a warning. Another request will follow

    @property
    def weight(self) -> int:
        """A request replaces one of less weight."""
        return 0 if self.undecided else 3 if not self.warning else 2 if self.pre_empted else 1

    def verdict(self, stage: str) -> Verdict:
        number = self.signal or signal.SIGTERM
        how = {0: "on request", signal.SIGPIPE: "because its output was closed", signal.SIGINT: "by Ctrl-C (SIGINT)"}
        summary = f"{kinds.INTERRUPTED.wording} {how.get(self.signal, 'by ' + signal_name(number))}"
        verdict = kinds.INTERRUPTED.verdict(summary + (f" on {self.origin}" if self.origin else ""), stage)
        return dataclasses.replace(verdict, signal=signal_name(number), exit_code=128 + number)


class Stopped(Exception):
    pass


class Failed(Exception):
    def __init__(self, verdict: Verdict) -> None:
        self.verdict = verdict


class Exchange:
    def __init__(self, roster: Roster, give_up: Callable[[int, Problem, float], object]) -> None:
        self.roster = roster
        self.give_up = give_up  # on a node that does not answer
        self.now = 0.0
        self.wake = math.inf
        self.actions: list[Action] = []
        self.stop: StopRequest | None = None
        self.pending: dict[Node, None] = {}  # whose answer is awaited
        self.losses = 0
        self.heard_of_work_at = -math.inf  # by processes that should exit
        self._expected: type = Linked
        self._replies: dict[Node, Any] = {}
        self._sides: list[Exchange] = []

    def beside(self, roster: Roster) -> Exchange:
        """Return an exchange for questions that are open at the same time as this one's. Its caller keeps its time."""
        side = Exchange(roster, self.give_up)
        side.actions = self.actions
        self._sides.append(side)
        return side

    def close(self, side: Exchange) -> None:
        self._sides.remove(side)

    def take_actions(self) -> list[Action]:
        actions, self.actions[:] = list(self.actions), []
        return actions

    def send(self, node: Node, message: to_agent.Order) -> None:
        if node.linked:
            self.actions.append(Send(node.index, message))

    def send_to_all(self, message: to_agent.Order) -> None:
        for node in self.roster.active:
            self.send(node, message)

    def emit(self, event: Event) -> None:
        self.actions.append(Emit(event))

    def say(self, text: str, warning: bool = False) -> None:
        self.emit(Notice(text, warning))

    def answer(self, node: Node, message: from_agent.Answer | Linked) -> None:
        for each in (self, *self._sides):
            if isinstance(message, each._expected) and node in each.pending:
                del each.pending[node]
                each._replies[node] = message

    def lose(self, node: Node, problem: Problem) -> None:
        self.losses += 1
        node.problem = node.problem or problem
        self.dismiss(node)

    def dismiss(self, node: Node) -> None:
        for each in (self, *self._sides):
            each.pending.pop(node, None)
        if node.linked:
            node.advance(HostEvent.DISMISS)
            self.actions.append(Dismiss(node.index))

    def pause(self, deadline: float, stoppable: bool = True) -> Step[None]:
        """Wait for any news, or for the deadline."""
        if not (stoppable and self.stop):
            self.wake = deadline
            yield
        if stoppable and self.stop:
            raise Stopped

    def until(self, done: Callable[[], object], timeout: float = math.inf, stoppable: bool = True) -> Step[None]:
        deadline = self.now + timeout
        while not done() and self.now < deadline:
            yield from self.pause(deadline, stoppable)

    def expect(self, questions: Questions, reply: type[Reply]) -> dict[Node, Reply]:
        """Send questions. The result fills as `pending` empties; a node that is lost never answers."""
        self._expected, self._replies = reply, {}
        self.pending = {node: None for node in questions if node.linked}
        for node in self.pending:
            if question := questions[node]:
                self.actions.append(Send(node.index, question))
        return self._replies

    def patience_ends(self, began: float, timeout: float) -> float:
        """Return when to give up on those that have not answered. Time on a busy link does not count."""
        if self.now < began + timeout:
            return began + timeout
        return max(began, *(node.busy_at for node in self.pending)) + timeout

    def ask(
        self, questions: Questions, reply: type[Reply], timeout: float = math.inf, stoppable: bool = True
    ) -> Step[dict[Node, Reply]]:
        replies = self.expect(questions, reply)
        began = self.now
        while self.pending and self.now < (deadline := self.patience_ends(began, timeout)):
            yield from self.pause(deadline, stoppable)
        for node in list(self.pending):
            fix = "Look for a hung file system or GPU driver on it."
            cause = f"it is connected, but did not answer within {timeout:.0f} s"
            self.give_up(node.index, Problem(kinds.CHECK_FAILED, cause, fix), self.now)
        return replies
