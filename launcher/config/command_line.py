"""Writes a job's options back as a command line, for the run's record, its report and `launch ps`.

Those are kept and shown to others, so the values of variables are left out and secrets are masked. A job from the
library gets the command line that would have started it.
"""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterable, Mapping

from ..text.secrets import Secrets

# Matches NAME=VALUE or `export name=VALUE` in a shell command. Group 1 is the text up to and including the "=".
_ASSIGNMENT = r"""((?:(?<![\w.=-])[A-Z_][A-Z0-9_]*|\bexport +\w+)=)(?:"[^"]*"?|'[^']*'?|[^\s;&|"'])+"""


def assignments_in(text: str) -> list[tuple[str, str]]:
    """List the names and values of the variables that a shell's command sets."""
    found = re.finditer(_ASSIGNMENT, text) if "=" in text else ()
    return [(each[1].split()[-1][:-1], re.sub("[\"']", "", each[0][len(each[1]) :])) for each in found]


def without_values(text: str) -> str:
    """Replace the value of each assignment in a shell command by three dots."""
    return re.sub(_ASSIGNMENT, r"\1...", text) if "=" in text else text


def words_for(flag: str, value: object) -> list[str]:
    """Write an option as the command line would have it.

    A value from the library may also be a mapping, a list, a function, a path or a compiled pattern.
    """
    if value is None:
        return []
    if isinstance(value, bool):
        return [flag] if value else ["--no-tty"] if flag == "--tty" else []
    if isinstance(value, Mapping | list | tuple) and flag in ("--env", "--env-file", "--ssh-option", "--prepare-input"):
        return [word for each in value for word in words_for(flag, each)]
    if flag == "--env":
        return [flag, str(value).partition("=")[0]]
    if flag == "--notify":  # the command may hold a webhook's address, which is a secret
        return [flag, "..."]
    if callable(value):
        return [flag, getattr(value, "__name__", "") + "()"]
    if isinstance(value, Iterable) and not isinstance(value, str):
        return [flag, {"--prepare": " ", "--nnodes": ":"}.get(flag, ",").join(map(without_values, map(str, value)))]
    text = os.fsdecode(value) if isinstance(value, os.PathLike) else str(getattr(value, "pattern", value))
    return [flag, without_values(text)]


def compose(options: Mapping[str, object], program: Iterable[str], secrets: Secrets) -> str:
    """Return the whole command line. `options` has values by flag, and `program` is the script with its arguments."""
    words = ["launch", *(word for each in options.items() for word in words_for(*each)), *program]
    return shlex.join(map(secrets.mask, words))
