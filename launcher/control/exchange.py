"""The state machine's only contact with the world: the answers that it has heard, and the actions that it wants done.

The stages of a job are generators. A stage puts questions to the agents, launch's processes on the hosts, through an
`Exchange`, and yields until they have answered. `runtime/controller.py` carries out the actions that pile up meanwhile,
and resumes the stage after any news. Nothing here reads a clock: time is whatever the caller last said it was.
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
# A generator that yields whenever it needs more news, and returns a T in the end. It is called with `yield from`.
Resumable = Generator[None, None, T]


# The actions. In each, `node` is a host's index in the plan.
class Connect(Record):
    """Open a link to a host's agent."""

    node: int


class Send(Record):
    node: int
    message: to_agent.Order


class Dismiss(Record):
    """Close the link to a host that the job no longer uses."""

    node: int


class Sweep(Record):
    """Log in to a lost host again, to make sure that no process of the job is left there."""

    node: int


class Emit(Record):
    """Show an event to the user, and pass it to those who listen."""

    event: Event


Action = Connect | Send | Dismiss | Sweep | Emit


class Linked:
    """The answer to `Connect`."""


Questions = Mapping[Node, to_agent.Order | None]  # None: send nothing, and wait for a message that comes by itself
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
        """How definite the request is. It replaces an earlier one of less weight."""
        # From the least definite: undecided, a warning of the time limit, one of pre-emption, and a plain stop.
        return 0 if self.undecided else 3 if not self.warning else 2 if self.pre_empted else 1

    def verdict(self, stage: str) -> Verdict:
        """Return the verdict of a job that this request has ended in that stage."""
        number = self.signal or signal.SIGTERM
        how = {0: "on request", signal.SIGPIPE: "because its output was closed", signal.SIGINT: "by Ctrl-C (SIGINT)"}
        summary = f"{kinds.INTERRUPTED.wording} {how.get(self.signal, 'by ' + signal_name(number))}"
        verdict = kinds.INTERRUPTED.verdict(summary + (f" on {self.origin}" if self.origin else ""), stage)
        return dataclasses.replace(verdict, signal=signal_name(number), exit_code=128 + number)


class Stopped(Exception):
    """Raised in a stage that is waiting, when the job is asked to stop."""


class Failed(Exception):
    """Raised by a stage to end the job with this verdict."""

    def __init__(self, verdict: Verdict) -> None:
        self.verdict = verdict


class Exchange:
    """One round of questions to the hosts at a time, with the stages' clock and the actions that they have asked for.

    `give_up` is called with the index of a host that does not answer, its problem, and the time.
    """

    def __init__(self, roster: Roster, give_up: Callable[[int, Problem, float], object]) -> None:
        self.roster = roster
        self.give_up = give_up
        self.now = 0.0
        self.wake = math.inf  # when to resume the waiting stage, if no news comes
        self.actions: list[Action] = []
        self.stop: StopRequest | None = None
        self.pending: dict[Node, None] = {}  # the hosts whose answer is awaited
        self.losses = 0  # how many times a host was lost
        self.heard_of_work_at = -math.inf  # when a host last said that processes which should exit are at work
        self._expected: type = Linked  # the class of the awaited answers
        self._replies: dict[Node, Any] = {}
        self._sides: list[Exchange] = []  # the exchanges that `beside` has made

    def beside(self, roster: Roster) -> Exchange:
        """Return a side exchange, for questions that are open at the same time as this one's.

        The two share one list of actions. The caller has to set the side's `now`, and to `close` it in the end.
        """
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
        """File a host's message with each exchange that waits for one of its class from that host."""
        for each in (self, *self._sides):
            if isinstance(message, each._expected) and node in each.pending:
                del each.pending[node]
                each._replies[node] = message

    def lose(self, node: Node, problem: Problem) -> None:
        """Dismiss a host, and note why the job cannot use it, unless it has a problem already."""
        self.losses += 1
        node.problem = node.problem or problem
        self.dismiss(node)

    def dismiss(self, node: Node) -> None:
        """Stop waiting for a host's answers, and have its link closed."""
        for each in (self, *self._sides):
            each.pending.pop(node, None)
        if node.linked:
            node.advance(HostEvent.DISMISS)
            self.actions.append(Dismiss(node.index))

    def pause(self, deadline: float, stoppable: bool = True) -> Resumable[None]:
        """Wait for any news, or for the deadline. If `stoppable`, a request to stop the job raises `Stopped`."""
        if not (stoppable and self.stop):
            self.wake = deadline
            yield
        if stoppable and self.stop:
            raise Stopped

    def until(self, done: Callable[[], object], timeout: float = math.inf, stoppable: bool = True) -> Resumable[None]:
        """Wait until `done()` is true, or the time-out has passed."""
        deadline = self.now + timeout
        while not done() and self.now < deadline:
            yield from self.pause(deadline, stoppable)

    def expect(self, questions: Questions, reply: type[Reply]) -> dict[Node, Reply]:
        """Send questions without waiting, and return the dict into which the answers will go.

        Each answer moves its host from `pending` to that dict. A host that is lost never answers.
        """
        self._expected, self._replies = reply, {}
        self.pending = {node: None for node in questions if node.linked}
        for node in self.pending:
            if question := questions[node]:
                self.actions.append(Send(node.index, question))
        return self._replies

    def answer_deadline(self, began: float, timeout: float) -> float:
        """Return when to give up on the hosts that have not answered.

        An answer may be queued behind output, so the time-out starts anew when such a host's link has carried some.
        """
        if self.now < began + timeout:
            return began + timeout
        return max(began, *(node.busy_at for node in self.pending)) + timeout

    def ask(
        self, questions: Questions, reply: type[Reply], timeout: float = math.inf, stoppable: bool = True
    ) -> Resumable[dict[Node, Reply]]:
        """Send questions, wait, and return the answers. A host that has not answered in time is given up."""
        replies = self.expect(questions, reply)
        began = self.now
        while self.pending and self.now < (deadline := self.answer_deadline(began, timeout)):
            yield from self.pause(deadline, stoppable)
        for node in list(self.pending):
            fix = "Look for a hung file system or GPU driver on it."
            cause = f"it is connected, but did not answer within {timeout:.0f} s"
            self.give_up(node.index, Problem(kinds.CHECK_FAILED, cause, fix), self.now)
        return replies
