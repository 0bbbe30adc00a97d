"""The process that leads a detached job. It comes as source over a login, and has only the standard library."""

from __future__ import annotations

import importlib
import os
import pickle
import pkgutil
from collections import deque

from ...control.machine import Machine
from ...errors import LaunchError
from ...links.dialled import Dialled
from ...node.agent.link import leave_the_login
from ...node.wire import messages
from ...node.wire.channel import Channel
from ...node.wire.errands import Refusal
from ...node.wire.loop import Loop
from ...runs.record import RunRecord
from ..briefing import beat_period
from ..session import Session
from ..signals import attend
from .handover import Awake, Brief, Go, Listening, Running

_PATIENCE = 90.0  # for a launcher whose network has gone; its agents leave by themselves
_FOR_THE_RECORD = 5.0


class _Login:
    """The launching machine, as the lead hears it."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self.channel = Channel(loop, os.dup(0), os.dup(1))
        self._heard: deque[bytes] = deque()
        self.channel.on_frame = lambda _kind, _rank, body: self._heard.append(body)

    def next_frame(self) -> bytes:
        while not self._heard:
            if self.channel.closed or self._loop.now > self.channel.heard + _PATIENCE:
                raise SystemExit(1)
            self._loop.turn()
        return self._heard.popleft()


class _Leading(Session):
    def __init__(self, brief: Brief, loop: Loop, login: _Login) -> None:
        self._brief, self._login = brief, login
        self.dialled = Dialled(
            loop, len(brief.plan.hosts), brief.token, brief.key_and_certificate, beat_period(brief.job)
        )
        self._early_warnings: list[str] = []
        super().__init__(brief.job, plan=brief.plan, run_id=brief.record.run_id, loop=loop)
        self._warnings.clear()  # the launching machine has given them
        assert self.controller
        self.controller.on_warning = self._early_warnings.append

    def _new_connector(self) -> Dialled:
        return self.dialled

    def _take_snapshot(self) -> None:
        """The hosts have their code."""

    def _new_code_keeper(self) -> None:
        pass

    def _new_machine(self) -> Machine:
        machine = super()._new_machine()
        for node, facts in zip(machine.roster.nodes, self._brief.facts, strict=True):
            node.facts, node.health = facts, facts.health or node.health
            node.checked = node.deep_checked = node.is_examined = True
        machine.assembly.changes += self._brief.changes
        return machine

    def _new_record(self) -> RunRecord:
        return self._brief.record

    def _code_folder(self) -> None:
        """The record has the launching machine's commit."""

    def go(self, log: bytes) -> None:
        self.loop.run_until(lambda: self.dialled.complete, self.job.node_timeout)
        self.dialled.stop_listening()
        assert self._keeping.recorder
        self._keeping.recorder.begin_with(log)
        self._answer_once_reachable(self.loop.now + _FOR_THE_RECORD)

    def _answer_once_reachable(self, deadline: float) -> None:
        recorder, socket = self._keeping.recorder, self._control_socket
        is_reachable = socket and socket.listening and recorder and recorder.has_written
        assert self.controller
        if (is_reachable and self.controller.machine.has_begun_its_work) or self.loop.now > deadline:
            self._login.channel.send(Running(self._early_warnings))
            self.controller.on_warning = lambda _: None
            self._login.channel.close()
        else:
            self.loop.later(0.005, lambda: self._answer_once_reachable(deadline))

    def _drain(self) -> None:
        """A job may be over before the launcher has been answered."""
        self._answer_once_reachable(deadline=-1)
        super()._drain()


def _import_the_diagnosis() -> None:
    """Our code lies in /tmp, which may be cleaned before a failure needs it."""
    diagnosis = importlib.import_module("...diagnosis", __package__)
    for module in pkgutil.iter_modules(diagnosis.__path__, diagnosis.__name__ + "."):
        importlib.import_module(module.name)


def main() -> None:
    loop = Loop()
    login = _Login(loop)
    _import_the_diagnosis()
    login.channel.send(Awake())
    brief: Brief = pickle.loads(b"".join(iter(login.next_frame, b"")))
    try:
        os.chdir(brief.job.cwd)
        session = _Leading(brief, loop, login)
    except (LaunchError, OSError) as error:
        login.channel.send(Refusal(str(error)))
        return
    login.channel.send(Listening(session.dialled.port))
    log = b"".join(iter(login.next_frame, b""))
    messages.decode(login.next_frame(), Go)
    leave_the_login()
    session.go(log)
    attend(session)
