"""The script on a command line: checking that there is one, and keeping the line's secrets from other users."""

from __future__ import annotations

import os
import re
import sys

from ..config import hidden_words
from ..config.job import Job
from ..errors import LaunchError
from . import flags


def wants_a_python_file(line: flags.ParsedCommandLine) -> bool:
    return not any(each.keys() & {"module", "no_python"} for each in line.options)


def script_of(line: flags.ParsedCommandLine) -> str | None:
    """Return the script, or None with --prepare-only. The usual mistakes get an error that says what to type."""
    if not line.script:
        if any(each.get("prepare_only") for each in line.options):
            return None
        raise LaunchError("there is no script to run. Usage: launch [OPTIONS] SCRIPT [ARGS...]", options=())
    if wants_a_python_file(line) and not os.path.exists(line.script):
        if re.fullmatch(r"python[\d.]*", line.script):
            if line.args[:1] == ["-m"] and line.args[1:2] in (["torch.distributed.launch"], ["torch.distributed.run"]):
                raise LaunchError(f"write torchrun in place of {line.script} -m {line.args[1]}: launch torchrun ...")
            raise LaunchError(f"leave out {line.script}: launch starts the interpreter. --python picks another.")
        if line.script in ("torchrun", "deepspeed", "accelerate"):
            raise LaunchError(f"{line.script} goes straight after launch. With launch sbatch, leave it out.")
    return line.script


def keep_out_of_ps(job: Job) -> None:
    """Blank out the words of this process's command line that may hold a secret, since anybody can read them."""
    values = {*(each for each in job.env if "=" in each), job.setup, job.notify}
    words = (word for word in sys.argv[1:] if word in values or word.partition("=")[2] in values)
    hidden_words.blank_out(list(words), job.secrets.sure)
