"""The script on a command line: checking that there is one, and keeping the line's secrets from other users."""

from __future__ import annotations

import os
import re
import sys

from ..config import hidden_words, spellings
from ..config.job import Job
from ..config.spellings import Indirect, Spelled
from ..errors import LaunchError
from ..node.system import launchers
from . import flags


def wants_a_python_file(line: flags.ParsedCommandLine) -> bool:
    return not any(each.keys() & {"module", "no_python"} for each in line.options)


def script_of(line: flags.ParsedCommandLine) -> str | None:
    """Return the script, or None with --prepare-only. The usual mistakes get an error that says what to type."""
    if not line.script:
        if any(each.get("prepare_only") for each in line.options):
            return None
        raise LaunchError("there is no script to run. Usage: launch [OPTIONS] SCRIPT [ARGS...]", options=())
    words, is_module = [line.script, *line.args], any("module" in each for each in line.options)
    if found := spellings.recognise(words, is_module):
        raise LaunchError(_about_a_second_launcher(found))
    is_an_interpreter = "/" in line.script or not os.path.exists(line.script)
    if wants_a_python_file(line) and launchers.is_python(line.script) and is_an_interpreter:
        raise LaunchError(_about_an_interpreter(line.script, line.args))
    if line.script == "wrap" and not is_module and not os.path.exists(line.script):
        raise LaunchError(
            "a command comes before its options: launch wrap ... In a batch job, that line goes in a batch script."
        )
    return line.script


def _about_an_interpreter(python: str, args: list[str]) -> str:
    """Say what to write instead of `python -u train.py`."""
    program = next((place for place, word in enumerate(args) if word == "-m" or word.endswith(".py")), 0)
    what = f"{python} and its own options" if program else python
    chosen = f"Write --python {python} instead" if "/" in python else "--python picks another"
    return f"leave out {what}: launch starts the interpreter. {chosen}."


def _about_a_second_launcher(found: Spelled | Indirect) -> str:
    """Say what to write instead of a launcher that `launch sbatch`, or a dialect, would start in every rank."""
    name = found.name if isinstance(found, Indirect) else found.call.name
    return (
        f"every rank would start {name}, and so the whole job. Leave out {name} and its flags, and give launch the"
        " script, with --nproc-per-node N. To keep the flags in a batch job, write a batch script, and put launch"
        f" in front of {name} there."
    )


def refuse_a_shell_script(job: Job, is_submitted: bool = False) -> None:
    """Raise LaunchError if the job would hand a shell, or a shell's script, to Python."""
    if job.mode != "script" or not job.target:
        return
    is_a_shell = re.fullmatch(r"(/.*/)?(ba|da|z|k)?sh", job.title) and not os.path.exists("./" + job.title)
    shell = None if is_a_shell else spellings.shell_of(os.path.join(job.cwd, job.title))
    if is_a_shell or shell:
        from ..config.wrap_line import program_of, wrap_line

        program = program_of(job, shell) if shell else program_of(job)[1:]
        raise LaunchError(
            f"{job.title} is no Python script. If it is one rank's command, write --no-python"
            f" {shell + ' ' if shell else ''}in front of it. If it starts torchrun, deepspeed or accelerate, write"
            f"{' a batch script with the line' * is_submitted}: {wrap_line(job, program)}"
        )


def keep_out_of_ps(job: Job) -> None:
    """Blank out the words of this process's command line that may hold a secret, since anybody can read them."""
    values = {*(each for each in job.env if "=" in each), job.setup, job.notify}
    words = (word for word in sys.argv[1:] if word in values or word.partition("=")[2] in values)
    hidden_words.blank_out(list(words), job.secrets.sure)
