"""The lead: the controller of a detached job, which runs on the job's first host.

The launching machine sends it as source over a login, so it has only the standard library. It is told about the job,
waits for the hosts' agents to dial it, and then leaves the login and runs the job as any launcher would.
`launching.py` is the other side of that exchange.
"""

from __future__ import annotations

import os
import pickle
from collections import deque

from ...console.console import Console
from ...control.lives.training import TrainingLife
from ...control.machine import Machine
from ...errors import LaunchError
from ...events import Event, Notice
from ...freeze.relay import Relay
from ...links.dialled import Dialled
from ...node.agent.link import leave_the_login
from ...node.wire import messages
from ...node.wire.channel import Channel
from ...node.wire.errands import Refusal
from ...node.wire.loop import Loop
from ...schedulers.base import EndingHandler
from ...sync.keeper import CodeKeeper
from ..briefing import beat_period
from ..controller import Controller
from ..run_keeper import RunKeeper, check_outputs
from ..session import Session
from ..signals import obey_signals
from .handover import Awake, Brief, Go, Listening, Running

_LAUNCHER_TIMEOUT = 90.0  # the lead exits if the launching machine is silent this long. The agents leave by themselves
_START_TIMEOUT = 5.0  # after this, the launching machine is let go even if commands cannot reach the job yet


class _Login:
    """The login through which the launching machine has started the lead, as a channel on stdin and stdout."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self.channel = Channel(loop, os.dup(0), os.dup(1))
        self._heard: deque[bytes] = deque()
        self.channel.on_frame = lambda _kind, _rank, body: self._heard.append(body)

    def next_frame(self) -> bytes:
        while not self._heard:
            if self.channel.closed or self._loop.now > self.channel.heard + _LAUNCHER_TIMEOUT:
                raise SystemExit(1)
            self._loop.turn()
        return self._heard.popleft()


class _Confirmation:
    """Tells the launching machine, once, that the job is under way, with the warnings that it has had so far."""

    def __init__(self, session: Session, controller: Controller, login: _Login) -> None:
        self._session, self._controller, self._login = session, controller, login
        self._warnings: list[str] = []
        controller.listeners.append(self._note)

    def _note(self, event: Event) -> None:
        if isinstance(event, Notice) and event.warning and not self._login.channel.closed:
            self._warnings.append(event.text)

    def send_when_under_way(self, deadline: float) -> None:
        loop = self._session.loop
        if (self._session.can_be_reached and self._controller.machine.has_begun_its_work) or loop.now > deadline:
            self.send()
        else:
            loop.later(0.005, lambda: self.send_when_under_way(deadline))

    def send(self) -> None:
        self._login.channel.send(Running(self._warnings))
        self._login.channel.close()


def _new_controller(brief: Brief, loop: Loop, dialled: Dialled) -> Controller:
    """Make the lead's controller, which neither checks the hosts again, nor sends code, nor asks git.

    The launching machine has done all three.
    """
    job, plan, run_id = brief.job, brief.plan, brief.record.run_id
    keeper = RunKeeper(loop, run_id, brief.record, check_outputs(job), job.secrets, code=None)
    machine = Machine(job, plan, run_id, TrainingLife)
    for node, facts in zip(machine.roster.nodes, brief.facts, strict=True):
        node.take_over(facts)
    machine.assembly.changes += brief.changes
    console = Console(job, run_id, loop, None)
    return Controller(
        job, plan, loop, console, keeper, dialled, machine, EndingHandler(machine), CodeKeeper(), Relay(loop)
    )


def main() -> None:
    loop = Loop()
    login = _Login(loop)
    login.channel.send(Awake())
    brief: Brief = pickle.loads(b"".join(iter(login.next_frame, b"")))
    try:
        os.chdir(brief.job.cwd)
        dialled = Dialled(loop, len(brief.plan.hosts), brief.token, brief.key_and_certificate, beat_period(brief.job))
        controller = _new_controller(brief, loop, dialled)
    except (LaunchError, OSError) as error:
        login.channel.send(Refusal(str(error)))
        return
    login.channel.send(Listening(dialled.port))
    log = b"".join(iter(login.next_frame, b""))
    messages.decode(login.next_frame(), Go)
    leave_the_login()
    loop.run_until(lambda: dialled.complete, brief.job.node_timeout)
    dialled.stop_listening()
    with Session(controller) as session:
        obey_signals(session)
        controller.keeper.start(log)
        confirmation = _Confirmation(session, controller, login)
        confirmation.send_when_under_way(deadline=loop.now + _START_TIMEOUT)
        session.run()
        confirmation.send()  # in case the job has ended before the confirmation was sent
