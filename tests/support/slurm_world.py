"""A simulated Slurm around the simulated agents of `world.py`, for the state machine of how a job ends.

What it does is what the tests on real Slurm 22.05 and 24.11, in tests/schedulers/slurm/, show them to do.
"""

import heapq
import itertools
import math
import signal

from world import World

from launcher.control.exchange import StopRequest
from launcher.control.lives.training import TrainingLife
from launcher.control.machine import Machine
from launcher.node.wire import from_agent, to_agent
from launcher.schedulers.slurm import job_state
from launcher.schedulers.slurm.ending import Ask, EndRanksBy, Order, Phase, SlurmEnding, Warn
from launcher.schedulers.slurm.reasons import Answer

DATE = 1_000_000  # of the job's start


class SlurmWorld(World):
    """One run of a batch job on two nodes. Its ranks save for `saving` seconds from their first signal, then exit.

    `latency` is how long the controller takes to answer. `requeue_mode` is PreemptMode=REQUEUE, and `is_new` is 24.11.
    """

    def __init__(
        self, *, saving=1, latency=0.05, kill_wait=30, grace_time=0, requeue_mode=False, is_new=False, time_limit=3600,
        requeues=0, **options,
    ):  # fmt: skip
        super().__init__(None, {"SLURM_JOB_ID": "1"}, hosts="n[0-1]:2", **options)
        self.plan = self.plan._replace(scheduler="Slurm", scheduler_signals_all=True)
        self.machine, self.ending = Machine(self.job, self.plan, "run", TrainingLife), SlurmEnding(self.job, requeues)
        self.saving, self.latency, self.kill_wait, self.grace_time = saving, latency, kill_wait, grace_time
        self.requeue_mode, self.is_new, self.time_limit, self.restarts = requeue_mode, is_new, time_limit, requeues
        self.state, self.reason, self.may_requeue, self.notice = "RUNNING", "None", True, ""
        self.preempt_time, self.end_time, self.kill_at = None, time_limit, math.inf
        self.requeued_by, self.is_cancelled, self.questions = [], False, 0
        self.signalled_at = self.cut_at = self.reported_at = None
        self.has_saved = False
        self._stopping, self._timers, self._order = set(), [], itertools.count()
        self.at(time_limit, self.reach_the_time_limit)

    def at(self, time, event):
        heapq.heappush(self._timers, (time, next(self._order), event))

    # What Slurm and the user do

    def signal_the_batch_script(self, number=signal.SIGTERM):
        if number == signal.SIGTERM:
            self.notice = self.notice or " CANCELLED AT "
        self.ending.request_stop(StopRequest(number), self.now)

    def kill_the_launcher(self):
        self.ending.request_stop(StopRequest(signal.SIGTERM), self.now)

    def launch_stop(self):
        self.ending.call_off_requeueing()
        self.ending.request_stop(StopRequest(0), self.now)

    def scancel(self):
        """A job that Slurm is ending already is only kept from going back into the queue."""
        self.is_cancelled, self.requeued_by = self.state == "RUNNING" or bool(self.requeued_by), []
        if self.state == "RUNNING":
            self._terminate(" CANCELLED AT ")

    def scontrol_requeue(self, by="the user"):
        self.requeued_by.append(by)
        self.restarts, self.preempt_time = self.restarts + 1, None
        self._terminate("DUE TO JOB REQUEUE")

    def reach_the_time_limit(self):
        if self.state == "RUNNING" and self.preempt_time is None:
            self.reason = "TimeLimit"
            self._terminate("DUE TO TIME LIMIT")

    def pre_empt(self):
        """With a grace time, only the job's steps get SIGTERM at first, and not its batch script."""
        self.preempt_time, self.end_time = self.now, self.now + self.grace_time
        if self.grace_time:
            self.notice = self.notice or " CANCELLED AT "
            self._signal_the_step()
        self.at(self.end_time, self._end_the_grace_time)

    def _end_the_grace_time(self):
        if self.state == "RUNNING":
            if self.requeue_mode and self.may_requeue:
                self.requeued_by.append("Slurm")
                self.restarts += 1
            self.preempt_time = self.now
            self._terminate("DUE TO PREEMPTION")

    def _terminate(self, notice):
        self.state, self.kill_at = "COMPLETING", min(self.kill_at, self.now + self.kill_wait)
        self.notice = notice if self.notice in ("", " CANCELLED AT ") else self.notice
        self.end_time = self.end_time if self.is_cancelled and self.preempt_time else self.now
        self._signal_the_step()
        self.kill_the_launcher()

    def _signal_the_step(self):
        if any(self.running.values()):
            self._signal_ranks()
            for node in self.running:
                self.ending.request_stop(StopRequest(signal.SIGTERM, f"n{node}"), self.now)

    @property
    def _requeues_at_exit(self):
        in_grace_time = self.state == "RUNNING" and self.preempt_time is not None
        return in_grace_time and self.is_new and self.requeue_mode and self.may_requeue

    def _answer(self):
        preempt_time = "None" if self.preempt_time is None else DATE + int(self.preempt_time)
        [state] = job_state.parse(
            f"JobId=1 JobName=t\n   JobState={self.state} Reason={self.reason}\n"
            f"   Requeue={int(self.may_requeue)} Restarts={self.restarts} BatchFlag=1\n"
            f"   RunTime=0:{int(self.now)} TimeLimit=0:{self.time_limit}\n"
            f"   StartTime={DATE} EndTime={DATE + int(self.end_time)}\n   PreemptTime={preempt_time}\n"
        )
        left = state.grace_time_left(DATE + self.now)
        return Answer(state, self.notice, self.kill_wait, left, self._requeues_at_exit)

    # The ranks

    def _signal_ranks(self):
        if self.signalled_at is None:
            self.signalled_at = self.now
            self.at(self.now + self.saving, lambda: self._end_ranks(0))

    def _end_ranks(self, returncode):
        if any(self.running.values()):
            self.has_saved, self.cut_at = not returncode, self.now if returncode else None
        for node, ranks in self.running.items():
            self.queues[node] += [from_agent.Exited(rank, returncode, True, bool(returncode), None) for rank in ranks]
            ranks.clear()
        for node in self._stopping:
            self.queues[node].append(from_agent.Idle([]))
        self._stopping.clear()

    def obey(self, node, message):
        if isinstance(message, to_agent.Signal):
            self._signal_ranks()
        elif isinstance(message, to_agent.Stop) and self.running[node]:
            self._signal_ranks()
            self._stopping.add(node)
            self.at(self.now + message.grace.longest, lambda: self._end_ranks(-signal.SIGKILL))
        else:
            super().obey(node, message)

    # What ending_driver.py and the session do

    def _perform(self, action):
        if isinstance(action, StopRequest):
            self.machine.request_stop(action)
        elif isinstance(action, EndRanksBy):
            self.machine.stopping.end_ranks_by(action.deadline, "Slurm")
        elif isinstance(action, Warn):
            self.said.append(action.text)
        elif isinstance(action, Ask):
            self.questions += 1
            answer = self._answer if self.latency < action.timeout else lambda: Answer(notices=self.notice)
            at = self.now + min(self.latency, action.timeout)
            self.at(at, lambda: self.ending.hear(action.topic, answer(), self.now))
        else:
            if self.latency == math.inf:
                return self.ending.order_was_given(action, "it timed out")
            if action is Order.REQUEUE:
                self.scontrol_requeue(by="launch")
            else:
                self.may_requeue = False
            self.ending.order_was_given(action, "")
        return None

    def run(self):
        """Go on until the launcher exits or is killed. Return the verdict that it has reported, if it got that far."""
        while self.now < self.kill_at:
            if not self._advance():
                if self.ending.phase is Phase.FINISHED:
                    self.requeued_by += ["Slurm"] * self._requeues_at_exit
                    break
                self.now = min(self._timers[0][0] if self._timers else math.inf, self.ending.wake, self._next_beat())
                while self._timers and self._timers[0][0] <= self.now:
                    heapq.heappop(self._timers)[2]()
        return self.ending.result.verdict if self.reported_at is not None else None

    def _next_beat(self):
        """While ranks save, their agents say so now and then."""
        if self.machine.result:
            return math.inf
        self.machine.exchange.heard_of_work_at = self.now
        return min(self.machine.exchange.wake, self.now + 10)

    def _advance(self):
        """Do all that takes no time, and return whether there was anything."""
        actions = self.ending.step(self.now)
        for action in actions:
            self._perform(action)
        if self.settle() and not self.ending.result:
            self.ending.conclude(self.machine.result, self.machine.exchange.stop)
        elif self.ending.phase is Phase.CONCLUDED:
            self.reported_at, self.said_to_run_again = self.now, self.ending.runs_again
            self.ending.finish()
        else:
            return bool(actions)
        return True
