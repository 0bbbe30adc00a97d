"""Reaching the nodes of a Slurm job by srun, without SSH. An agent is launch's process on a node.

One step starts an agent on every node, and each agent dials back to a port of the launcher. srun copies its stdin to
every task, so the agent's code and the secret for that port are on no command line and in no file.
"""

from __future__ import annotations

import contextlib
import functools
import os
import random
import re
import signal
import socket
from collections.abc import Mapping

from ...config.hosts.hostfile import Host
from ...config.job import Job
from ...config.plan import Plan
from ...diagnosis import kinds
from ...diagnosis.hosts import Problem, closed_link
from ...links import bundle
from ...links.connector import PARTING_TIMEOUT, Arrival, Connector, LinkProcess
from ...links.direct import RemoteShell
from ...links.listener import Admit, Listener
from ...node.system import network
from ...node.wire import to_agent
from ...node.wire.channel import Channel
from ...node.wire.handshake import Address, Introduction
from ...node.wire.loop import Loop
from ...node.wire.records import dumps
from ...text.ranges import expand
from . import client, steps
from .environment import Environment

_DIAL_BACK_TIMEOUT = 300.0  # a prolog may run first
_OPTIONS = (
    "--ntasks-per-node=1", "--overlap", "--whole", "--cpu-bind=none", "--mpi=none", "--export=ALL", "--input=all",
    "--no-kill", "--kill-on-bad-exit=0", "--wait=0", "--job-name=launch", "--chdir=/",
)  # fmt: skip
# srun reads these variables as options. They describe the user's tasks, and not our one task on each node, so they are
# left out of its environment.
_TASK_SHAPE_VARIABLES = re.compile(
    r"SLURM_(NTASKS|NPROCS|TASKS_PER|CPUS_PER_TASK|TRES_(PER_TASK|BIND)|GPUS|GPU_BIND|CPU_BIND|MEM_BIND|DISTRIBUTION"
    r"|DIST_|HINT|EXACT|EXCLUSIVE|LABELIO|STD(IN|OUT|ERR)MODE|HOSTFILE|UNBUFFEREDIO|THREADS_PER_CORE).*|SRUN_CPUS_PER_TASK"
)


def _listen() -> socket.socket:
    """Take one of the ports that the site has opened for srun, if it has a firewall."""
    ports = client.srun_ports()
    for port in random.SystemRandom().sample(ports, len(ports)):
        with contextlib.suppress(OSError):
            return network.bind(port)
    return network.bind(0)


def shell_into(job_id: str, environ: Mapping[str, str]) -> RemoteShell:
    """Return the way into a running job from outside. Its nodes often allow no ssh, but its owner can add a step."""

    def command(host: Host) -> list[str]:
        step = f"--jobid={job_id}", f"--nodelist={host.name}", "--nodes=1", "--ntasks=1", "--overlap"
        plain = "--unbuffered", "--cpu-bind=none", "--mpi=none", "--job-name=launch-visit", "--chdir=/"
        return ["srun", *step, *plain, "sh", "-c", bundle.REMOTE_SCRIPT]

    env = {name: value for name, value in environ.items() if "SLURM_" not in name or name == "SLURM_CONF"}
    return RemoteShell(command, env, f"Try `srun --jobid={job_id} --overlap hostname`.")


class Srun(Connector):
    """The connector inside a Slurm job. It starts the agents of all hosts, spares too, when the first is asked for."""

    def __init__(self, job: Job, plan: Plan, slurm: Environment, loop: Loop) -> None:
        super().__init__(loop, len(plan.hosts))
        self._indexes = {host.name: index for index, host in enumerate(plan.hosts)}
        self._channels: dict[int, Channel] = {}
        self._wanted: set[int] = set()  # the hosts that the controller has asked for
        self._gone: dict[int, Problem] = {}  # the hosts whose agent did not start or has ended, and why
        self._unstarted = steps.for_plan(plan, slurm)
        self._timeout = job.connect_timeout or _DIAL_BACK_TIMEOUT
        token = os.urandom(32).hex()
        self._listener = Listener(loop, _listen(), token, self._rule_on_caller)
        self._env = {name: value for name, value in os.environ.items() if not _TASK_SHAPE_VARIABLES.fullmatch(name)}
        # The agents are sent what they would not inherit: exported shell functions such as `module`, which sh drops,
        # and SLURM_CPUS_PER_TASK, by which scripts size their DataLoaders.
        self._missing = {n: v for n, v in os.environ.items() if not n.isidentifier() or n == "SLURM_CPUS_PER_TASK"}
        dial = dumps(Address(socket.gethostname(), self._listener.port, token))
        self._preamble = bundle.Bundle(job).preamble({"LAUNCH_DIAL": dial})
        self._steps: dict[LinkProcess, tuple[steps.Step, Channel]] = {}

    def _start_all(self) -> None:
        planned, self._unstarted = self._unstarted, []
        try:
            for step in planned:
                self._start(step)
        except OSError as error:
            problem = Problem(kinds.HOST_UNREACHABLE, f"srun cannot be run: {error.strerror}", "Use --hosts, for SSH.")
            self._gone = dict.fromkeys(self._indexes.values(), problem)
        deadline = self._loop.now + self._timeout
        self._loop.every(0.25, lambda: self._look_for_failures(deadline))

    def _start(self, step: steps.Step) -> None:
        srun = LinkProcess(self._loop, ["srun", *step.options, *_OPTIONS, "sh", "-c", bundle.REMOTE_SCRIPT], self._env)
        channel = Channel(self._loop, srun.fd, await_marker=True)
        channel.write(*self._preamble)
        self._steps[srun] = step, channel

    def _ask_again_for_refused_steps(self, ended: list[LinkProcess]) -> None:
        for srun in ended:
            step, channel = self._steps[srun]
            if other := step.after_refusal(srun.said):
                del self._steps[srun]
                channel.close()
                srun.end()
                self._start(other)

    @property
    def scheduler_said(self) -> str:
        return "\n".join(srun.said for srun in self._steps)

    def open(self, index: int) -> None:
        if self._unstarted:
            self._start_all()
        self._wanted.add(index)
        if index in self._gone:
            self.on_failure(index, self._gone[index])
        elif index in self._channels:
            self._channels[index].heard = self._loop.now
            self.on_arrival(Arrival(index, self._channels[index], self._missing))

    def _rule_on_caller(self, introduction: Introduction) -> str | Admit:
        index = self._indexes.get(introduction.name)
        if index is None or index in self._channels or index in self._gone:
            return "that node is not expected"
        return functools.partial(self._admit, index)

    def _admit(self, index: int, channel: Channel) -> None:
        self._channels[index] = channel
        fix = "Look at the job's log, and at the node with `scontrol show node`."
        channel.on_close = lambda error: self._fail(index, closed_link(error, "its agent ended", fix))
        if index in self._wanted:
            self.open(index)

    def _fail(self, index: int, problem: Problem) -> None:
        self._gone[index] = problem
        if index in self._wanted:
            self.on_failure(index, problem)

    def _look_for_failures(self, deadline: float) -> None:
        """Report each host whose agent will not dial back: srun says so or has ended, or the deadline has passed."""
        if len(self._channels.keys() | self._gone.keys()) == len(self._indexes):
            return
        ended = [srun for srun in self._steps if srun.ended]
        self._ask_again_for_refused_steps(ended)
        said = self.scheduler_said
        # As in "srun: error: node[1-2]: tasks 0-1: Exited with exit code 1".
        failed = {name for names in re.findall(r"srun: error: (\S+): tasks? \d", said) for name in expand(names)}
        lines = [line for line in said.splitlines() if line.strip()]
        useful = (
            [line for line in lines if not re.search(r": tasks? \d|support for cpu binding", line)]
            or lines
            or ["it did not dial back in time"]
        )
        no_more_will_come = any(srun in self._steps for srun in ended) or self._loop.now > deadline
        for name, index in self._indexes.items():
            if (no_more_will_come or name in failed) and index not in self._channels and index not in self._gone:
                port = self._listener.port
                fix = f"Check that `srun hostname` works here, and that the nodes can reach this host's port {port}."
                self._fail(index, Problem(kinds.HOST_UNREACHABLE, f"its agent did not start: {useful[-1][:200]}", fix))

    def drop(self, index: int) -> None:
        if channel := self._channels.get(index):
            channel.close()

    def close(self) -> None:
        self._listener.close()
        for index, channel in self._channels.items():
            if index in self._wanted:
                channel.send(to_agent.Bye())
            else:
                channel.close()
        self._loop.every(0.01, lambda: None)  # a process's exit does not wake the loop
        timeout = PARTING_TIMEOUT if len(self._channels) == len(self._indexes) else 1
        self._loop.run_until(lambda: all(srun.ended for srun in self._steps), timeout)
        for channel in (*(channel for _, channel in self._steps.values()), *self._channels.values()):
            channel.close()
        for srun in self._steps:
            srun.end(signal.SIGTERM)  # which makes it kill the step
            srun.end()
