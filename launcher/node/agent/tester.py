"""The agent's part in testing a node's network and hardware, before the ranks start.

On the controller's orders it holds the master port open, tries to reach another host's, looks at the node's health, and
runs the load tests of the deep check.
"""

from __future__ import annotations

import os
from typing import Union

from ..checks.survey import Survey
from ..system import network
from ..system.threads import or_none
from ..trials.supervision import Runner
from ..wire import from_agent
from ..wire.facts import Health
from ..wire.outbox import Outbox
from ..wire.records import unreachable
from ..wire.to_agent import ClosePort, Examine, Listen, Probe, ProbeAll, Try
from . import rank_command

ORDERS = (Listen, ClosePort, Probe, ProbeAll, Examine, Try)
_Order = Union[Listen, ClosePort, Probe, ProbeAll, Examine, Try]
_HEALTH_TIMEOUT = 120.0


class Tester:
    """Carries out the `ORDERS`, and answers each with one message. `survey` is the agent's check of this node."""

    def __init__(self, outbox: Outbox, survey: Survey) -> None:
        self._outbox, self._loop, self._survey = outbox, outbox.loop, survey
        self._port: network.MasterPort | None = None
        self._runner: Runner | None = None
        self._latest_probe: Probe | ProbeAll | None = None
        self._is_examining = False  # a look at the node's health is under way that the job does not wait for

    def obey(self, order: _Order) -> None:
        loop, send = self._loop, self._outbox.send
        if isinstance(order, Listen):
            self._listen(order)
        elif isinstance(order, ClosePort):
            self._close_port()
            send(from_agent.PortClosed())
        elif isinstance(order, (Probe, ProbeAll)):
            self._start_probe(order)
        elif isinstance(order, Examine):
            self._examine(order)
        elif isinstance(order, Try):
            runner = self._runner = self._runner or Runner(self._survey, rank_command.node_environment(self._survey))
            loop.background(lambda: from_agent.Tried(runner.ask(order.meeting)), send)
        else:
            unreachable(order)

    def finish(self) -> None:
        """Free the master port and end the load tests, since ranks are about to start or the job stops."""
        self._close_port()
        if self._runner:
            self._runner.close()
            self._runner = None

    def _examine(self, order: Examine) -> None:
        health, send = self._survey.health, self._outbox.send

        def send_late(found: Health | None) -> None:
            self._is_examining = False
            if found:
                send(from_agent.ExaminedLate(found))

        if order.is_awaited:
            self._loop.background_within(
                _HEALTH_TIMEOUT, or_none(health.look), lambda found: send(from_agent.Examined(found))
            )
        elif not self._is_examining:  # quick restarts must not pile up looks behind a slow nvidia-smi
            self._is_examining = True
            self._loop.background(or_none(lambda: health.look(is_awaited=False)), send_late)

    def _listen(self, order: Listen) -> None:
        self._close_port()
        try:
            held = self._port = network.MasterPort(self._loop, order.port, order.avoid)
        except (OSError, OverflowError) as error:
            reason = os.strerror(error.errno) if isinstance(error, OSError) and error.errno else str(error)
            self._outbox.send(from_agent.Listening(order.port, [], "", error=reason.lower()))
            return
        self._outbox.send(from_agent.Listening(held.port, network.candidates(self._survey.own_addresses), held.nonce))

    def _close_port(self) -> None:
        if self._port:
            self._port.close()
            self._port = None

    def _start_probe(self, order: Probe | ProbeAll) -> None:
        def work() -> from_agent.Probed | from_agent.ProbedAll:
            if isinstance(order, ProbeAll):
                return network.probe_all(order.hosts)
            # Bound the number of connections. A host lists at most 16 addresses of its own.
            return network.probe(order.addresses[:17], order.port, order.nonce)

        def answer(found: from_agent.Probed | from_agent.ProbedAll) -> None:
            if order is self._latest_probe:  # a late answer to an older probe would be taken for the latest one's
                self._outbox.send(found)

        self._latest_probe = order
        self._loop.background(work, answer)
