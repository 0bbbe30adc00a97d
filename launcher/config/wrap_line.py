"""Writes the `launch wrap` command line that launch advises for a program which starts a launcher itself."""

from __future__ import annotations

import shlex
from collections.abc import Sequence

from .job import OPTIONS, Job, flag

# These say how to start each rank, or make launch return before the job's end. Under wrap, the program decides both.
REFUSED_BY_WRAP = ("module", "no_python", "detach")
_LEFT_TO_THE_PROGRAM = (*REFUSED_BY_WRAP, "nproc_per_node", "local_rank_arg")


def program_of(job: Job, shell: str | None = None) -> list[str]:
    """Return the command that runs the job's script once, with secrets masked. A shell script needs its `shell`."""
    interpreter = [shell] if shell else [] if job.no_python else [job.interpreter, *["-m"] * job.module]
    return [job.secrets.mask(word) for word in (*interpreter, job.title, *job.args)]


def wrap_line(job: Job, program: Sequence[str]) -> str:
    """Return the line that runs `program` under `launch wrap`, with those of the job's options that go with it.

    They are taken from the job's recorded command, which holds no secret and no variable's value.
    """
    typed = shlex.split(job.command)[1 : -1 - len(job.args)]
    names = {flag(name): name for name in OPTIONS}
    kept: list[str] = []
    while typed:
        word = typed.pop(0)
        name = names.get(word, "")
        value = [typed.pop(0)] if name and OPTIONS[name].metavar else []
        if name == "env" and any(each.startswith(value[0] + "=") for each in job.env):
            value[0] += "=..."
        if name not in _LEFT_TO_THE_PROGRAM:
            kept += word, *value
    return shlex.join(["launch", "wrap", *kept, "--", *program])
