"""Parsers for the values of options, such as sizes, durations and host lists. The tables of options name them.

A parser takes text from the command line, or any Python value from a caller of the library, and returns it in the form
that `Job` holds. For a bad value it raises ValueError with what it expected, in words that fit after "expected".
`integer`, `choice` and `several` are not parsers themselves, but return one.
"""

from __future__ import annotations

import os
import re
import shlex
import signal
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ..text.ranges import expand_numbers

C10D_PORT = "29400"  # DEFAULT_PORT in torch/distributed/elastic/rendezvous/c10d_rendezvous_backend.py


def text(value: Any) -> str:
    if not isinstance(value, (str, os.PathLike)) or not os.fspath(value) or "\0" in os.fsdecode(value):
        raise ValueError("some text")
    return os.fsdecode(value)


def path(value: Any) -> str:
    expanded = os.path.expanduser(text(value))
    if expanded.partition("/")[0] == "~":
        raise ValueError("a path without ~, since you have no home folder here")
    return expanded


def run_name(value: Any) -> str:
    name = text(value)
    if not name.isprintable() or len(name) > 100 or name.startswith("-") or not name.strip():
        raise ValueError("a name of at most 100 characters, on one line, with no dash in front")
    return name.strip()


def pattern(value: Any) -> str:
    """Check a regular expression, and return its text."""
    if isinstance(value, re.Pattern):  # only the text reaches the hosts, so the flags are written into it, as in (?i)
        flags = "".join(letter for letter in "aisx" if value.flags & getattr(re, letter.upper()))
        value = f"(?{flags}){text(value.pattern)}" if flags else value.pattern
    written = text(value)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", FutureWarning)
            matches_anything = re.compile(written).search("")
    except FutureWarning:
        raise ValueError(r"a regular expression of Python's, which has \d for [[:digit:]] and \[ for [") from None
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"a regular expression ({error})") from None
    if matches_anything:
        raise ValueError("a regular expression that does not match an empty line")
    return written


def switch(value: Any) -> bool:
    if value not in (True, False):
        raise ValueError("True or False")
    return bool(value)


def integer(lowest: int, highest: int = 1 << 30) -> Callable[[Any], int]:
    def parse(value: Any) -> int:
        if not re.fullmatch(r"\s*[0-9]{1,10}\s*", str(value)) or not lowest <= int(value) <= highest:
            raise ValueError(f"a whole number from {lowest}" + (f" to {highest}" if highest < 1 << 30 else " up"))
        return int(value)

    return parse


def choice(*names: str) -> Callable[[Any], str]:
    def parse(value: Any) -> str:
        if str(value).lower() not in names:
            raise ValueError("one of " + ", ".join(names))
        return str(value).lower()

    return parse


def finding_kind(value: Any) -> str:
    from ..diagnosis.kinds import FINDINGS  # here, since a job's first agents start before that is loaded

    return choice(*FINDINGS)(str(value).replace("_", "-"))


def size(value: Any) -> int:
    """Return bytes. K, M, G and T are powers of 1,024."""
    match = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]*)?) ?(?:([kmgt])i?)?b?", str(value).strip().lower())
    if not match:
        raise ValueError("a size such as 512M, 8G or 8GiB")
    return int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " "))


def duration(value: Any) -> float:
    """Return seconds, for a number of them, a text such as 1h30m, or a timedelta."""
    units = {"": 1, "s": 1, "sec": 1, "ms": 0.001, "m": 60, "min": 60, "h": 3600, "d": 86400}
    # One number and its unit, such as "1.5h". Only the last part may lack a unit.
    part = r"([0-9]{1,9}(?:\.[0-9]+)?|\.[0-9]+) ?(ms|sec|min|[smhd]|$) ?"
    written = str(value.total_seconds() if hasattr(value, "total_seconds") else value).strip().lower()
    if not re.fullmatch(f"(?:{part}){{1,4}}", written):
        raise ValueError("a duration such as 90, 90s, 10m or 2h")
    return float(sum(float(number) * units[unit] for number, unit in re.findall(part, written)))


def timeout(value: Any) -> float:
    if not duration(value):
        raise ValueError("a duration above zero")
    return duration(value)


def numbers(value: Any) -> frozenset[int]:
    """Parse a list with ranges, such as 0,8-9."""
    listed = isinstance(value, Iterable) and not isinstance(value, str)
    return expand_numbers(",".join(map(str, value)) if listed else str(value))


def slots(value: Any) -> int | str:
    """Parse --nproc-per-node: a number of ranks, or a word that has each host count its devices."""
    try:
        return str(value) if value in ("gpu", "cpu", "auto") else integer(1, 4096)(value)
    except ValueError as error:
        raise ValueError(f"{error}, or gpu, cpu or auto") from None


def node_range(value: Any) -> tuple[int, int]:
    written = ":".join(map(str, value)) if isinstance(value, tuple) else str(value).strip()
    match = re.fullmatch(r"([0-9]{1,5})(?::([0-9]{1,5}))?", written)
    if not match or not 0 < int(match[1]) <= int(match[2] or match[1]) <= 65536:
        raise ValueError("N or MIN:MAX, with 1 <= MIN <= MAX <= 65536")
    return int(match[1]), int(match[2] or match[1])


def address(value: Any) -> str:
    if not re.fullmatch(r"[\w:][\w.:%-]{0,252}", bare := text(value).strip("[]")) or bare.count(":") == 1:
        raise ValueError("a host name or an IP address, with no port")
    return bare


def endpoint(value: str) -> tuple[str, str | None]:
    """Split torchrun's HOST[:PORT]."""
    found = re.fullmatch(r"(\[.+\]|[^:]+)(?::(\d+))?", value.strip())
    if not found:
        raise ValueError("HOST or HOST:PORT")
    return found[1], found[2]


def signal_number(value: Any) -> int:
    name = str(getattr(value, "name", value)).strip().upper()
    found = next((each for each in signal.Signals if name in (each.name, each.name[3:], str(each.value))), None)
    if found is None or found in (signal.SIGKILL, signal.SIGSTOP):
        raise ValueError("a signal that can be caught, such as USR1")
    return int(found)


def several(parse: Callable[[Any], str]) -> Callable[[Any], tuple[str, ...]]:
    """Return a parser that takes one value or a list, and applies `parse` to each."""
    return lambda value: tuple(map(parse, value if isinstance(value, (list, tuple)) else [value]))


def modules(value: Any) -> tuple[str, ...]:
    names = tuple(name.strip() for name in ",".join(several(text)(value)).split(",") if name.strip())
    if not all(part.isidentifier() for name in names for part in name.split(".")):
        raise ValueError("module names such as torch,transformers")
    return names


def variables(value: Any) -> tuple[str, ...]:
    """Parse --env into words of the form NAME or NAME=VALUE. In a dictionary, a value of None forwards the variable."""
    if isinstance(value, Mapping):
        value = [name if given is None else f"{name}={given}" for name, given in value.items()]
    return several(text)(value)


def host_list(value: Any) -> str | tuple[str, ...]:
    """Parse --hosts: a hostfile's path or an inline list stays one string, and a list of lines becomes a tuple."""
    return several(text)(value) if isinstance(value, (list, tuple)) else path(value)


def command(value: Any) -> Any:
    """Parse --prepare into a command's words, or keep it if it is a function. Shell syntax is refused."""
    if callable(value):
        return value
    if isinstance(value, (list, tuple)) and value:
        return tuple(map(str, value))
    if isinstance(value, os.PathLike):
        return (text(value),)
    written = text(value)
    try:
        words, raw = shlex.split(written), shlex.split(written, posix=False)
    except ValueError:
        raise ValueError("a command whose quotes are closed") from None
    if not words or {"&&", "||", "|", ";", ">", ">>", "<"}.intersection(raw) or re.match(r"\w+=", words[0]):
        raise ValueError("one command, since no shell runs it. For more, use \"bash -c '...'\"")
    return tuple(words)
