"""--detach on the launching machine: handing a job whose hosts have been checked to its lead.

The lead is a launcher that runs on the job's first host (`lead.py`). This side starts it over a login, has every
host's agent dial it, sends it the log so far, and then leaves. `handover.py` has their messages.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import os
import pickle

from ...archive import log_format, store
from ...archive import record as records
from ...archive.recorder import Recorder
from ...config.plan import Plan
from ...control.exchange import Failed
from ...control.lives.checking_for_a_lead import CheckingForALead
from ...control.roster import Node
from ...diagnosis import hosts, kinds, own_errors
from ...diagnosis.hosts import Problem
from ...errors import LaunchError
from ...events import Notice
from ...links.visit import Unreachable, Visit
from ...node.errands.run_files import log_sizes, run_path
from ...node.location import NODE_FOLDER
from ...node.system.private_dir import read_code
from ...node.wire import from_agent, to_agent
from ...node.wire.errands import StartLead
from ...node.wire.records import Word
from ...results import Result
from ..briefing import window
from ..run_keeper import DISK_TIMEOUT
from ..session import Session
from .handover import Awake, Brief, Go, Listening, Running

_DIAL_TIMEOUT = 60.0


class HandOver:
    """A session's last step with --detach. It reads launch's own code at once, before any host waits for it."""

    def __init__(self) -> None:
        from .certificate import make_credentials  # here, since no other job needs the cryptography package

        self._credentials = make_credentials()
        package = read_code(os.path.dirname(NODE_FOLDER), "launcher/")
        self._code = {name: text.decode() for name, text in package.items()}

    def __call__(self, session: Session) -> Result:
        """Hand the job over. A result that is ok means that the lead has it, and will write the report and the logs."""
        return _Handing(session, self._code, *self._credentials).run()


class _Handing:
    """The steps of one hand-over. A failure in any of them becomes the job's verdict."""

    def __init__(self, session: Session, code: dict[str, str], key: str, certificate: str) -> None:
        assert session.controller
        self._session, self._controller = session, session.controller
        self._code, self._key, self._certificate = code, key, certificate
        self._loop, self._run_id, self._console = session.loop, session.run_id, session.controller.console

    def run(self) -> Result:
        keeper, machine = self._controller.keeper, self._controller.machine
        keeper.await_git()
        recorder, nodes = keeper.recorder, machine.roster.active
        assert recorder and machine.result
        try:
            visit = Visit(recorder.record.hosts[nodes[0].index], recorder.record.route, loop=self._loop)
            with contextlib.closing(visit):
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
            return Result(self._run_id)
        return dataclasses.replace(machine.result, verdict=verdict, exit_code=verdict.exit_code or 125)

    def _hand_over(self, visit: Visit, recorder: Recorder, nodes: list[Node]) -> None:
        controller, full_plan = self._controller, self._controller.plan
        plan = full_plan._replace(
            hosts=[full_plan.hosts[node.index] for node in nodes], size=min(full_plan.size, len(nodes))
        )
        logins = [recorder.record.hosts[node.index] for node in nodes]
        changed = {"hosts": logins, "size": plan.size, "lead": logins[0]}
        record = records.RunRecord(**{**vars(recorder.record), **changed})
        facts = [node.facts for node in nodes if node.facts]
        token, changes = os.urandom(32).hex(), controller.machine.assembly.changes
        digest = hashlib.sha256("".join(self._code.values()).encode()).hexdigest()[:16]
        visit.ask(StartLead(facts[0].lead_python, Word(digest), self._code), Awake)
        brief = Brief(controller.job, plan, record, facts, token, self._key + self._certificate, changes)
        visit.send_bytes(pickle.dumps(brief, protocol=4))
        port = visit.receive(Listening).port
        self._have_all_dial(nodes, plan, port, token)
        recorder.update(**changed)
        log = self._give_up_the_log(recorder)
        self._session.let_go()
        try:
            visit.send_bytes(log)
            visit.send(Go(), log_in=False)
            for text in visit.receive(Running).warnings:
                self._console.emit(Notice(text, warning=True))
        except Unreachable as error:
            cause = (
                f"{error.problem.cause}, just as it was taking over, so job {self._run_id} may or may not be running"
            )
            lost = Problem(kinds.HOST_LOST, cause, "See launch ps.")
            raise Failed(hosts.verdict([(nodes[0].label, lost)], "check")) from None
        self._console.emit(
            Notice(f"detached, and {nodes[0].label} leads the job. To follow it: launch attach {self._run_id}")
        )

    def _have_all_dial(self, nodes: list[Node], plan: Plan, port: int, token: str) -> None:
        life, exchange = self._controller.machine.life, self._controller.machine.exchange
        assert isinstance(life, CheckingForALead)
        waiting = dict.fromkeys(nodes)
        warned: set[str] = set()

        def answered(node: Node, answer: from_agent.Rejoined) -> None:
            for text in set(answer.warnings) - warned:  # many hosts may have the same to say
                warned.add(text)
                self._console.emit(Notice(f"{node.label}: {text}", warning=True))
            if answer.error:
                cause = f"it cannot connect to the lead, {nodes[0].label}, on port {port}: {answer.error}"
                node.problem = Problem(kinds.CHECK_FAILED, cause, "Let the hosts reach each other's ports.")
            else:
                del waiting[node]

        for place, node in enumerate(nodes):
            order = to_agent.Rejoin(
                life.lead_address if place else "127.0.0.1", port, token, self._certificate, place, window(plan),
                Word(self._run_id), is_a_spare=place >= plan.size,
            )  # fmt: skip
            self._controller.pass_to_the_lead(node.index, order, functools.partial(answered, node))
        self._loop.run_until(lambda: all(node.problem for node in waiting) or exchange.stop, _DIAL_TIMEOUT)
        if exchange.stop:
            raise Failed(exchange.stop.verdict("check"))
        if waiting:
            silent = Problem(kinds.CHECK_FAILED, "it did not dial the lead in time", "Check its network.")
            raise Failed(hosts.verdict([(node.label, node.problem or silent) for node in waiting], "check"))

    def _give_up_the_log(self, recorder: Recorder) -> bytes:
        """Remove the log from this machine and return it, for the lead.

        A part that stayed here would later be taken for the whole log.
        """

        def take() -> bytes | None:
            recorder.finish()
            if records.read(self._run_id) != recorder.record:
                return None
            log = b""
            for name in sorted(log_sizes(self._run_id), key=log_format.number_of):
                with open(run_path(self._run_id, name), "rb") as file:
                    log += file.read()
                os.unlink(file.name)
            store.give_up_the_reserve(self._run_id)
            return log

        taken: list[bytes | None] = []
        self._loop.background_within(DISK_TIMEOUT, take, taken.append)
        self._loop.run_until(lambda: taken)
        if taken[0] is None:
            raise LaunchError(
                f"the run's record cannot be written to {run_path(self._run_id)}, and without it nothing could reach "
                "a detached job. Make room, or set XDG_STATE_HOME to another folder."
            )
        return taken[0]
