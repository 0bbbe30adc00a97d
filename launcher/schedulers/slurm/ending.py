"""How a Slurm job ends, as a state machine without I/O and without a clock.

A time limit, pre-emption, `scancel` and a plain `kill` all arrive as the same SIGTERM, so launch has to ask Slurm
which it was. News comes in through the methods of `SlurmEnding`, and what is to be done comes out of `step`.
`ending_driver.py` carries that out, and the tests run the same machine against a simulated Slurm.

    RUNNING -----> GRACE_TIME -----> DOOMED          (each on Slurm's answer about a SIGTERM; one may be skipped)
       |               |                |
       +---------------+----------------+--> CONCLUDING --> CONCLUDED --> FINISHING --> FINISHED

The rules:

1. The job never waits for Slurm. A SIGTERM reaches the job's own state machine at once, and the answer refines it.
2. The ranks' time to save is cut short only if Slurm has said that it is going to kill them. Then they are ended just
   before it does, so that the verdict is still written.
3. A job is put back in the queue by launch or by Slurm, never by both, and never after scancel or `launch stop`.
"""

from __future__ import annotations

import dataclasses
import enum
import math
import signal
from typing import NamedTuple

from ...config.job import Job
from ...control.exchange import StopRequest
from ...diagnosis import kinds
from ...diagnosis.kinds import Kind
from ...results import Result
from .reasons import Answer, reason_for_ending

_LAST_ANSWER_TIMEOUT = 3.0  # short, since once the ranks are gone, Slurm's SIGKILL may be five seconds away
_UNDECIDED_TIMEOUT = 3.0  # after this, a SIGTERM that Slurm has not explained counts as a request to stop
_ANSWER_TIMEOUT = 30.0
_BETWEEN_TIME_CHECKS = 600.0  # a job's time limit can be changed while it runs
_BETWEEN_SIGTERM_CHECKS = 0.5  # every agent reports the same signal, and Slurm is not asked once for each
_RUN_AGAIN = kinds.PREEMPTED.variant(
    "Slurm pre-empted the job, and will run it again", "To lose no work, checkpoint on SIGTERM and resume from that."
)
_MEMORY_FIX = "Under Slurm the limit is the job's --mem: ask for more, or use --mem=0 for the whole node."


class Phase(enum.Enum):
    RUNNING = enum.auto()  # as far as is known, Slurm is not ending the job
    GRACE_TIME = enum.auto()  # it is pre-empted, and may run on for a while. Another SIGTERM may be scancel's
    DOOMED = enum.auto()  # Slurm's SIGKILL is coming, and no further SIGTERM can change that
    CONCLUDING = enum.auto()  # the ranks are gone, and Slurm is asked whether that was its doing
    CONCLUDED = enum.auto()  # `result` is known
    FINISHING = enum.auto()  # the report is written, and the job is requeued if that is due
    FINISHED = enum.auto()


class Topic(enum.Enum):
    """Why Slurm is asked about the job."""

    TIME_LEFT = enum.auto()
    SIGTERM = enum.auto()
    CALLING_OFF = enum.auto()
    VERDICT = enum.auto()
    REQUEUEING = enum.auto()


class Ask(NamedTuple):
    """Ask Slurm about the job, and call `hear` within the time-out, with an empty answer if need be."""

    topic: Topic
    timeout: float


class EndRanksBy(NamedTuple):
    deadline: float


class Warn(NamedTuple):
    text: str


class Order(enum.Enum):
    """Tell Slurm this, and then call `order_was_given`. Each value is what the user is told if that fails."""

    REQUEUE = "Slurm did not requeue the job"
    FORBID_REQUEUEING = "Slurm may run the job again, unless you scancel it"


Action = Ask | StopRequest | EndRanksBy | Warn | Order  # a StopRequest is for the job's own state machine


class SlurmEnding:
    """The state machine of one run of a job. `requeues` is how often the job was requeued before this run."""

    def __init__(self, job: Job, requeues: int) -> None:
        self._job, self._requeues = job, requeues
        self.phase = Phase.RUNNING
        self.result: Result | None = None  # final from CONCLUDED on
        self._actions: list[Action] = []
        self._open: set[Topic | Order] = set()  # what Slurm has not answered yet
        self._latest = Answer()  # Slurm's last answer that had the job's state
        self._ask_at = {Topic.TIME_LEFT: 0.0} if job.requeue else {}  # when each question is next due
        self._warning_due_at = math.inf  # when --requeue warns the ranks, by the time limit that Slurm last named
        self._sigterm = StopRequest(signal.SIGTERM)  # the latest SIGTERM, with the host that got it
        self._unasked_since = math.inf  # the arrival of the first SIGTERM that Slurm has not been asked about
        self._asked_about: float | None = None  # the arrival of the SIGTERM that Slurm was last asked about
        self._decide_at = math.inf  # when an undecided SIGTERM becomes a request to stop
        self._stop: StopRequest | None = None  # the request that ended the job
        self._is_called_off = self._is_requeue_due = False

    @property
    def wake(self) -> float:
        """When `step` has to be called next, if no news comes."""
        return min([self._decide_at, *(at for topic, at in self._ask_at.items() if topic not in self._open)])

    @property
    def runs_again(self) -> bool:
        return self._is_requeue_due or self._is_requeued_by_slurm

    @property
    def _is_requeued_by_slurm(self) -> bool:
        state = self._latest.state
        if state and state.was_requeued_after(self._requeues):
            return True
        return self._latest.requeues_at_exit and not self._is_called_off

    @property
    def _has_ranks(self) -> bool:
        return self.phase in (Phase.RUNNING, Phase.GRACE_TIME, Phase.DOOMED)

    def step(self, now: float) -> list[Action]:
        """Return what is to be done now."""
        if now >= self._decide_at:
            self._decide(self._sigterm)
        for topic in [topic for topic, at in self._ask_at.items() if now >= at and topic not in self._open]:
            del self._ask_at[topic]
            is_urgent = topic is Topic.TIME_LEFT and now + _ANSWER_TIMEOUT > self._warning_due_at
            self._ask(topic, _LAST_ANSWER_TIMEOUT if is_urgent else _ANSWER_TIMEOUT)
        if self.phase is Phase.FINISHING and not self._open & {Topic.CALLING_OFF, Topic.REQUEUEING, *Order}:
            self.phase = Phase.FINISHED
        actions, self._actions = self._actions, []
        return actions

    # News

    def request_stop(self, request: StopRequest, now: float) -> None:
        """Take a signal that the launcher or one of its agents has got, or a call of `stop()`."""
        if self._job.is_warned_by(request.signal):
            self._actions.append(StopRequest(request.signal, warning=True))
        elif request.signal != signal.SIGTERM or not self._has_ranks:
            self._actions.append(request)
        elif self.phase is not Phase.DOOMED:
            self._take_sigterm(request, now)

    def call_off_requeueing(self) -> None:
        """Take `launch stop`. Slurm is asked at once, since a grace time may end before the ranks do."""
        if not self._is_called_off:
            self._is_called_off, self._is_requeue_due = True, False
            self._ask(Topic.CALLING_OFF, _ANSWER_TIMEOUT)

    def hear(self, topic: Topic, answer: Answer, now: float) -> None:
        self._open.discard(topic)
        if answer.state and (self._has_ranks or topic not in (Topic.TIME_LEFT, Topic.SIGTERM)):
            self._latest = answer
        if topic is Topic.TIME_LEFT and self._has_ranks:
            self._warn_if_time_is_short(answer, now)
        elif topic is Topic.SIGTERM and self._has_ranks:
            self._explain_sigterm(answer, now)
        elif topic is Topic.CALLING_OFF:
            if answer.state and answer.state.in_grace_time and answer.state.may_be_requeued:
                self._give(Order.FORBID_REQUEUEING)
        elif topic is Topic.VERDICT:
            self._correct_the_verdict(answer)
        elif topic is Topic.REQUEUEING:
            self._requeue_unless_it_is_too_late(answer)

    def order_was_given(self, order: Order, error: str) -> None:
        self._open.discard(order)
        if error:
            self._actions.append(Warn(f"{order.value}: {error}"))

    def conclude(self, result: Result, stop: StopRequest | None) -> None:
        """Take the job's own result, and the request that stopped it, if one did."""
        self.result, self._stop, self._ask_at, self._decide_at = result, stop, {}, math.inf
        self.phase = Phase.CONCLUDED
        if not (verdict := result.verdict):
            return
        kind = kinds.named(verdict.kind)
        if kind == kinds.HOST_OOM:
            has_a_leak = any(finding.kind == kinds.MEMORY_GROWTH.name for finding in result.findings)
            advice = [*verdict.advice, _MEMORY_FIX] if has_a_leak else [_MEMORY_FIX, *verdict.advice]
            verdict = dataclasses.replace(verdict, advice=advice)
            self.result = dataclasses.replace(result, verdict=verdict)
        is_launch_stop = self._is_called_off and stop and not stop.signal and kind == kinds.INTERRUPTED
        may_be_slurm = kind.may_be_the_schedulers_doing or (kind == kinds.HOST_OOM and not verdict.measured)
        if may_be_slurm and not is_launch_stop:
            self.phase = Phase.CONCLUDING
            self._ask(Topic.VERDICT, _LAST_ANSWER_TIMEOUT)

    def finish(self) -> None:
        """Take the news that the report is written. Only now is the job requeued, since that kills it."""
        self.phase = Phase.FINISHING
        if self._is_requeue_due:
            self._ask(Topic.REQUEUEING, _ANSWER_TIMEOUT)

    # Decisions

    def _ask(self, topic: Topic, timeout: float) -> None:
        self._open.add(topic)
        self._actions.append(Ask(topic, timeout))
        if topic is Topic.SIGTERM:
            self._asked_about, self._unasked_since = self._unasked_since, math.inf

    def _give(self, order: Order) -> None:
        self._open.add(order)
        self._actions.append(order)

    def _decide(self, request: StopRequest) -> None:
        self._decide_at = math.inf
        self._actions.append(request)

    def _reason(self, answer: Answer) -> Kind | None:
        return reason_for_ending(answer, self._requeues)

    def _warn_if_time_is_short(self, answer: Answer, now: float) -> None:
        """Warn the ranks for --requeue if the time limit is near, or else plan when to ask Slurm again.

        launch keeps this time itself, since a batch script of the user's own may not have asked Slurm for a warning.
        """
        state, before = answer.state, self._job.requeue_before
        if state:
            self._warning_due_at = now + state.time_limit - state.run_time - before if state.time_limit else math.inf
        left = self._warning_due_at - now
        if state and 0 < state.time_limit <= before:
            text = "the job's time limit is within --requeue-before, so launch cannot warn the ranks of it. Lower that"
            self._actions.append(Warn(text))
        elif left <= 0:
            self._actions.append(StopRequest(self._job.requeue_signal, warning=True))
        else:
            self._ask_at[Topic.TIME_LEFT] = now + min(left, _BETWEEN_TIME_CHECKS if state else _ANSWER_TIMEOUT)

    def _take_sigterm(self, request: StopRequest, now: float) -> None:
        """Pass a SIGTERM on as what it most likely means, and plan to ask Slurm about it."""
        self._sigterm, self._unasked_since = request, min(self._unasked_since, now)
        self._ask_at.setdefault(Topic.SIGTERM, now if self._asked_about is None else now + _BETWEEN_SIGTERM_CHECKS)
        if not self._job.requeue:
            self._actions.append(request)
        elif self._job.requeue_signal == signal.SIGTERM:
            self._actions.append(request._replace(warning=True))
        elif self.phase is Phase.RUNNING and self._decide_at == math.inf:
            self._decide_at = now + _UNDECIDED_TIMEOUT
            self._actions.append(request._replace(undecided=True))

    def _explain_sigterm(self, answer: Answer, now: float) -> None:
        """Act on Slurm's answer. With --requeue, a SIGTERM that turns out to be pre-emption counts as the warning."""
        reason, state, came_at = self._reason(answer), answer.state, self._asked_about or 0
        if not state and reason != kinds.TIME_LIMIT:  # Slurm's notices alone do not show whether a SIGKILL follows
            reason = None
        was_in_grace_time = self.phase is Phase.GRACE_TIME
        if reason:
            self.phase = Phase.GRACE_TIME if state and state.in_grace_time else Phase.DOOMED
            kill_wait_begins = now + answer.grace_time_left if self.phase is Phase.GRACE_TIME else came_at
            # End the ranks 5 s before Slurm's SIGKILL, but leave them at least a third of KillWait.
            self._actions.append(EndRanksBy(kill_wait_begins + max(answer.kill_wait - 5, answer.kill_wait / 3)))
        if self.phase is Phase.DOOMED:
            self._ask_at.pop(Topic.SIGTERM, None)
        if not self._job.requeue or (was_in_grace_time and reason not in (kinds.CANCELLED, kinds.REQUEUED)):
            return
        if reason == kinds.PREEMPTED:
            self._decide(self._sigterm._replace(warning=True, pre_empted=True))
        elif reason or self._job.requeue_signal != signal.SIGTERM:
            self._decide(self._sigterm)

    def _correct_the_verdict(self, answer: Answer) -> None:
        """If Slurm has ended the job, make its reason the verdict, and not the ranks' resulting failures."""
        self.phase, result, stop = Phase.CONCLUDED, self.result, self._stop
        assert result and result.verdict
        verdict, kind = result.verdict, kinds.named(result.verdict.kind)
        reason = self._reason(answer if answer.state else answer._replace(state=self._latest.state))
        # A pre-emption's SIGTERM counts as the warning, even if Slurm explained it too late for the ranks to be warned.
        is_pre_empted = reason == kinds.PREEMPTED
        counts_as_warned = stop and (stop.warning or (is_pre_empted and stop.signal == signal.SIGTERM))
        may_requeue = self._job.requeue and not self._is_called_off and kind == kinds.INTERRUPTED
        if may_requeue and counts_as_warned and (is_pre_empted or not reason):
            reason = self._decide_on_requeueing(is_pre_empted)
        elif is_pre_empted and self.runs_again:
            reason = _RUN_AGAIN
        if not reason or reason == kind:  # launch's own verdict says more, such as which host was lost
            return
        remarks = verdict.evidence if kind == kinds.INTERRUPTED else []  # on what was not saved
        final = dataclasses.replace(reason.verdict(reason.wording, verdict.stage), evidence=remarks)
        ranks = [rank if rank.role == "ok" else dataclasses.replace(rank, role="stopped") for rank in result.ranks]
        self.result = dataclasses.replace(result, verdict=final, exit_code=final.exit_code or 1, ranks=ranks)

    def _requeue_unless_it_is_too_late(self, answer: Answer) -> None:
        """Requeue the job, unless it has been cancelled or Slurm requeues it by itself.

        If launch's requeue came before Slurm's own, Slurm would apply its own at the end of the next run.
        """
        if not self._is_requeue_due or self._is_requeued_by_slurm:
            return
        # Without an answer the job is not requeued: it may have been cancelled, and Slurm would requeue it even so.
        if not answer.state:
            self._actions.append(Warn(f"{Order.REQUEUE.value}: its controller does not answer"))
        elif self._reason(answer) != kinds.CANCELLED:
            self._give(Order.REQUEUE)

    def _decide_on_requeueing(self, is_pre_empted: bool) -> Kind:
        """Decide whether a job whose ranks were warned is requeued, and return the kind of its verdict."""
        kind, most = kinds.PREEMPTED if is_pre_empted else kinds.TIME_LIMIT, self._job.max_requeues
        why = "the job was pre-empted" if is_pre_empted else "the job is near its Slurm time limit"
        if self._latest.state and not self._latest.state.may_be_requeued:
            return kind.variant(why, "Slurm may not requeue it: add #SBATCH --requeue.")
        if self._requeues < most:
            self._is_requeue_due = True
            return kinds.REQUEUED.variant(f"{why}, and is requeued ({self._requeues + 1} of {most})")
        if self._is_requeued_by_slurm:
            return kinds.REQUEUED.variant(f"{why}, and Slurm requeues it, which --max-requeues does not bound")
        return kind.variant(f"{why}, and has used its {most} requeues", "Submit it again, or raise --max-requeues.")
