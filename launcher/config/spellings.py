"""Recognises another launcher that stands where launch expects a script, however it is spelled.

Run as a script, such a launcher would start the whole job again in every rank. The command line hands it to its
dialect instead, and the library refuses it.
"""

from __future__ import annotations

import glob
import os
import re
import shlex
import shutil
from collections.abc import Sequence
from typing import NamedTuple

from ..errors import LaunchError
from ..node.system import launchers
from ..node.system.launchers import Call
from .job import Job

# Each has a command `run`, which starts a program in the project's environment.
_RUNNERS = ("uv", "poetry", "pdm", "pipenv", "hatch", "pixi", "conda", "mamba", "micromamba")
# Each starts the program that follows its own options, once and on this machine.
_PREFIXES = ("env", "nohup", "time", "timeout", "nice", "ionice", "stdbuf", "taskset", "numactl")
_WITHOUT_A_VALUE = (
    r"--|-[ilqv]|-\w\S+|--\S+=.*|--no-\S+"
    r"|--(frozen|locked|active|offline|isolated|exact|quiet|all-\w+|live-stream|foreground|localalloc)"
)


class Spelled(NamedTuple):
    """A launcher, and what its spelling says beyond which one it is."""

    call: Call
    python: str | None = None  # the interpreter that would have run it, as a path or as a name on PATH
    variables: tuple[tuple[str, str | None], ...] = ()  # those that `env` sets in front of it. None unsets one


class Indirect(NamedTuple):
    """A command that leads to a launcher by way of a program that has to run first, as `uv run torchrun` does."""

    name: str


def recognise(words: Sequence[str], is_module: bool = False) -> Spelled | Indirect | None:
    """Tell which launcher these words start, if any. With `is_module`, the first names a module."""
    if is_module:
        return Spelled(Call(words[0], words[1:])) if words[0] in launchers.NAMES else None
    variables, rest = _after_env(words)
    if rest and (found := _direct(rest)):
        return found._replace(variables=variables) if isinstance(found, Spelled) else found
    program = os.path.basename(rest[0]) if rest else ""
    has_more_options_of_env = program.startswith("-") and rest != list(words)
    if program in _PREFIXES or (program in _RUNNERS and "run" in rest) or has_more_options_of_env:
        return _further_on(rest)
    return None


def refuse_a_launcher(job: Job) -> None:
    """Raise LaunchError if the script of a job from the library is another launcher."""
    if isinstance(job.target, str) and (found := recognise([job.target, *job.args], job.module)):
        name = found.name if isinstance(found, Indirect) else found.call.name
        raise LaunchError(
            f"every rank would start {name}, and so the whole job. Give its script as the target, with options such"
            " as nproc_per_node=2. To keep its command line, run that with launch in front."
        )


def is_before_torch_2(python: str) -> bool:
    """Tell whether that interpreter's environment has torch 1 on this machine."""
    prefix = os.path.dirname(os.path.dirname(shutil.which(python) or python))
    return bool(glob.glob(os.path.join(glob.escape(prefix), "lib/python*/site-packages/torch-1.*-info")))


def shell_of(script: str) -> str | None:
    """Name the shell that a script is written for, or return None if it is no shell script."""
    text = launchers.start_of(script)
    if "\n'''exec' " in text:  # a Python program, whose interpreter has a path too awkward for a #! line
        return None
    if found := re.match(r"#!(?:[^\n]*[/ ])?((?:ba|da|z|k)?sh)\b(?![./])", text):
        return found[1]
    return "bash" if script.endswith((".sh", ".bash")) and not text.startswith("#!") else None


def _after_env(words: Sequence[str]) -> tuple[tuple[tuple[str, str | None], ...], list[str]]:
    """Split off a leading `env -i -u NAME NAME=VALUE`, and return its variables and the remaining words."""
    rest = list(words)
    variables: list[tuple[str, str | None]] = []
    is_env = False
    while rest:
        if rest[0] in ("env", "/usr/bin/env", "/bin/env") and not (rest[0] == "env" and os.path.isfile("env")):
            is_env = True
        elif found := re.fullmatch(r"([A-Za-z_][\w.]*)=(.*)", rest[0], re.S):
            if not is_env and os.path.exists(rest[0]):
                break
            variables.append((found[1], found[2]))
        elif is_env and rest[0] in ("-u", "--unset") and rest[1:]:
            variables.append((rest.pop(1), None))
        elif is_env and (found := re.fullmatch(r"(?:-u|--unset=)(.+)", rest[0])):
            variables.append((found[1], None))
        elif is_env and rest[0] in ("-i", "-", "--ignore-environment"):
            variables = [(name, None) for name in os.environ]
        elif not (is_env and rest[0] == "--"):
            break
        del rest[0]
    return tuple(variables), rest


def _direct(words: Sequence[str]) -> Spelled | Indirect | None:
    """Recognise a launcher that is the first word, or that the Python in the first word runs."""
    program, *rest = words
    if launchers.is_python(program):
        call = launchers.call_by_python(rest)
        return Spelled(call, program) if call else None
    if module := launchers.module_in(program):
        return Spelled(Call(module, rest), _python_of(program))
    if not (module := launchers.module_named_like(program)):
        return None
    if "/" not in program:
        is_a_script = os.path.isfile(program) or os.path.isfile(os.path.join(program, "__main__.py"))
        return None if is_a_script else Spelled(Call(module, rest))
    if not os.path.exists(program):  # it may be on the job's hosts alone
        beside_it = os.path.join(os.path.dirname(program), "python")
        return Spelled(Call(module, rest), beside_it) if os.path.isabs(program) else None
    # Somebody's own wrapper of that name, or a shim of pyenv's. Only running it shows what it starts.
    if shell_of(program) or re.search(rf"{re.escape(module)}|__requires__", launchers.start_of(program)):
        return Indirect(launchers.NAMES[module])
    return None


def _further_on(words: Sequence[str]) -> Indirect | None:
    """Recognise a launcher that is the program of `uv run`, `timeout 1h` or the like, and not one of its arguments.

    An option that is not known to be a switch is taken to have a value, as in `conda run -n deepspeed`.
    """
    rest = list(words)
    while rest:
        if rest[0] == "-m" and rest[1:] and rest[1] in launchers.NAMES:
            return Indirect(launchers.NAMES[rest[1]])
        if rest[0].startswith("-"):
            del rest[: 1 if re.fullmatch(_WITHOUT_A_VALUE, rest[0]) else 2]
        elif os.path.basename(rest[0]) in (*_PREFIXES, *_RUNNERS) or re.fullmatch(r"run|\d\w*|\w+=.*", rest[0]):
            del rest[0]
        else:
            found = _direct(rest)
            return Indirect(found.call.name) if isinstance(found, Spelled) else found
    return None


def _python_of(program: str) -> str | None:
    """Return the interpreter that an installed program starts, or that of the environment which holds a module."""
    first, second, *_ = (*launchers.start_of(program).split("\n"), "")
    if second.startswith("'''exec' "):  # pip's and uv's way to start an interpreter with a long path, or with spaces
        line = "" if "$(" in second else second.removeprefix("'''exec' ")
    else:
        line = first[2:] if first.startswith("#!") else ""
    try:
        named = next(filter(launchers.is_python, shlex.split(line)), None)
    except ValueError:
        named = None
    if program.endswith(".py"):
        prefix, found, _ = os.path.abspath(program).rpartition("/lib/python")
        beside_it = os.path.join(prefix, "bin/python") if found else ""
        return beside_it if os.path.exists(beside_it) else None
    return named or os.path.join(os.path.dirname(os.path.realpath(program)), "python")
