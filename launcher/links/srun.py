"""Inside a Slurm allocation: one step starts an agent on every node, and each dials back.

srun copies its stdin to every task, so the code and the secret are on no command line and in no file.
"""

from __future__ import annotations

import functools
import os
import re
import signal
import socket

from ..config import allocation
from ..config.job import Job
from ..config.plan import Plan
from ..diagnosis import kinds
from ..diagnosis.hosts import Problem
from ..errors import LaunchError
from ..node.system import network
from ..node.wire import to_agent
from ..node.wire.channel import Channel
from ..node.wire.handshake import Address, Introduction
from ..node.wire.loop import Loop
from ..node.wire.records import dumps
from ..text.ranges import expand
from . import bundle
from .connector import PARTING, Arrival, Connector, LinkProcess
from .listener import Admit, Listener

_TIMEOUT = 300.0  # a prolog may run first
_OPTIONS = (
    "--ntasks-per-node=1", "--overlap", "--whole", "--cpu-bind=none", "--mpi=none", "--export=ALL", "--input=all",
    "--no-kill", "--kill-on-bad-exit=0", "--wait=0", "--job-name=launch", "--chdir=/",
)  # fmt: skip
# srun reads these as options, and they describe the user's tasks, not our one for each node.
_TASK_SHAPE = re.compile(
    r"SLURM_(NTASKS|NPROCS|TASKS_PER|CPUS_PER_TASK|TRES_(PER_TASK|BIND)|GPUS|GPU_BIND|CPU_BIND|MEM_BIND|DISTRIBUTION"
    r"|DIST_|HINT|EXACT|EXCLUSIVE|LABELIO|STD(IN|OUT|ERR)MODE|HOSTFILE|UNBUFFEREDIO|THREADS_PER_CORE).*|SRUN_CPUS_PER_TASK"
)


class Srun(Connector):
    def __init__(self, job: Job, plan: Plan, loop: Loop) -> None:
        super().__init__(loop, len(plan.hosts))
        self._indexes = {host.name: index for index, host in enumerate(plan.hosts)}
        self._channels: dict[int, Channel] = {}
        self._wanted: set[int] = set()
        self._gone: dict[int, Problem] = {}
        token = os.urandom(32).hex()
        self._listener = Listener(loop, network.bind(0), token, self._judge)
        env = {name: value for name, value in os.environ.items() if not _TASK_SHAPE.fullmatch(name)}
        # sh drops exported shell functions, such as `module`; scripts size their DataLoaders by the other.
        self._missing = {n: v for n, v in os.environ.items() if not n.isidentifier() or n == "SLURM_CPUS_PER_TASK"}
        dial = dumps(Address(socket.gethostname(), self._listener.port, token))
        preamble = bundle.Bundle(job).preamble({"LAUNCH_DIAL": dial})
        self._steps: dict[LinkProcess, Channel] = {}
        for names, gpus in allocation.steps_for(list(self._indexes), os.environ):
            size = (f"--nodes={len(names)}", f"--ntasks={len(names)}", f"--nodelist={','.join(names)}")
            try:
                srun = LinkProcess(loop, ["srun", *size, *gpus, *_OPTIONS, "sh", "-c", bundle.REMOTE_SCRIPT], env)
            except OSError as error:
                self._listener.close()
                raise LaunchError(f"cannot run srun in this Slurm job: {error.strerror}. Use --hosts.") from None
            self._steps[srun] = Channel(loop, srun.fd, await_marker=True)
            self._steps[srun].write(*preamble)
        self._deadline = loop.now + (job.connect_timeout or _TIMEOUT)
        loop.every(0.25, self._look_for_failures)

    @property
    def scheduler_said(self) -> str:
        return "\n".join(srun.said for srun in self._steps)

    def open(self, index: int) -> None:
        self._wanted.add(index)
        if index in self._gone:
            self.on_failure(index, self._gone[index])
        elif index in self._channels:
            self._channels[index].heard = self._loop.now
            self.on_arrival(Arrival(index, self._channels[index], self._missing))

    def _judge(self, introduction: Introduction) -> str | Admit:
        index = self._indexes.get(introduction.name)
        if index is None or index in self._channels or index in self._gone:
            return "that node is not expected"
        return functools.partial(self._admit, index)

    def _admit(self, index: int, channel: Channel) -> None:
        self._channels[index] = channel
        fix = "Look at the job's log, and at the node with `scontrol show node`."
        channel.on_close = lambda error: self._fail(index, Problem(kinds.HOST_LOST, error or "its agent ended", fix))
        if index in self._wanted:
            self.open(index)

    def _fail(self, index: int, problem: Problem) -> None:
        self._gone[index] = problem
        if index in self._wanted:
            self.on_failure(index, problem)

    def _look_for_failures(self) -> None:
        if len(self._channels.keys() | self._gone.keys()) == len(self._indexes):
            return
        said = self.scheduler_said
        failed = {name for names in re.findall(r"srun: error: (\S+): tasks? \d", said) for name in expand(names)}
        lines = [line for line in said.splitlines() if line.strip()]
        useful = (
            [line for line in lines if not re.search(r": tasks? \d|support for cpu binding", line)]
            or lines
            or ["it did not dial back in time"]
        )
        over = any(srun.ended for srun in self._steps) or self._loop.now > self._deadline
        for name, index in self._indexes.items():
            if (over or name in failed) and index not in self._channels and index not in self._gone:
                fix = "Check that `srun hostname` works here, and that the nodes can connect to this host."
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
        patience = PARTING if len(self._channels) == len(self._indexes) else 1
        self._loop.run_until(lambda: all(srun.ended for srun in self._steps), patience)
        for channel in (*self._steps.values(), *self._channels.values()):
            channel.close()
        for srun in self._steps:
            srun.end(signal.SIGTERM)  # which makes it kill the step
            srun.end()
