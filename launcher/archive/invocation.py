"""How a run was started, exactly enough to repeat it or to compare it: command.json and packages.json, in format 1.

`config/repeating.py` fills in the first from a job, and makes a job of it again. No value that may be a secret is kept.
"""

from __future__ import annotations

import json
from typing import Any

from ..errors import LaunchError
from ..node.errands.run_files import run_path
from ..node.wire.records import Record, dumps, load
from . import store

VERSION = 1
COMMAND, _PACKAGES = "command.json", "packages.json"


class Variable(Record):
    """A variable that the user has set for the job."""

    name: str
    value: str | None  # None if it may be a secret
    check: str  # a digest by which the same value is known again, or "" for what surely is a secret
    expand: bool = False
    is_an_option: bool = False  # it was given by --env, and not by a file or by another launcher's options


class Invocation(Record):
    """A job's command. Its words have their secrets masked, and `masked` names those that had one."""

    version: int
    target: str | None
    is_a_function: bool
    args: list[str]
    options: dict[str, str | bool | list[str]]  # launch's own, as the command line would have them, without --env
    masked: list[str]  # the names of options, and the places of arguments
    variables: list[Variable]
    environment: dict[str, str]  # the launcher's own variables, each with a digest as in `Variable.check`
    dialect: dict[str, Any]  # the fields of `Dialect` that differ from launch's own behaviour
    batch: dict[str, str | bool | list[str]] | None = None  # the options for Slurm, if launch has submitted it


def write(run_id: str, invocation: Invocation) -> None:
    store.write_private(run_id, COMMAND, dumps(invocation).encode() + b"\n")


def read(run_id: str) -> Invocation | None:
    """Return None if the file is damaged, or missing, as for the runs of earlier releases."""
    try:
        return load(Invocation, _read(run_id, COMMAND))
    except TypeError:
        return None


def write_packages(run_id: str, versions: dict[str, str]) -> None:
    store.write_private(run_id, _PACKAGES, dumps({"version": VERSION, "packages": versions}).encode() + b"\n")


def read_packages(run_id: str) -> dict[str, str] | None:
    packages = (_read(run_id, _PACKAGES) or {}).get("packages")
    return packages if isinstance(packages, dict) else None


def _read(run_id: str, name: str) -> dict[str, Any] | None:
    try:
        with open(run_path(run_id, name), "rb") as file:
            stored: dict[str, Any] = json.load(file)
        if stored["version"] > VERSION:
            raise LaunchError(
                f"run {run_id} has a {name} of format {stored['version']}, newer than this launch. Upgrade it."
            )
    except (OSError, ValueError, TypeError, KeyError):
        return None
    return stored
