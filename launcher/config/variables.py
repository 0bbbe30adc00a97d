"""Reads the environment variables of --env and --env-file.

Their values may be secret, so they never appear in a message. A few helpers also read what a scheduler or another
launcher has put in our own environment.
"""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Callable, Mapping
from typing import TypeVar

from ..errors import LaunchError
from ..node.wire.spec import Setting
from ..text.files import read_lines

T = TypeVar("T")
VALUE_PREFIX = "LAUNCH_VALUE_"  # `launch sbatch` passes --env NAME=VALUE as LAUNCH_VALUE_NAME, not in its script
SIGNS_OF_A_RANK = frozenset({"LAUNCH_RUN_ID", "LAUNCH_PREPARE_DIR", "TORCHELASTIC_RUN_ID", "CROSS_RANK"})


def parsed(environ: Mapping[str, str], parse: Callable[[str], T], *names: str) -> T | None:
    """Parse the first of these variables that is set. A scheduler sets them, so a message may show the value."""
    for name in filter(environ.get, names):
        try:
            return parse(environ[name])
        except ValueError as error:
            raise LaunchError(f"{name} is {environ[name]!r}: expected {error}.") from None
    return None


def in_a_rank(environ: Mapping[str, str]) -> bool:
    """Tell whether a launcher has started us. LOCAL_RANK is no sign of that: enroot sets it for every task."""
    return bool(environ.keys() & SIGNS_OF_A_RANK)


def in_kubernetes(environ: Mapping[str, str]) -> bool:
    return "KUBERNETES_SERVICE_HOST" in environ


def from_options(entries: tuple[str, ...], environ: Mapping[str, str]) -> list[Setting]:
    """Turn the values of --env into settings. A bare name or a pattern takes its values from `environ`."""
    settings = []
    for entry in entries:
        name, equals, value = entry.partition("=")
        if not re.fullmatch(r"[A-Za-z_][\w.-]*" if equals else r"[\w.*?\[\]!-]+", name):
            raise LaunchError("--env takes NAME, NAME=VALUE, or a pattern such as 'MY_*'.")
        if equals:
            settings.append(Setting(name, value))
        elif re.search(r"[*?\[]", name):
            settings += [Setting(found, environ[found]) for found in environ if fnmatch.fnmatchcase(found, name)]
        elif (known := environ.get(VALUE_PREFIX + name, environ.get(name))) is not None:
            settings.append(Setting(name, known))
        else:
            raise LaunchError(f"--env {name}: that variable is not set here. Export it, or write --env {name}=VALUE.")
    return settings


def from_file(path: str, expand: bool = False) -> list[Setting]:
    """Read NAME=VALUE lines, with blank lines, comments, quotes and `export`.

    With `expand`, the node expands each value that is not in single quotes, as a shell would.
    """
    settings = []
    for number, raw in enumerate(read_lines(path, "environment file"), 1):
        line = raw.strip().lstrip("\u200b")
        if not line or line.startswith("#"):
            continue
        match = re.fullmatch(r"(?:export\s+)?([A-Za-z_][\w.-]*)\s*=([^\0]*)", line)
        if not match:
            raise LaunchError(f"{path}, line {number}: expected NAME=VALUE.")
        value = match[2].strip()
        if value.startswith(("'", '"')):
            # A value in single quotes (group 1) or in double quotes (group 2), and then perhaps a comment.
            quoted = re.fullmatch(r"""(?:'([^']*)'|"((?:[^"\\]|\\.)*)")\s*(?:#.*)?""", value)
            if not quoted:
                raise LaunchError(f"{path}, line {number}: expected the value of {match[1]} to end at a closing quote.")
            literal = quoted[1] is not None
            value = quoted[1] if literal else quoted[2] if expand else re.sub(r'\\(["\\])', r"\1", quoted[2])
            settings.append(Setting(match[1], value, expand and not literal))
        else:
            settings.append(Setting(match[1], re.split(r"\s#", match[2])[0].strip(), expand))
    return settings
