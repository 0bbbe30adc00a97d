"""Answering questions about a run whose controller runs, or ran, on this machine.

Commands such as `launch ps` and `launch logs` call `answer` directly for a run on their own machine. For a run on
another host they log in there, and `errand.py` calls it. The answers come from the run's files, and from the Unix
socket on which a running controller takes requests.
"""

from __future__ import annotations

import base64
import os

from ..system import folder_use
from ..wire.errands import Answer, AskJob, ListLog, LogFiles, LogPiece, Look, Question, Seen
from . import job_socket
from .run_files import PRUNED, RECORD, REPORT, log_sizes, read_piece, run_path


def answer(question: Question) -> Answer:
    """Answer one of four questions, which `wire/errands.py` declares.

    `AskJob` passes a request on to the running controller. `Look` asks whether the run is alive, and for its report.
    `ListLog` asks for the files of its log, and `ReadLog` for a piece of one.
    """
    if isinstance(question, AskJob):
        return job_socket.ask(question)
    if isinstance(question, Look):
        return _state_of_run(question.run_id)
    if isinstance(question, ListLog):
        return LogFiles(log_sizes(question.run_id), os.path.exists(run_path(question.run_id, PRUNED)))
    # Only `ReadLog` is left. Its bytes go as Base64, since the answer travels as JSON.
    return LogPiece(base64.b64encode(read_piece(question.run_id, question.name, question.offset)).decode())


def _state_of_run(run_id: str) -> Seen:
    """Return whether a run is alive, and its report, which is written when the run ends.

    The report is read second. Otherwise a job that ends between the two reads would seem to be dead without a report,
    as if it had vanished.
    """
    # A live run holds a lock on its folder, and has a socket. Either sign is enough.
    alive = bool(folder_use.is_held(run_path(run_id))) or run_id in job_socket.listening()
    try:
        with open(run_path(run_id, REPORT)) as file:
            return Seen(alive, file.read(), has_a_record=True)
    except FileNotFoundError:  # without a report, the run's record file shows whether it is known here at all
        return Seen(alive, None, os.path.exists(run_path(run_id, RECORD)))
