"""The I/O of `ending.py`: it feeds that state machine, and carries out what the machine decides.

Slurm's controller and the job's log may each hang, so they are only ever used on threads. The loop goes on sending
heartbeats meanwhile.
"""

from __future__ import annotations

import functools
import math
import os
import re
import stat
import time
from collections.abc import Callable

from ...config.job import Job
from ...control.exchange import StopRequest
from ...control.machine import Machine
from ...links.connector import Connector
from ...node.wire.loop import Loop
from ...node.wire.records import unreachable
from ...results import Result
from ..base import EndingHandler
from . import client
from .ending import Action, Ask, EndRanksBy, Order, Phase, SlurmEnding, Topic, Warn
from .environment import Environment
from .reasons import Answer

_LOG_TIMEOUT = 0.5  # for reading the job's log, on top of the time-out for Slurm's controller
_ORDERS = {Order.REQUEUE: client.requeue, Order.FORBID_REQUEUEING: client.forbid_requeueing}


class SlurmEndingDriver(EndingHandler):
    """Runs a `SlurmEnding` on the controller's loop, between Slurm and the job's own state machine."""

    def __init__(
        self, job: Job, slurm: Environment, machine: Machine, connector: Connector, loop: Loop,
        warn: Callable[[str], object],
    ) -> None:  # fmt: skip
        super().__init__(machine)
        self._job_id, self._connector, self._loop, self._warn = slurm.own_id, connector, loop, warn
        self._ending = SlurmEnding(job, slurm.requeues)
        # A requeued job appends to its log, so what is there already is not this run's.
        self._log_start = os.fstat(2).st_size
        self._timer_at = math.inf
        # Fetch Slurm's settings early, to have them when time is short.
        loop.background(client.settings, lambda _: None)
        loop.post(self._advance)

    def request_stop(self, request: StopRequest) -> None:
        self._ending.request_stop(request, self._loop.now)
        self._advance()

    def call_off_requeueing(self) -> None:
        self._ending.call_off_requeueing()
        self._advance()

    def conclude(self, result: Result) -> Result:
        self._ending.conclude(result, self._machine.exchange.stop)
        self._advance()
        self._loop.run_until(lambda: self._ending.phase is not Phase.CONCLUDING, 10)
        return self._ending.result or result

    @property
    def runs_again(self) -> bool:
        return self._ending.runs_again

    def finish(self) -> None:
        self._ending.finish()
        self._advance()
        self._loop.run_until(lambda: self._ending.phase is Phase.FINISHED, 90)

    def _advance(self) -> None:
        for action in self._ending.step(self._loop.now):
            self._perform(action)
        if (wake := self._ending.wake) not in (math.inf, self._timer_at):
            self._timer_at = wake
            self._loop.later(wake - self._loop.now, self._on_timer)

    def _on_timer(self) -> None:
        self._timer_at = math.inf
        self._advance()

    def _perform(self, action: Action) -> None:
        match action:
            case StopRequest():
                self._machine.request_stop(action)
            case EndRanksBy():
                self._machine.stopping.end_ranks_by(action.deadline, "Slurm")
            case Warn():
                self._warn(action.text)
            case Ask():
                find_out = functools.partial(self._find_out, action.timeout)
                hear = functools.partial(self._hear, action.topic)
                self._loop.background_within(action.timeout + _LOG_TIMEOUT, find_out, hear)
            case Order():
                give = functools.partial(_ORDERS[action], self._job_id)
                self._loop.background(give, functools.partial(self._order_was_given, action))
            case _:
                unreachable(action)

    def _hear(self, topic: Topic, answer: Answer | None) -> None:
        answer = answer or Answer()
        notices = f"{self._connector.scheduler_said}\n{answer.notices}"
        self._ending.hear(topic, answer._replace(notices=notices), self._loop.now)
        self._advance()

    def _order_was_given(self, order: Order, error: str) -> None:
        self._ending.order_was_given(order, error)
        self._advance()

    def _find_out(self, timeout: float) -> Answer:
        """Ask Slurm about the job, and read the job's log. This blocks, so it runs on a thread.

        Of a heterogeneous job, the first component counts.
        """
        if not (states := client.show_jobs(self._job_id, timeout)):
            return Answer(notices=self._notices_in_the_log())
        state = states[0]
        return Answer(
            state, self._notices_in_the_log(), client.kill_wait(timeout), state.grace_time_left(time.time()),
            client.requeues_at_exit(state, timeout),
        )  # fmt: skip

    def _notices_in_the_log(self) -> str:
        """Return Slurm's error lines from the end of the batch job's log, which is this process's own stderr.

        Some of Slurm's reasons for ending a job are given only there.
        """
        try:
            if not stat.S_ISREG(os.fstat(2).st_mode):
                return ""
            with open("/proc/self/fd/2", errors="replace") as log:
                log.seek(max(self._log_start, os.fstat(2).st_size - (1 << 20)))
                # Such a line begins with "slurmstepd: error: " or "[2025-01-31T12:00:00.000] error: ".
                return "".join(re.findall(r"(?m)^(?:slurmstepd\S*|\[[\dT:.-]+\]) error: .*\n?", log.read()))
        except OSError:
            return ""
