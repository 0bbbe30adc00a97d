"""Reaches one run's files and its launcher's control socket, for commands such as `launch logs` and `stop`.

They may be on this machine, on a node of a batch job, or on the lead, which is the host where a detached job's launcher
runs. Another machine is reached by a short login (links/visit.py), through SSH or the run's scheduler.
"""

from __future__ import annotations

import base64
import json
import os
import socket
from typing import Any, cast

from .. import schedulers
from ..archive.record import Login, RunRecord
from ..errors import LaunchError
from ..links.visit import Visit
from ..node.errands import job_socket
from ..node.errands.answers import answer
from ..node.errands.run_files import LOG, read_piece, run_path
from ..node.system.private_dir import NodeError
from ..node.wire import errands, messages
from ..node.wire.errands import AskJob, JobSaid, ListLog, LogFiles, LogPiece, Look, ReadLog, Seen
from ..node.wire.records import Word
from ..runtime.control_socket import Request


def led_here() -> list[str]:
    """List the ids of the runs whose launcher has a control socket on this machine."""
    try:
        return job_socket.listening()
    except NodeError as error:
        raise LaunchError(str(error)) from None


class Contact:
    """The connection to one run. It logs in to another machine only when it has to, and keeps that until `close`.

    Its methods raise Unreachable if a login is needed and fails.
    """

    def __init__(self, run_id: str, record: RunRecord | None) -> None:
        self._run_id, self._record = Word(run_id), record
        self._visit: Visit | None = None

    def __enter__(self) -> Contact:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End the login, if there is one. The next use logs in again."""
        if self._visit:
            self._visit.close()
            self._visit = None

    @property
    def has_the_log(self) -> bool:
        """Whether the log can be read on this machine.

        A detached job's log is on its lead, unless it has been copied here, or the two machines share a home folder.
        """
        is_here = (os.path.exists(run_path(self._run_id, name)) for name in (LOG, "output.log"))  # of format 2, or 1
        return not (self._record and self._record.lead) or any(is_here)

    def look_at_the_lead(self) -> Seen:
        return cast(Seen, self._call(Look(self._run_id)))

    def list_log(self) -> LogFiles:
        question = ListLog(self._run_id)
        return cast(LogFiles, answer(question) if self.has_the_log else self._call(question))

    def read_log(self, name: str, offset: int) -> bytes:
        if self.has_the_log:
            return read_piece(self._run_id, name, offset)
        return self.read_at_the_lead(name, offset)

    def read_at_the_lead(self, name: str, offset: int) -> bytes:
        """Return a piece of a file in the run's folder there, or nothing if it has no such file."""
        return base64.b64decode(cast(LogPiece, self._call(ReadLog(self._run_id, Word(name), offset))).data)

    def ask(self, request: Request, timeout: float, only_here: bool = False) -> Any:
        """Return the launcher's answer as parsed JSON, or None if it has ended. Raises TimeoutError."""
        question = AskJob(self._run_id, messages.text_of(request), timeout)
        said = job_socket.ask(question) if self._run_id in led_here() else JobSaid("", found=False)
        if not said.found and not only_here and self._is_elsewhere():
            said = cast(JobSaid, self._call(question))
        if said.timed_out:
            raise TimeoutError
        return json.loads(said.answer or "null")

    def _is_elsewhere(self) -> bool:
        """Tell whether the run's socket may be where this process cannot see it, so that it takes a login.

        A batch job may have a /tmp of its own, even on this machine.
        """
        record = self._record
        if not record or record.queued:
            return False
        has_another_node_dir = record.route.node_dir != os.environ.get("LAUNCH_NODE_DIR")
        return bool(record.lead or record.job_id or record.machine != socket.gethostname() or has_another_node_dir)

    def _call(self, question: errands.Question) -> object:
        """Put a question to the machine that has the run's launcher, and log in there first if need be."""
        record = self._record
        assert record
        if not self._visit:
            login = record.lead or Login(record.machine, record.machine)
            is_on_a_node = record.job_id and not record.lead and record.machine != socket.gethostname()
            scheduler = schedulers.named(record.scheduler if is_on_a_node else None, os.environ)
            self._visit = Visit(login, record.route, scheduler.shell_into(record.job_id or ""))
        return self._visit.ask(question, errands.Answer)
