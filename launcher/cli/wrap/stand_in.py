"""The launch that stands in for one torchrun, deepspeed or accelerate under `launch wrap`.

node/wrapped/takeover.py starts it. It then runs as if the user had typed `launch OPTIONS PYTHON -m MODULE WORDS...`.
"""

from __future__ import annotations

import contextlib
import json
import os
import signal
import sys

from ...node.system import procs
from ...node.wrapped import variables
from ...node.wrapped.takeover import Settings
from ...results import Result
from .. import commands
from ..main import run_and_flush
from . import environment


def main() -> None:
    settings = Settings(**json.loads(os.environ[variables.SETTINGS]))
    count = sum(name.startswith(variables.WORD) for name in os.environ)
    words = [os.environ[f"{variables.WORD}{number}"] for number in range(count)]
    folder, caller = os.environ.get(variables.FOLDER), os.environ.get(variables.CALLER)
    environment.leave()
    # wrap writes this file before it signals the launches that it knows of, so none slips through between the two.
    if folder and (number := procs.read_text(os.path.join(folder, environment.STOPPING))):
        status = 128 + int(number)
    else:
        if caller:
            _answer_to(*map(int, caller.split()))
        sys.argv[:] = ["launch", "run", *settings.options, *words]
        status = run_and_flush()
    if status == 128 + signal.SIGINT:  # bash goes on with its script after Ctrl-C, unless the command has died of it
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
    os._exit(status)


def _answer_to(caller: int, pipe: int) -> None:
    """Serve a program that has called the launcher as a function: stop if it dies, and tell it the verdict."""

    def tell(result: Result) -> None:
        if verdict := result.verdict:
            told = {"summary": verdict.summary[:1000], "rank": verdict.rank, "returncode": verdict.returncode}
            with contextlib.suppress(OSError):
                os.write(pipe, json.dumps(told).encode())

    os.set_inheritable(pipe, False)
    procs.die_with(caller, signal.SIGTERM)
    commands.on_result.append(tell)
