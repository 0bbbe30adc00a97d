"""The launching machine's part: it checks every host, starts the lead, and has each agent dial that."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import os
import pickle
from collections.abc import Callable

from ...config.job import Job
from ...config.plan import Plan
from ...control.exchange import Failed
from ...control.lives.checking_for_a_lead import Vetting
from ...control.roster import Node
from ...diagnosis import hosts, kinds, own_errors
from ...diagnosis.hosts import Problem
from ...errors import LaunchError
from ...events import Event, Notice
from ...links.direct import Direct
from ...links.visit import Unreachable, Visit
from ...node.errands.run_files import log_sizes, run_path
from ...node.location import NODE_FOLDER
from ...node.system.private_dir import read_code
from ...node.wire import from_agent, to_agent
from ...node.wire.errands import StartLead
from ...node.wire.records import Word
from ...results import Result
from ...runs import log_format, store
from ...runs import record as records
from ...runs.recorder import Recorder
from ..briefing import window
from ..run_keeper import FOR_THE_DISK
from ..session import Session
from .certificate import make_credentials
from .handover import Awake, Brief, Go, Listening, Running

_FOR_DIALLING = 60.0


class Detaching(Session):
    """Its result is fine once the lead has the job. The report and the logs are then the lead's to write."""

    keeps_logs = False

    def __init__(self, job: Job, on_event: Callable[[Event], object] | None = None) -> None:
        package = read_code(os.path.dirname(NODE_FOLDER), "launcher/")
        self._code = {name: text.decode() for name, text in package.items()}
        super().__init__(job, on_event)

    def _check_outputs(self) -> str | None:
        """The report is written here only if the job never reaches its lead."""
        return self.job.report and os.path.abspath(self.job.report)

    def _new_machine(self) -> Vetting:
        self._vetting = Vetting(self.job, self.plan, self.run_id)
        return self._vetting

    def _drive(self) -> Result:
        result = super()._drive()
        if not result.ok:
            return result
        assert self._keeping.recorder
        self._keeping.await_git()
        recorder, nodes = self._keeping.recorder, self._vetting.roster.active
        try:
            with contextlib.closing(
                Visit(recorder.record.hosts[nodes[0].index], recorder.record.route, loop=self.loop)
            ) as visit:
                self._hand_over(visit, recorder, nodes)
        except Unreachable as error:
            verdict = hosts.verdict([(nodes[0].label, error.problem)], "check")
        except LaunchError as error:
            verdict = kinds.CHECK_FAILED.verdict(str(error), "check")
        except Failed as failure:
            verdict = failure.verdict
        except Exception as error:
            verdict = own_errors.verdict(own_errors.describe(error), "check", None)
        else:
            return Result(self.run_id)
        return dataclasses.replace(result, verdict=verdict, exit_code=verdict.exit_code or 125)

    def _hand_over(self, visit: Visit, recorder: Recorder, nodes: list[Node]) -> None:
        plan = self.plan._replace(
            hosts=[self.plan.hosts[node.index] for node in nodes], size=min(self.plan.size, len(nodes))
        )
        logins = [recorder.record.hosts[node.index] for node in nodes]
        changed = {"hosts": logins, "size": plan.size, "lead": logins[0]}
        record = records.RunRecord(**{**vars(recorder.record), **changed})
        facts = [node.facts for node in nodes if node.facts]
        token, credentials = os.urandom(32).hex(), make_credentials()
        digest = hashlib.sha256("".join(self._code.values()).encode()).hexdigest()[:16]
        visit.ask(StartLead(facts[0].lead_python, Word(digest), self._code), Awake)
        brief = Brief(self.job, plan, record, facts, token, "".join(credentials), self._vetting.assembly.changes)
        visit.send_bytes(pickle.dumps(brief, protocol=4))
        port = visit.receive(Listening).port
        self._have_all_dial(nodes, plan, port, token, credentials.certificate)
        recorder.update(**changed)
        log = self._give_up_the_log(recorder)
        self._let_go()
        try:
            visit.send_bytes(log)
            visit.send(Go(), log_in=False)
            for text in visit.receive(Running).warnings:
                self._console.emit(Notice(text, warning=True))
        except Unreachable as error:
            cause = f"{error.problem.cause}, just as it was taking over, so job {self.run_id} may or may not be running"
            lost = Problem(kinds.HOST_LOST, cause, "See launch ps.")
            raise Failed(hosts.verdict([(nodes[0].label, lost)], "check")) from None
        self._console.emit(
            Notice(f"detached, and {nodes[0].label} leads the job. To follow it: launch attach {self.run_id}")
        )

    def _have_all_dial(self, nodes: list[Node], plan: Plan, port: int, token: str, certificate: str) -> None:
        controller = self.controller
        assert controller and isinstance(controller.connector, Direct)
        direct, waiting = controller.connector, {node.index: node for node in nodes}
        warned: set[str] = set()

        def answered(index: int, answer: from_agent.Rejoined) -> None:
            for text in set(answer.warnings) - warned:  # many hosts may have the same to say
                warned.add(text)
                self._console.emit(Notice(f"{waiting[index].label}: {text}", warning=True))
            if answer.error:
                cause = f"it cannot connect to the lead, {nodes[0].label}, on port {port}: {answer.error}"
                waiting[index].problem = Problem(kinds.CHECK_FAILED, cause, "Let the hosts reach each other's ports.")
            else:
                del waiting[index], controller.links[index]
                direct.release(index)

        controller.on_rejoined = answered
        for place, node in enumerate(nodes):
            address = self._vetting.address if place else "127.0.0.1"
            order = to_agent.Rejoin(
                address, port, token, certificate, place, window(plan), Word(self.run_id), is_a_spare=place >= plan.size
            )
            controller.links[node.index].channel.send(order)
        exchange = self._vetting.exchange
        self.loop.run_until(lambda: all(node.problem for node in waiting.values()) or exchange.stop, _FOR_DIALLING)
        if exchange.stop:
            raise Failed(exchange.stop.verdict("check"))
        if waiting:
            silent = Problem(kinds.CHECK_FAILED, "it did not dial the lead in time", "Check its network.")
            raise Failed(hosts.verdict([(node.label, node.problem or silent) for node in waiting.values()], "check"))

    def _give_up_the_log(self, recorder: Recorder) -> bytes:
        """A log on this machine is taken for the whole of it, so this one goes to the lead."""

        def take() -> bytes | None:
            recorder.finish()
            if records.read(self.run_id) != recorder.record:
                return None
            log = b""
            for name in sorted(log_sizes(self.run_id), key=log_format.number_of):
                with open(run_path(self.run_id, name), "rb") as file:
                    log += file.read()
                os.unlink(file.name)
            store.give_up_the_reserve(self.run_id)
            return log

        taken: list[bytes | None] = []
        self.loop.background_within(FOR_THE_DISK, take, taken.append)
        self.loop.run_until(lambda: taken)
        if taken[0] is None:
            raise LaunchError(
                f"the run's record cannot be written to {run_path(self.run_id)}, and without it nothing could reach "
                "a detached job. Make room, or set XDG_STATE_HOME to another folder."
            )
        return taken[0]

    def _let_go(self) -> None:
        """From here on, the run is not this process's to answer for."""
        self._keeping.give_up()
        self._notifier = None
        if self._control_socket:
            self._control_socket.close()
            self._control_socket = None
