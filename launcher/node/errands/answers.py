"""Answering questions about a run whose controller runs, or ran, on this machine.

Commands such as `launch ps` and `launch logs` ask them, either directly or through a short login (`errand.py`). The
answers come from the run's files and from its control socket.
"""

from __future__ import annotations

import base64
import os

from ..system import folder_use
from ..wire.errands import Answer, AskJob, ListLog, LogFiles, LogPiece, Look, Question, Seen
from . import job_socket
from .run_files import PRUNED, RECORD, REPORT, log_sizes, read_piece, run_path


def answer(question: Question) -> Answer:
    if isinstance(question, AskJob):
        return job_socket.ask(question)
    if isinstance(question, Look):
        return _look(question.run_id)
    if isinstance(question, ListLog):
        return LogFiles(log_sizes(question.run_id), os.path.exists(run_path(question.run_id, PRUNED)))
    return LogPiece(base64.b64encode(read_piece(question.run_id, question.name, question.offset)).decode())


def _look(run_id: str) -> Seen:
    """Return whether a run is alive, and its report.

    They are read in that order: a job that ends between the two must not look as if it had vanished.
    """
    alive = bool(folder_use.is_held(run_path(run_id))) or run_id in job_socket.listening()
    try:
        with open(run_path(run_id, REPORT)) as file:
            return Seen(alive, file.read(), has_a_record=True)
    except FileNotFoundError:
        return Seen(alive, None, os.path.exists(run_path(run_id, RECORD)))
