"""Reads a project's default options from `[tool.launch]` in the current folder's pyproject.toml.

`launch`, `launch check`, `launch sbatch` and `launch exec` merge them with their command line through `MergedOptions`.
The table's keys are launch's long options. The library, `launch wrap` and the other launchers' command lines never
read it.
"""

from __future__ import annotations

import os
import re
import shlex
import sys
from collections.abc import Collection, Sequence
from typing import Any

from ..config import variables
from ..config.dialect import Dialect
from ..config.job import COMMAND_LINE, OPTIONS, FlagValues, Job, Option, as_list, build, flag, parse_option
from ..config.parsers import switch
from ..errors import LaunchError
from ..schedulers.slurm.request import BATCH_OPTIONS
from ..text.files import read_lines
from ..text.words import suggest

FILE = "pyproject.toml"
CONFIG_OPTIONS = {"no_config": Option("Program", "", switch, f"Ignore [tool.launch] in {FILE}.")}
# For an option that takes several items in one value: what joins the items of a TOML list.
_SEPARATORS = {"nnodes": ":", "hosts": ",", "show_ranks": ",", "include": "@", "exclude": "@"}


class MergedOptions:
    """The options of one command: those that were `typed`, over the project's defaults.

    `fit` names the options whose defaults apply to this command. No default applies if `switches` has --no-config. The
    values of an option that may be repeated add up.

    As a context manager, it extends the message of a `LaunchError`: if the error is about options that pyproject.toml
    gave, the message says so. If the error does not name its options, all that the file gave are listed.
    """

    def __init__(self, typed: FlagValues, switches: FlagValues, *, fit: Collection[str] = OPTIONS) -> None:
        in_file = {} if switches.get("no_config") else _read_defaults()
        defaults = {name: value for name, value in in_file.items() if name in fit}
        self._dialect = self._let_env_files_win(defaults, as_list(typed.get("env_file", [])))
        self.options = {**defaults, **typed}
        self._from_file = [name for name in defaults if name not in typed]
        self._origins = {**dict.fromkeys(defaults, FILE), **dict.fromkeys(typed, COMMAND_LINE)}
        for name in defaults.keys() & typed.keys():
            if isinstance(file_values := defaults[name], list):
                typed_values = as_list(typed[name])
                # The command line comes last, to win. But ssh takes the first value that it gets (ssh_config(5)).
                self.options[name] = typed_values + file_values if name == "ssh_option" else file_values + typed_values
                self._origins[name] = f"{FILE} and {COMMAND_LINE}"
                self._from_file.append(name)

    @staticmethod
    def _let_env_files_win(defaults: FlagValues, files: list[str]) -> Dialect:
        """Keep the project's `env` from winning over the command line's --env-file, as --env otherwise would.

        The variables that those files set are dropped from `defaults`. A pipe cannot be read ahead to find them. In
        that case the project's variables move to the `settings` of the returned `Dialect`, over which both --env and
        --env-file win.
        """
        if "env" in defaults and not all(map(os.path.isfile, files)):  # a pipe can be read only once
            return Dialect(settings=tuple(variables.from_options(tuple(as_list(defaults.pop("env"))), os.environ)))
        if "env" in defaults:
            overruled = {setting.name for path in files for setting in variables.from_file(path)}
            defaults["env"] = [each for each in as_list(defaults["env"]) if each.partition("=")[0] not in overruled]
        return Dialect()

    def __enter__(self) -> MergedOptions:
        # The file's values were checked as it was read, so a bad value here was typed. Raising its error now, before
        # the block is entered, keeps __exit__ from blaming the file for it.
        for name, value in self.options.items():
            if name in OPTIONS:
                parse_option(name, OPTIONS[name].parse, value, OPTIONS[name].secret)
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if type(error) is not LaunchError:
            return
        if flags := [flag(name) for name in self._from_file if error.options is None or name in error.options]:
            listed = " and ".join(filter(None, (", ".join(flags[:-1]), flags[-1])))
            raise LaunchError(f"{error} {FILE} gives {listed}; --no-config ignores that file.") from None

    def build(self, target: str | None, args: Sequence[str], **forced: object) -> Job:
        """Check the options and make the job. `forced` has those that the command itself decides."""
        own = {name: value for name, value in self.options.items() if name in OPTIONS}
        origins = {name: origin for name, origin in self._origins.items() if name in OPTIONS}
        return build(target, args, {**own, **forced}, self._dialect, origins)


def _read_defaults() -> FlagValues:
    """Return the project's options, checked, and in the form that the command line's parser gives."""
    if not (table := _read_table()):
        return {}
    known = OPTIONS | BATCH_OPTIONS
    names = {spelling[2:]: name for name, option in known.items() for spelling in (flag(name), *option.aliases)}
    found: FlagValues = {}
    for key, value in table.items():
        spelling = key.replace("_", "-")
        if not (name := names.get(spelling)):
            hint = suggest(spelling.lstrip("-"), names) or " Its keys are the long options of launch run --help."
            raise LaunchError(f"{FILE}: [tool.launch] has no key {key}.{hint}")
        if name in found:
            raise LaunchError(f"{FILE}: [tool.launch] gives {flag(name)[2:]} twice, in two spellings. Drop one.")
        try:
            found[name] = _as_typed(name, known[name], value)
            parse_option(name, known[name].parse, found[name], known[name].secret)
        except LaunchError as error:
            raise LaunchError(f"{FILE}: in [tool.launch], {str(error).removeprefix('--')}") from None
        if spelling == f"no-{name}":
            found[name] = not value
    # A switch that is false counts as not given. Only for tty does false differ from the default.
    return {name: value for name, value in found.items() if value is not False or name == "tty"}


def _read_table() -> dict[str, Any]:
    """Return `[tool.launch]` as TOML gives it. It is empty if the file or the table is missing."""
    if not os.path.isfile(FILE):
        return {}
    # Most projects have no such table. Look for the word first, so that their jobs need not load a parser.
    with open(FILE, "rb") as file:
        if b"launch" not in file.read(1 << 24).replace(b"\0", b""):
            return {}
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    text = "\n".join(read_lines(FILE, "project file"))
    try:
        tools = tomllib.loads(text).get("tool")
    except tomllib.TOMLDecodeError as error:
        if not re.search(r"^\s*\[?\s*tool\.launch\b", text, re.M):
            return {}  # the mistake is in another tool's part, and must not stop a job
        raise LaunchError(f"{FILE} is not valid TOML: {error}. Correct it, or add --no-config.") from None
    table = tools.get("launch", {}) if isinstance(tools, dict) else {}
    if not isinstance(table, dict):
        raise LaunchError(f"{FILE}: expected tool.launch to be a table, which starts with [tool.launch].")
    return table


def _as_typed(name: str, option: Option, value: object) -> str | bool | list[str]:
    """Turn a value into what the command line would give, with ~ and $NAME in a path filled in as a shell would."""
    if not option.metavar:
        if not isinstance(value, bool):
            raise LaunchError(f"{flag(name)}: expected true or false, without quotes.")
        return value
    if isinstance(value, dict) and name in ("env", "ssh_option"):
        value = [f"{key}={_as_text(name, option, each)}" for key, each in value.items()]
    if not isinstance(value, list):
        return [_as_text(name, option, value)] if option.repeats else _as_text(name, option, value)
    words = [_as_text(name, option, each) for each in value]
    if option.repeats or name == "prepare":
        return words if option.repeats else shlex.join(words)
    if name not in _SEPARATORS:
        raise LaunchError(f"{flag(name)}: expected one value, not a list.")
    # A single host gets a comma after it, so that it is read as a list and not as a hostfile's name.
    return _SEPARATORS[name].join(words) + ("," if name == "hosts" and len(words) == 1 else "")


def _as_text(name: str, option: Option, value: object) -> str:
    if isinstance(value, bool) and name in ("env", "ssh_option"):
        return str(value).lower()
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise LaunchError(f"{flag(name)}: expected {option.metavar}, as text or a number.")
    if option.metavar not in ("FILE", "DIR", "PATH"):
        return str(value)
    if unset := [each for each in re.findall(r"\$\{?([A-Za-z_]\w*)", str(value)) if each not in os.environ]:
        raise LaunchError(f"{flag(name)} uses ${unset[0]}, which is not set. Export it.")
    return os.path.expanduser(os.path.expandvars(str(value)))
